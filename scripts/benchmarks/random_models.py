"""Qwen2-shaped models with random weights, and data for them, made without a network."""

import json
import math
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rlhf.models.hardware import default_device
from rlhf.models.loading import quiet_transformers

KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "tiny": (300, 32, 64, 2, 4, 2),
    "small": (4096, 256, 512, 4, 4, 2),
    "0.5B": (151_936, 896, 4864, 24, 14, 2),
    "1.5B": (151_936, 1536, 8960, 28, 12, 2),
    "7B": (152_064, 3584, 18_944, 28, 28, 4),
}
CONTROLS = ["<end>", "<pad>", "<user>", "<assistant>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def save_model(folder: Path, shape: str, mean_length: int) -> str:
    """Its completions end at random, after about `mean_length` tokens."""
    sizes = dict(zip(KEYS, SHAPES[shape], strict=True))
    # Llama's classes have Qwen2's shape, less a bias, and leave the tokenizer as it is saved.
    config = AutoConfig.for_model(
        "llama",
        **sizes,
        max_position_embeddings=8192,
        tie_word_embeddings=shape != "7B",
        eos_token_id=0,
        bos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(default_device()), torch.no_grad(), quiet_transformers():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.get_input_embeddings().weight[:, 0] += 0.5  # So that all states have a direction in common.
        states = model.base_model(torch.randint(config.vocab_size, (4, 64))).last_hidden_state.flatten(0, 1)
        logits, common = model.lm_head(states).float(), states.float().mean(dim=0)
        lift = (logits.logsumexp(dim=1) - logits[:, 0]).mean() - math.log(mean_length)
        model.lm_head.weight[0] += lift * common / common.square().sum()
        model.save_pretrained(folder)

    words = CONTROLS + [f"w{number}" for number in range(len(CONTROLS), config.vocab_size)]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(CONTROLS)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_pairs(path: Path, count: int, longest: int, shortest: int = 0) -> str:
    """Prompts and completions of mixed length."""
    chance = random.Random(0)

    def text() -> str:
        return " ".join(
            f"w{chance.randrange(10, 300)}"
            for _ in range(chance.randint(max(longest // 8, shortest, 3), longest))
        )

    rows = ({"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
