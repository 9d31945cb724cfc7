"""A pretrained model, made ready to be trained as a reward model."""

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from rlhf.errors import UserError
from rlhf.lm.loading import load_config, load_model, quiet_transformers
from rlhf.recipe.paths import adapter_base


def load_with_score_head(name: str) -> PreTrainedModel:
    """In fp32, with one output. A model that is already a reward model keeps its head."""
    if adapter_base(name):
        raise UserError(
            f"model: {name} is an adapter, and a reward run starts from a whole model. Merge it first."
        )
    config = load_config(name)
    is_trained = config.num_labels == 1 and "SequenceClassification" in str(config.architectures)
    config.id2label, config.label2id, config.problem_type = {0: "reward"}, {"reward": 0}, None
    model = load_model(AutoModelForSequenceClassification, name, new_head=True, config=config)
    if not is_trained and isinstance(getattr(model, "score", None), torch.nn.Linear):
        torch.nn.init.normal_(model.score.weight, std=(model.score.in_features + 1) ** -0.5)
    return model


def choose_pad_token(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, used: set[int], last: set[int]
) -> bool:
    """Give the model and its tokenizer one pad token, which no text ends in. Returns whether it is a new one.

    transformers reads a decoder's score at the last token that is not padding. Where texts end in the pad
    token, as when it is also the end of turn, the score would be read one token early.
    `used` holds every id of the texts, and `last` those that end one.
    """
    size = model.get_input_embeddings().num_embeddings
    if tokenizer.pad_token_id in {None, *last}:
        unused = set(tokenizer.all_special_ids) - used
        spare = tokenizer.convert_ids_to_tokens(min(unused)) if unused else "<|reward_pad|>"
        tokenizer.add_special_tokens({"pad_token": spare})
        if tokenizer.pad_token_id >= size:
            with quiet_transformers():
                model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        model.get_input_embeddings().padding_idx = None  # The old pad token is a real one, and must learn.
    # Left padding would shift the positions of models that count them from the start of the row.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return tokenizer.pad_token_id >= size
