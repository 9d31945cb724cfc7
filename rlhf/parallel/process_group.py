"""A run's processes: starting them for `processes: N`, or joining those of torchrun or accelerate."""

import os
import pickle
import re
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from rlhf.errors import RunFailed, Stopped, UserError
from rlhf.parallel.supervisor import refuse_unguarded_script, supervising
from rlhf.recipe.schema import LanguageRecipe, Recipe

SECONDS_TO_AGREE = 65
# One process may wait this long for another's reward function.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# What `accelerate launch` puts in the environment: the supported values, and what others ask for.
_SUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": ("false", "DeepSpeed"),
    "ACCELERATE_USE_MEGATRON_LM": ("false", "Megatron-LM"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("false", "tensor or context parallelism"),
    "ACCELERATE_MIXED_PRECISION": ("no|bf16|fp16", "a precision other than bf16, fp16 or fp32"),
    "ACCELERATE_DYNAMO_BACKEND": ("no", "a dynamo backend"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": (
        "1|auto",
        "gradient accumulation (batch_size is the whole batch)",
    ),
    "FSDP_VERSION": ("2", "FSDP version 1"),
    "FSDP_OFFLOAD_PARAMS": ("false", "offloading to the CPU"),
    "FSDP_ACTIVATION_CHECKPOINTING": ("false", "activation checkpointing (set it in the recipe)"),
}


def launched_processes() -> int:
    """As torchrun or MPI tells it, before any group is joined."""
    return next(
        (
            int(os.environ[key])
            for key in ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE")
            if key in os.environ
        ),
        1,
    )


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def launcher_asks_for_fsdp() -> bool:
    return _setting("ACCELERATE_USE_FSDP") == "true"


def check_launcher(recipe: Recipe) -> None:
    """Refuse a launcher's mode that is not supported, or that the recipe contradicts."""
    refuse_unguarded_script()
    for key, (supported, mode) in _SUPPORTED.items():
        if key in os.environ and not re.fullmatch(supported, _setting(key)):
            raise UserError(f"The accelerate config asks for {mode}, which rlhf does not support.")
    count, by_accelerate = launched_processes(), "ACCELERATE_MIXED_PRECISION" in os.environ
    if count == 1 and by_accelerate and _setting("MASTER_ADDR") and not _setting("WORLD_SIZE"):
        raise UserError(
            "accelerate was asked for several processes, but has started one. "
            "On GPUs add --multi_gpu. On CPU cores use `rlhf train --processes=N` or torchrun."
        )
    if count > 1 and recipe.processes not in (None, count):
        raise UserError(
            f"processes is {recipe.processes}, but the launcher has started {count}. Set it to null."
        )
    if launcher_asks_for_fsdp() and (recipe.sharding == "ddp" or not isinstance(recipe, LanguageRecipe)):
        raise UserError("The accelerate config asks for FSDP, and the recipe for whole models.")
    asked, precision = _setting("ACCELERATE_MIXED_PRECISION"), getattr(recipe, "precision", "fp32")
    if asked in ("bf16", "fp16") and precision != asked and (asked, precision) != ("bf16", "auto"):
        raise UserError(f"The accelerate config asks for {asked}, and the recipe for {precision}.")


def launch(work: Callable[[], object], count: int) -> None:
    """Run `work` in `count` new processes that form a group. The first to fail ends all, with its error."""
    try:
        pickle.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"With processes, a recipe's functions must be at the top level of a file: {error}"
        ) from None
    with tempfile.TemporaryDirectory() as folder, supervising() as supervisor:
        for rank in range(count):
            in_group = partial(_run_in_group, work, Path(folder, "store"), rank, count)
            supervisor.start(rank, in_group, _rank_environment(rank, count), is_rank=True)
        ended = []
        while supervisor.running:
            rank, outcome = supervisor.wait()
            if outcome.kind in ("stopped", "peer_lost"):  # Another may still be saving, or know the cause.
                ended.append((rank, outcome))
            elif outcome.kind != "finished":
                ended.insert(0, (rank, outcome))
                break
    if not ended:
        return
    rank, outcome = ended[0]
    if outcome.kind not in ("user_error", "run_failed", "exception"):
        if supervisor.signals:
            raise Stopped(supervisor.signals[0])
        if outcome.kind == "stopped" or outcome.status == 128 + signal.SIGINT:
            raise Stopped(outcome.status - 128)
    raise (UserError if outcome.kind == "user_error" else RunFailed)(outcome.describe(f"Process {rank}"))


def _rank_environment(rank: int, count: int) -> dict[str, str]:
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    # They meet through a file and talk over loopback, so that no port is open to other machines.
    interfaces = {
        key: os.environ.get(key, name)
        for _, name in socket.if_nameindex()
        if name in ("lo", "lo0")
        for key in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    }
    return {key: str(value) for key, value in ranks.items()} | interfaces


def _run_in_group(work: Callable[[], object], store: Path, rank: int, count: int) -> None:
    import torch

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // count, 1))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    join(init_method=store.as_uri(), rank=rank, world_size=count)
    work()
    leave()


def join(**options: Any) -> None:
    """`options` go to `init_process_group`. On GPUs, what is in main memory still goes through gloo."""
    if _setting("ACCELERATE_USE_CPU") in ("true", "1"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Left on, it makes transformers 5.17 load zeros on all but the first process, for a broadcast to fill.
    if launcher_asks_for_fsdp():
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    if launched_processes() > 1:
        import torch
        from accelerate import PartialState

        if on_gpus := torch.cuda.is_available():
            _prepare_gpus()
        PartialState(
            not on_gpus,
            backend="cpu:gloo,cuda:nccl" if on_gpus else "gloo",
            timeout=COLLECTIVE_TIMEOUT,
            **options,
        )


def agreed[T](read: Callable[[], T]) -> T:
    """What all processes see in the output folder. A network file system may need time to show it."""
    if launched_processes() == 1:
        return read()
    from rlhf.parallel.collectives import gather

    for _ in range(SECONDS_TO_AGREE):
        first, *others = gather([read()])
        if all(other == first for other in others):
            return first
        time.sleep(1)
    raise UserError("The machines do not see the same output folder. It must be on a disk that all share.")


def leave() -> None:
    if launched_processes() > 1:
        import torch.distributed as dist

        dist.destroy_process_group()


def _setting(key: str) -> str:
    return os.environ.get(key, "").lower()


def _prepare_gpus() -> None:
    from accelerate.utils import check_cuda_p2p_ib_support

    if "LOCAL_RANK" not in os.environ:
        raise UserError("On GPUs, start the processes with torchrun, accelerate launch or --processes.")
    if not check_cuda_p2p_ib_support():  # As `accelerate launch` does for RTX 4000 cards.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
