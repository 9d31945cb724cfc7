"""`task: sft`: teach a language model to write the completions in the data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlhf.recipe.schema import SftRecipe
from rlhf.trainers.datasets import Example
from rlhf.trainers.supervised import Loss, SupervisedTrainer


class SftTrainer(SupervisedTrainer):
    """The loss is the mean negative log-likelihood of the batch's trained tokens."""

    recipe: SftRecipe

    def _loss_for(self, batch: Sequence[Example]) -> Loss:
        trained_tokens = max(sum(len(texts[0]) - start for texts, start in batch), 1)

        def loss(examples: list[Example]) -> Tensor:
            tokens, highest = self._token_batch(examples), list[Tensor]()
            log_prob = self.policy.backbone.passes.run(
                lambda: self.policy.log_prob(tokens, lambda chunk: highest.append(chunk.amax(dim=1)))
            )
            # Dynamic fine-tuning weighs each token by its probability.
            weights = log_prob.detach().exp() if self.recipe.loss.loss_type == "dft" else 1
            correct = (log_prob >= torch.cat(highest)).sum()
            return torch.stack([-(weights * log_prob).sum(), correct]) / trained_tokens

        return loss
