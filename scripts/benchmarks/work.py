"""The work that both sides of a benchmark get, as a JSON file."""

import json
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from rlhf.data.cursor import DataCursor
from rlhf.data.rows import Pair, as_messages
from rlhf.data.splits import read_pairs
from rlhf.models.chat import Renderer
from rlhf.models.loading import load_tokenizer, quiet_transformers
from rlhf.recipe.data import PairDataSettings
from rlhf.recipe.schema import ChatSettings

SIZES = {
    "batch_size": 16,
    "group_size": 8,
    "prompt_tokens": 128,
    "new_tokens": 48,
    "pairs": 8,
    "pair_tokens": 512,
    "dialogues": 16,
}
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SETTINGS = {"epochs": 2, "lr": 3e-6, "kl_coefficient": 0.05, "lora_rank": 0}


def write_work(folder: Path, model: str, data: str, steps: int, **changes: int) -> Path:
    """The product gets files, which it shuffles. A peer gets their rows in that order."""
    model = _as_chat_model(model, folder / "model")
    work: dict[str, Any] = SIZES | SETTINGS | {"model": model, "steps": steps} | changes
    renderer = Renderer(load_tokenizer(model), ChatSettings())
    pairs = read_pairs(PairDataSettings(train=data, held_out=0, validation_share=0)).train
    # Distinct prompts that fit whole, so that both sides read the same text.
    pairs = list({str(pair.prompt): pair for pair in pairs}.values())

    def add(name: str, fit: Any, count: int) -> None:
        fitting = ((pair, found) for pair in pairs if (found := fit(pair)) and not found.shortened)
        rows = [
            {
                "prompt": as_messages(pair.prompt),
                "chosen": as_messages(pair.chosen, "assistant"),
                "rejected": as_messages(pair.rejected, "assistant"),
                "ids": found.ids[0],
            }
            for pair, found in islice(fitting, count)
        ]
        work[f"{name}_file"] = str(folder / f"{name}.jsonl")
        Path(work[f"{name}_file"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
        work[f"{name}_rows"] = [rows[at] for at in DataCursor(len(rows), count, seed=0).next_batch()]

    for name, count in [("ppo", work["batch_size"]), ("grpo", work["batch_size"] // work["group_size"])]:
        add(name, lambda pair: renderer.prompt(pair.prompt, work["prompt_tokens"]), steps * count)
    add(
        "reward",
        lambda pair: renderer.completions(pair.prompt, pair.completions, work["pair_tokens"]),
        steps * work["pairs"],
    )

    work["dpo_file"], work["dpo_rows"] = work["reward_file"], work["reward_rows"]
    work |= _dialogues(folder / "sft.jsonl", pairs, renderer, work["dialogues"], work["pair_tokens"])

    # An untrained head takes as long as a trained one.
    torch.manual_seed(0)
    work["reward_model"] = str(folder / "reward-model")
    with quiet_transformers():
        AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(
            work["reward_model"]
        )
    renderer.tokenizer.save_pretrained(work["reward_model"])
    (folder / "work.json").write_text(json.dumps(work))
    return folder / "work.json"


def _dialogues(file: Path, pairs: list[Pair], renderer: Renderer, count: int, limit: int) -> dict[str, Any]:
    """Each step of SFT trains on every assistant turn of these. A peer gets each dialogue as one sequence."""
    rows, dialogues, turns = [], [], 0
    for pair in pairs:
        messages = as_messages(pair.prompt) + as_messages(pair.chosen, "assistant")
        render = partial(renderer.tokenizer.apply_chat_template, return_dict=False)
        if len(rows) == count:
            break
        if len(ids := render(messages)) > limit:
            continue
        labels = [-100] * len(ids)
        for turn in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            start, end = (
                len(render(messages[:turn], add_generation_prompt=True)),
                len(render(messages[: turn + 1])),
            )
            labels[start:end], turns = ids[start:end], turns + 1
        rows.append({"input_ids": ids, "labels": labels})
        dialogues.append({"messages": messages})
    file.write_text("".join(json.dumps(row) + "\n" for row in dialogues))
    return {"sft_file": str(file), "sft_rows": rows, "turns": turns}


def _as_chat_model(model: str, folder: Path) -> str:
    """TRL needs a template for dialogues, and a pad token that is not the end of a turn."""
    if (tokenizer := load_tokenizer(model)).chat_template:
        return model
    tokenizer.chat_template = PLAIN_TEMPLATE
    tokenizer.add_special_tokens({"pad_token": tokenizer.convert_ids_to_tokens(200)})
    tokenizer.save_pretrained(folder)
    with quiet_transformers():
        AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder)
    return str(folder)
