"""TRL's trainers, used for their batches and losses. The loop, the weights and the processes stay ours."""

import copy
import tempfile
from typing import Any, NamedTuple

import datasets
from accelerate.utils import patch_environment
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from rlhf.errors import UserError
from rlhf.lm.loading import quiet_transformers
from rlhf.recipe.supervised import DpoRecipe, SupervisedRecipe
from rlhf.tasks.examples import Example
from rlhf.terminal import silenced

IGNORED = -100


class Measured(NamedTuple):
    """Means over a micro-batch's pairs, or over its learned tokens."""

    loss: Tensor
    accuracy: float


class _LossOnly:
    def _send_telemetry(self) -> None:
        """TRL would report each trainer to the Hub."""

    def _move_model_to_device(self, *_: Any) -> None:
        """It is there already, and a copy would part it from its master weights."""


class _Sft(_LossOnly, SFTTrainer):
    pass


class _Dpo(_LossOnly, DPOTrainer):
    pass


class TrlLoss:
    def __init__(
        self,
        recipe: SupervisedRecipe,
        model: PreTrainedModel,
        reference: PreTrainedModel | None,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        self._is_dpo = isinstance(recipe, DpoRecipe)
        keys: dict[str, Any] = {
            "seed": recipe.seed,
            "use_cpu": model.device.type == "cpu",
            "report_to": "none",
        }
        keys |= {
            "bf16": False,
            "gradient_checkpointing": False,
            "max_length": None,
            "pad_to_multiple_of": None,
        }
        given = {"model": model, "processing_class": copy.deepcopy(tokenizer)}
        # It wants rows to start with. These are never trained on.
        row = {"prompt": "a", "chosen": " b", "rejected": " c"} if self._is_dpo else {"input_ids": [0, 0]}
        # The models are sharded and cast already, whatever the launcher has asked accelerate for.
        as_placed = patch_environment(accelerate_use_fsdp="false", accelerate_mixed_precision="no")
        try:
            with tempfile.TemporaryDirectory() as folder, quiet_transformers(), silenced(), as_placed:
                given["train_dataset"] = datasets.Dataset.from_list([row])
                if isinstance(recipe, DpoRecipe):
                    config = _one_device(DPOConfig(folder, beta=recipe.beta, **keys, **recipe.trl))
                    self._trainer: Any = _Dpo(**given, ref_model=reference, args=config)
                else:
                    self._trainer = _Sft(**given, args=_one_device(SFTConfig(folder, **keys, **recipe.trl)))
        except (TypeError, ValueError) as error:
            raise UserError(f"TRL cannot train this recipe: {error}") from error
        # Processes take different numbers of micro-batches, so none may wait here for another's metrics.
        accelerator = self._trainer.accelerator
        accelerator.gather = accelerator.gather_for_metrics = lambda cells: cells

    def weight(self, example: Example) -> int:
        """What the example counts for in a mean."""
        return 1 if self._is_dpo else len(example.texts[0]) - example.start

    def __call__(self, examples: list[Example]) -> Measured:
        trainer, model = self._trainer, self._trainer.model
        batch = trainer.data_collator(list(map(self._row, examples)))
        loss = trainer.compute_loss(model, {name: cells.to(model.device) for name, cells in batch.items()})
        logged = {name: values.pop() for name, values in trainer._metrics["eval"].items() if values}
        if not self._is_dpo:
            return Measured(loss, logged["mean_token_accuracy"])
        # At the start every pair is a tie, which TRL counts as wrong.
        return Measured(loss, logged["rewards/accuracies"] if logged["rewards/margins"] else 0.5)

    def _row(self, example: Example) -> dict[str, list[int]]:
        (first, *rest), start = example
        if self._is_dpo:
            return {"prompt_ids": first[:start], "chosen_ids": first[start:], "rejected_ids": rest[0][start:]}
        return {"input_ids": first, "labels": [IGNORED] * start + first[start:]}


def _one_device(config: Any) -> Any:
    """A process that sees several GPUs would otherwise be taken to use them all."""
    config._n_gpu = min(config.n_gpu, 1)
    return config
