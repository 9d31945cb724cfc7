"""A checkpoint's large tensors, through torch.distributed.checkpoint. Each process writes its shard."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from rlhf.errors import UserError

INDEX = ".metadata"
_PART_OF_AN_INDEX = {
    "torch": {"Size", "float32", "int64"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    # Not BytesStorageMetadata, since torch unpickles what such an entry points to.
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "ChunkStorageMetadata", "TensorStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


def save_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    with _plain_errors():
        dcp.save(tensors, storage_writer=_Writer(folder))


def load_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    """In place, however the writers and the readers are sharded."""
    with _plain_errors():
        dcp.load(tensors, storage_reader=_Reader(folder))


def stored_shapes(folder: Path) -> dict[str, torch.Size]:
    return {name: entry.size for name, entry in _Reader(folder).read_metadata().state_dict_metadata.items()}


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would record the folder's path on this machine."""


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Any:
        """torch would read it as any pickle, which can run code."""
        with Path(self.path, INDEX).open("rb") as file:
            return _IndexUnpickler(file).load()


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _PART_OF_AN_INDEX.get(module, ()):
            raise UserError(
                f"The checkpoint names {module}.{name}, which could run code, so it is not loaded."
            )
        return super().find_class(module, name)


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Every process gets the first cause, in place of a summary of all."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as summary:
        error = next(iter(summary.failures.values()))[0]
        raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
