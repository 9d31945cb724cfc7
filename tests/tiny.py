"""Tiny random models and tokenizers, and the plain `transformers` numbers that tests compare with."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from rlhf.models.checks import choose_paths
from rlhf.models.language_model import LanguageModel
from rlhf.rollouts.engine import check_decode_loop
from rlhf.rollouts.episode import Episode, TokenizedPrompt
from rlhf.rollouts.sampler import random_streams

CONTROLS = ["<bos>", "<eos>", "<turn>", "<end>"]
BOS, EOS, TURN, END = range(4)
VOCABULARY = len(CONTROLS) + 256
TEMPLATE = (
    "<bos>{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

_COMMON = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
_GROUPED = _COMMON | {"intermediate_size": 48, "num_key_value_heads": 2}
_WINDOWED = _GROUPED | {
    "head_dim": 8,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
_QWEN = _WINDOWED | {"use_sliding_window": True}
FAMILIES = {
    "llama": _GROUPED,
    "gpt2": _COMMON | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": _COMMON | {"intermediate_size": 48},
    "qwen2": _QWEN,
    "qwen3": _QWEN,
    "qwen3_moe": _GROUPED
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    | {"use_sliding_window": True, "sliding_window": 5},
    "mistral": _GROUPED | {"sliding_window": 5},
    "phi3": _GROUPED | {"sliding_window": 5},
    "gemma2": _WINDOWED
    | {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gemma3_text": _WINDOWED,
    "olmo2": _GROUPED,
    "granite": _GROUPED | {"logits_scaling": 3.0, "attention_multiplier": 0.2},
    "cohere": _GROUPED | {"logit_scale": 0.5},
    "phi": _GROUPED,
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"]},
    "roberta": _COMMON | {"intermediate_size": 48},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48, "max_position_embeddings": 256},
}
PLAIN_FAMILIES = ["bloom", "lfm2"]
PACKED_FAMILIES = [name for name in FAMILIES if name not in [*PLAIN_FAMILIES, "roberta", "distilbert"]]


def make_tokenizer(template=None):
    """One token for each byte. It adds BOS by itself, and its pad token is its EOS."""
    tokens = CONTROLS + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    core.add_special_tokens(CONTROLS)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>", chat_template=template
    )


def make_model(family="llama", classifier=False, seed=0, **changes):
    settings = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    settings |= {"initializer_range": 0.15, "num_labels": 1} | FAMILIES[family] | changes
    torch.manual_seed(seed)
    auto = AutoModelForSequenceClassification if classifier else AutoModelForCausalLM
    return auto.from_config(AutoConfig.for_model(family, **settings), attn_implementation="eager").eval()


def save_model(folder, family="llama", template=None, **options):
    make_model(family, **options).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def checked(model, temperature=1.0, longest=64):
    """`model` after the start-up check."""
    language_model = LanguageModel(model, temperature)
    choose_paths(language_model, longest)
    check_decode_loop(language_model)
    return language_model


def plain_log_softmax(model, prompt, completion, temperature=1.0):
    """[completion, vocabulary] from an unpadded forward pass over one row."""
    logits = model(torch.tensor([prompt + completion], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)


def plain_log_prob(model, prompt, completion, temperature=1.0):
    return plain_log_softmax(model, prompt, completion, temperature)[range(len(completion)), completion]


def episode(row, text, ids=(), finished=True):
    """As a reward gets it."""
    size, reason = len(ids), "stop" if finished else "length"
    return Episode(
        TokenizedPrompt(row, []), 0, list(ids), [True] * size, [0] * size, [0] * size, reason, text, text
    )


def streams(seed, rows, length):
    return random_streams([[*seed, row] for row in rows], length)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def vowel_share(completions, **_):
    """A reward that a byte-level model can learn in a few steps."""
    texts = [text if isinstance(text, str) else text[0]["content"] for text in completions]
    return [sum(letter in "aeiouAEIOU" for letter in text) / 2 for text in texts]


def mean_id(completion_ids, **_):
    """A reward that differs for nearly every completion."""
    return [sum(ids) / len(ids) / 100 for ids in completion_ids]
