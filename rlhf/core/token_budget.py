"""The size of a micro-batch, which shrinks when memory runs out."""

import gc
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rlhf.terminal import note

FEWEST_TOKENS = 64
# These come as a plain RuntimeError.
_FAILED_TO_ALLOCATE = re.compile("DefaultCPUAllocator|CUBLAS_STATUS_ALLOC_FAILED|CUDA error: out of memory")

TO_SAVE_MEMORY = (
    "Lower token_budget, or set activation_checkpointing: true, lora: {rank: 16}, quantization: 4bit, "
    "critic: shared or, on several processes, sharding: fsdp. --dry_run estimates the need."
)


@dataclass
class TokenBudget:
    """The most tokens in a micro-batch. It halves each time that memory runs out."""

    tokens: int
    may_shrink: bool = True
    """Not with sharded models, where a process cannot repeat a pass by itself."""
    share: float = 1.0
    """How much of the first budget is left. The decode cache shrinks by as much."""

    def retrying[T](self, work: Callable[[], T]) -> T:
        """`work` must be safe to start again, and must not wait for another process."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self.may_shrink and self.tokens > FEWEST_TOKENS):
                    raise
            gc.collect()  # Out here, the error no longer holds the failed pass's tensors.
            torch.cuda.empty_cache()
            self.tokens, self.share = self.tokens // 2, self.share / 2
            note(f"Out of memory. Going on with a token_budget of {self.tokens:,}.", on_any_process=True)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(
        _FAILED_TO_ALLOCATE.search(str(error))
    )
