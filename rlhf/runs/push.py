"""Uploading a run's model to the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import filter_repo_objects

from rlhf.errors import RunFailed, UserError
from rlhf.terminal import note

# In the Hub's patterns, * also matches a slash, and would reach into other people's folders.
_SHARD = f"-{'[0-9]' * 5}-of-{'[0-9]' * 5}"
_WEIGHTS = ["model.safetensors", f"model{_SHARD}.safetensors", "model.safetensors.index.json"]
# All that `from_pretrained` takes for weights. An adapter's config would send it to that adapter's base.
STALE_WEIGHTS = [
    *_WEIGHTS,
    *("pytorch_model.bin", f"pytorch_model{_SHARD}.bin", "pytorch_model.bin.index.json"),
    *("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"),
]
# What a run writes. A user's own files in model/ may be private.
MODEL_FILES = [
    *_WEIGHTS,
    *("README.md", "config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "audio_tokenizer_config.json",
    # The vocabularies of tokenizers that have no tokenizer.json, or keep another file beside it.
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "tekken.json", "emoji.json"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("entity_vocab.json", "word_shape.json", "word_pronunciation.json"),
]


def push_model(folder: Path, repository: str, public: bool) -> str:
    """Upload the model's files in `folder`, in place of the repository's earlier weights. Returns its URL."""
    if huggingface_hub.get_token() is None:
        raise UserError("Log in to the Hub first, with `hf auth login` or HF_TOKEN.")
    files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    if not any(filter_repo_objects(files, allow_patterns=_WEIGHTS)):
        raise UserError(f"{folder} holds no weights, so nothing is pushed.")
    hub = huggingface_hub.HfApi()
    try:
        made = hub.create_repo(repository, private=not public, exist_ok=True)
        is_allowed = public or hub.repo_info(made.repo_id).private
        if is_allowed:
            hub.upload_folder(
                repo_id=made.repo_id,
                folder_path=folder,
                allow_patterns=MODEL_FILES,
                delete_patterns=STALE_WEIGHTS,
            )
    except Exception as error:  # Its errors have no common base.
        raise RunFailed(f"Cannot push to {repository}: {error}") from error
    if not is_allowed:
        raise UserError(f"{made.repo_id} exists and is public. Add --public to push to it.")
    if others := sorted(filter_repo_objects(files, ignore_patterns=MODEL_FILES)):
        shown = ", ".join(others[:10]) + (f" and {len(others) - 10:,} more" if others[10:] else "")
        note(f"Left out, as they are not part of the model: {shown}. `hf upload` can add them.")
    return str(made)
