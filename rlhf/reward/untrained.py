"""A pretrained model, made ready to be trained as a reward model."""

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from rlhf.lm.loading import load_config, load_model, quiet_transformers


def load_with_score_head(name: str, device: torch.device) -> PreTrainedModel:
    """In fp32, with one output. A model that is already a reward model keeps its head."""
    config = load_config(name)
    is_trained = config.num_labels == 1 and "SequenceClassification" in str(config.architectures)
    config.id2label, config.label2id, config.problem_type = {0: "reward"}, {"reward": 0}, None
    model = load_model(AutoModelForSequenceClassification, name, device, torch.float32, True, config=config)
    if not is_trained and isinstance(getattr(model, "score", None), torch.nn.Linear):
        torch.nn.init.normal_(model.score.weight, std=(model.score.in_features + 1) ** -0.5)
    return model


def choose_pad_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, last_ids: set[int]) -> None:
    """Give the model and tokenizer one pad token that is not among `last_ids`, the ids that end texts.

    transformers reads a decoder's score at the last token that is not padding. Where texts end in the pad
    token, as when it is also the end of turn, the score would be read one token early.
    """
    candidates = [tokenizer.pad_token_id, tokenizer.eos_token_id, *tokenizer.all_special_ids]
    pad_id = next((id_ for id_ in candidates if id_ is not None and id_ not in last_ids), None)
    if pad_id is None:
        tokenizer.add_special_tokens({"pad_token": "<|reward_pad|>"})
        if len(tokenizer) > model.get_input_embeddings().num_embeddings:
            with quiet_transformers():
                model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    else:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_id)
    # Left padding would shift the positions of models that count them from the start of the row.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
