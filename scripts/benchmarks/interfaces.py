"""Time scoring, generating and evaluating beside plain `transformers`, in one process and with loading."""

import argparse
import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from work import write_work

import rlhf
from rlhf.cli import main as command
from rlhf.models.hardware import compute_dtype, default_device

MODEL, NEW_TOKENS, SAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 4
DTYPE = compute_dtype("auto", default_device())


@torch.no_grad()
def plain_scores(name: str, dialogues: list[Any], dtype: torch.dtype) -> None:
    """In batches of like length."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=dtype)
    texts = sorted(tokenizer.apply_chat_template(dialogues, tokenize=False), key=len)
    for start in range(0, len(texts), 4):
        model(**tokenizer(texts[start : start + 4], padding=True, return_tensors="pt"))


def plain_completions(name: str, prompts: list[Any]) -> list[Any]:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE)
    batch = tokenizer.apply_chat_template(
        prompts, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "num_return_sequences": SAMPLES}
    texts = tokenizer.batch_decode(model.generate(**batch, **options)[:, batch["input_ids"].shape[1] :], True)
    return [
        [*prompts[at // SAMPLES], {"role": "assistant", "content": text}] for at, text in enumerate(texts)
    ]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.perf_counter() - started


def jobs(folder: Path, data: str) -> dict[str, tuple[Callable[[], object], Callable[[], object]]]:
    """Plain `transformers`, and then this package."""
    work = json.loads(write_work(folder, MODEL, data, steps=1).read_text())
    scorer, pairs, prompts = (
        work["reward_model"],
        work["reward_rows"],
        [row["prompt"] for row in work["ppo_rows"]],
    )
    dialogues = [row["prompt"] + row[side] for row in pairs for side in ("chosen", "rejected")]
    recipe = {"task": "policy", "model": MODEL, "data": {"train": work["ppo_file"], "max_eval_rows": 1}}
    recipe |= {"rewards": [{"model": scorer}], "generation": {"max_new_tokens": NEW_TOKENS}}
    run = rlhf.train(recipe, steps=1, batch_size=1, checkpoint={"keep": 0}, output=folder / "run")
    both, question = (MODEL, str(run.model)), "How do I boil an egg?"
    return {
        "`rlhf score`, 8 pairs in fp32": (
            lambda: plain_scores(scorer, dialogues, torch.float32),
            lambda: command(["score", scorer, work["reward_file"]]),
        ),
        "`RewardModel.score`, 2 texts in fp32": (
            lambda: plain_scores(scorer, dialogues[:2], torch.float32),
            lambda: rlhf.RewardModel.load(scorer).score(
                [pairs[0]["prompt"]] * 2, [pairs[0]["chosen"], pairs[0]["rejected"]]
            ),
        ),
        "`rlhf generate`, 4 samples": (
            lambda: [plain_completions(name, [[{"role": "user", "content": question}]]) for name in both],
            lambda: command(["generate", str(run.path), "--prompt", question, f"--samples={SAMPLES}"]),
        ),
        "`rlhf eval`, 16 prompts × 4": (
            lambda: [plain_scores(scorer, plain_completions(name, prompts), DTYPE) for name in both],
            lambda: command(["eval", str(run.path), "--data", work["ppo_file"], f"--samples={SAMPLES}"]),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="preference pairs")
    parser.add_argument("--rounds", type=int, default=2, help="each side's fastest counts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name, sides in jobs(Path(folder), arguments.data).items():
            plain, ours = map(min, zip(*(map(seconds, sides) for _ in range(arguments.rounds)), strict=True))
            print(f"| {name} | {plain:.1f} | {ours:.1f} | {plain / ours:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
