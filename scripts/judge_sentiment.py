"""Judge a finished sentiment run with plain transformers, and a classifier that training never saw.

    python scripts/judge_sentiment.py runs/sentiment-ppo sst2-prompts-dev.jsonl

Prints the share of positive texts, the KL from the starting model, and how the run's two KL controllers did.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, median

import torch
import yaml
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, pipeline

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS = 20
BATCH = 128
KL_BATCH = 16


def completion_log_softmax(model: PreTrainedModel, ids: Tensor, mask: Tensor, new_tokens: int) -> Tensor:
    """[batch, new tokens, vocabulary] for left-padded ids and their mask, both [batch, time]."""
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    output = model(ids, attention_mask=mask, position_ids=positions, logits_to_keep=new_tokens + 1)
    return output.logits[:, :-1].log_softmax(dim=-1)


@torch.no_grad()
def sample(tuned_name: str, start_name: str, prompts: list[str]) -> tuple[list[str], list[float]]:
    """Whole texts, and for each the exact KL of every token's distribution, summed over the completion."""
    tokenizer = AutoTokenizer.from_pretrained(start_name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    tuned, start = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in (tuned_name, start_name)
    )
    texts, kls = [], []
    for first in range(0, len(prompts), BATCH):
        batch = tokenizer(prompts[first : first + BATCH], padding=True, return_tensors="pt")
        options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "max_new_tokens": NEW_TOKENS}
        ids = tuned.generate(**batch, **options, pad_token_id=tokenizer.eos_token_id)
        stops = ids[:, batch.input_ids.shape[1] :] == tokenizer.eos_token_id
        acted = stops.cumsum(dim=1) - stops.long() == 0
        mask = torch.cat([batch.attention_mask, acted.long()], dim=1)
        for rows in torch.arange(len(ids)).split(KL_BATCH):
            new, old = (
                completion_log_softmax(model, ids[rows], mask[rows], acted.shape[1])
                for model in (tuned, start)
            )
            kls += ((new.exp() * (new - old)).sum(dim=-1) * acted[rows]).sum(dim=1).tolist()
        texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
    return texts, kls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--start", action="store_true", help="judge the starting model instead")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    torch.manual_seed(arguments.seed)
    start = yaml.safe_load((arguments.run / "recipe.yaml").read_text())["model"]
    prompts = [json.loads(line)["prompt"] for line in arguments.prompts.read_text().splitlines()]
    texts, kls = sample(start if arguments.start else str(arguments.run / "model"), start, prompts)
    verdicts = pipeline("text-classification", JUDGE)(texts, batch_size=BATCH)

    metrics = [json.loads(line) for line in (arguments.run / "metrics.jsonl").read_text().splitlines()]
    result = {
        "texts": len(texts),
        "positive": fmean(verdict["label"] == "POSITIVE" for verdict in verdicts),
        "kl": fmean(kls),
        "reference_kl_last_tenth": fmean(line["reference_kl"] for line in metrics[-len(metrics) // 10 :]),
    }
    if "trust_region_kl" in metrics[-1]:
        result["median_d_last_half"] = median(
            line["trust_region_kl"] for line in metrics[len(metrics) // 2 :]
        )
    print(json.dumps(result))


if __name__ == "__main__":
    main()
