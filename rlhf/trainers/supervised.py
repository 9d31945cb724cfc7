"""What SFT and DPO share: a loss on given completions, summed over packed micro-batches and processes."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rlhf.data.splits import Splits
from rlhf.models.build import CausalLM, build_model
from rlhf.models.language_model import TokenBatch
from rlhf.models.memory import MemoryEstimate
from rlhf.models.packing import computed_tokens, split_by_budget
from rlhf.models.router_loss import recording_routers, router_loss_weight
from rlhf.parallel.collectives import balance_by_tokens, gather
from rlhf.recipe.schema import SupervisedRecipe
from rlhf.trainers.base import Metrics
from rlhf.trainers.datasets import Example, SupervisedDataset
from rlhf.trainers.language import LanguageTrainer, generation_config

Loss = Callable[[list[Example]], Tensor]
"""From a micro-batch to [2]: what it adds to the whole batch's loss, and to its accuracy."""


class SupervisedTrainer(LanguageTrainer):
    """The base of the SFT and DPO trainers."""

    def __init__(self, recipe: SupervisedRecipe, rows: Splits[Any], reference: bool = False) -> None:
        super().__init__(recipe)
        self.recipe, self.held_out, self.overlap = recipe, rows.held_out, rows.overlap
        self.dataset = dataset = SupervisedDataset(recipe, rows)
        self.tokenizer, self.cursor, self.steps = dataset.renderer.tokenizer, dataset.cursor, dataset.steps

        placement = self._plan_memory(MemoryEstimate(recipe, dataset.longest))
        built = build_model(CausalLM(recipe.model, dataset.longest), placement, recipe, reference)
        self._set_model(built)
        self.policy, self.reference = built.module, built.reference
        self._router_weight = router_loss_weight(self.model.config)

    def training_step(self) -> Metrics:
        batch = [self.dataset.encode(self.dataset.train[index]) for index in self.cursor.next_batch()]
        metrics, grad_norm = self.optimizer.update(lambda: self._measure(batch))
        return metrics | {"tokens": _tokens(batch), "grad_norm": grad_norm}

    @torch.no_grad()
    def evaluate(self) -> Metrics:
        figures = self._measure(list(map(self.dataset.encode, self.dataset.eval)))
        return figures | {"rows": len(self.dataset.eval), "held_out": self.held_out, "overlap": self.overlap}

    @abstractmethod
    def _loss_for(self, batch: Sequence[Example]) -> Loss:
        """The loss divides by counts over the whole `batch`, so that no split of it changes the gradient."""

    def _measure(self, batch: Sequence[Example]) -> Metrics:
        """With gradients on, this also goes backward."""
        loss = self._loss_for(batch)
        if self._router_weight:
            loss = self._with_router_loss(loss, batch)
        total, accuracy = self._sum(batch, loss)
        return {"loss": float(total), "accuracy": float(accuracy)}

    def _sum(self, batch: Sequence[Example], function: Callable[[list[Example]], Tensor]) -> Tensor:
        """`function`'s sum over micro-batches and processes. With gradients on, its first cell is a loss."""
        backbone = self.policy.backbone
        groups = _sharing_a_pass(batch, backbone.packed)
        texts = [sorted(ids for example in group for ids in example.texts) for group in groups]
        shard = balance_by_tokens([computed_tokens(own, backbone.packed) for own in texts])

        def run(examples: list[Example], weight: float = 1.0) -> Tensor:
            result = weight * function(examples)
            if result.requires_grad:
                self.optimizer.backward(result[0])
            return result.detach()

        def run_all() -> list[Tensor]:
            self.optimizer.clear_gradients()
            parts = split_by_budget([texts[index] for index in shard], self.budget.tokens, backbone.packed)
            return [
                run([example for index in part for example in groups[shard[index]]])
                for part in backbone.passes.evenly(parts, lambda: run([batch[0]], weight=0))
            ]

        return torch.stack(gather([part.cpu() for part in self.budget.retrying(run_all)])).sum(dim=0)

    def _token_batch(self, examples: list[Example]) -> TokenBatch:
        """Each text of each example in turn. Its actions are the trained tokens."""
        prompts = [ids[:start] for texts, start in examples for ids in texts]
        targets = [ids[start:] for texts, start in examples for ids in texts]
        # One more token, which is no action, makes each text's last an input too, as the router loss needs.
        masks = [[*[True] * len(ids), False] for ids in targets]
        return TokenBatch(prompts, [[*ids, 0] for ids in targets], masks)

    def _with_router_loss(self, loss: Loss, batch: Sequence[Example]) -> Loss:
        backbone, tokens = self.policy.backbone, _tokens(batch)

        def count_routes(examples: list[Example]) -> Tensor:
            sequences, starts = self._token_batch(examples).contexts()
            with recording_routers(backbone, sequences) as sums:
                backbone.passes.run(lambda: backbone(sequences, starts))
            return torch.stack(sums).sum(dim=0)[0]

        with torch.no_grad():
            shares = (self._sum(batch, count_routes) / tokens).to(self.device)

        def with_routers(examples: list[Example]) -> Tensor:
            with recording_routers(backbone, self._token_batch(examples).contexts()[0]) as sums:
                value, accuracy = loss(examples)
            passes = 1 if self.policy.chunks_head else 2  # The model's own head runs the backbone again.
            balance = len(shares) * shares @ torch.stack(sums).sum(dim=0)[1] / (tokens * passes)
            return torch.stack([value + self._router_weight * balance, accuracy])

        return with_routers

    def _config_setter(self) -> Callable[[PreTrainedModel], None]:
        config = generation_config(self.dataset.renderer.stop_ids(self.model), self.tokenizer)
        return lambda model: setattr(model, "generation_config", config)


def _tokens(batch: Sequence[Example]) -> int:
    return sum(len(ids) for example in batch for ids in example.texts)


def _sharing_a_pass(batch: Sequence[Example], is_packed: bool) -> list[list[Example]]:
    """Groups of turns that each continue the one before, so that a group costs only its longest."""
    groups: list[list[Example]] = []
    for example in sorted(batch):
        before, (first, *others) = groups[-1][-1].texts[0] if groups else None, example.texts
        if is_packed and before and not others and first[: len(before)] == before:
            groups[-1].append(example)
        else:
            groups.append([example])
    return groups
