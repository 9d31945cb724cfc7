"""Multimodal models. Only the text is trained; the towers and the processor are saved as they came."""

import shutil
from pathlib import Path

from torch import nn
from transformers import AutoModelForMultimodalLM, PreTrainedModel
from transformers.utils import cached_file

from rlhf.errors import UserError
from rlhf.hub import model_revision
from rlhf.models.loading import is_multimodal, load_model
from rlhf.models.quantization import dequantize
from rlhf.recipe.paths import adapter_base
from rlhf.terminal import note

_PROCESSOR_FILES = [
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
]
# Older processors keep their template here, and prefer it to the tokenizer's.
_PROCESSOR_TEMPLATE = "chat_template.json"


def text_backbone(model: PreTrainedModel) -> nn.Module:
    """The layers that text passes through, without the head."""
    return model.get_decoder() if is_multimodal(model.config) else model.base_model


def freeze_towers(model: PreTrainedModel) -> None:
    """They get no gradient from text, so they need no optimizer state or adapters, and must not decay."""
    if is_multimodal(model.config):
        text = nn.ModuleList(filter(None, [text_backbone(model), model.get_output_embeddings()]))
        for parameter in set(model.base_model.parameters()).difference(text.parameters()):
            parameter.requires_grad = False


def with_towers(model: PreTrainedModel, start: str) -> PreTrainedModel:
    """`model`, inside the multimodal model `start` if transformers loaded only the text of that."""
    if is_multimodal(model.config) or not model.can_generate():
        return model
    try:
        whole = load_model(AutoModelForMultimodalLM, adapter_base(start) or start)
    except UserError:  # Some repositories have dropped the towers' weights, and kept the config.
        note(f"{start} does not load with its towers, so only the text model is saved.")
        return model
    dequantize(whole)
    for trained in (model, model.get_decoder()):
        if names := [name for name, module in whole.named_modules() if type(module) is type(trained)]:
            whole.set_submodule(names[0], trained)
            whole.set_output_embeddings(model.get_output_embeddings())
            whole.config.text_config, whole.generation_config = model.config, model.generation_config
            whole.config.tie_word_embeddings = model.config.tie_word_embeddings
            return whole
    note(f"{type(whole).__name__} has no {type(model).__name__} in it, so only the text model is saved.")
    return model


def copy_processor(start: str, folder: Path, with_template: bool) -> None:
    """As files, since opening a processor needs the libraries for its images or audio."""
    for file in _PROCESSOR_FILES + [_PROCESSOR_TEMPLATE] * with_template:
        for name in filter(None, [start, adapter_base(start)]):
            if found := cached_file(
                name, file, revision=model_revision(name), _raise_exceptions_for_missing_entries=False
            ):
                shutil.copyfile(found, folder / file)
                break
