"""Hub revisions. A run records the commit of each model and data set that it loads, and keeps to it.

The pins belong to the process, since a model is loaded by its name in many places.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlhf.errors import UserError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_pins: dict[str, str] = {}


def pin_revisions(revisions: Mapping[str, str]) -> None:
    """From here on these commits are loaded, and the newest of any other repository."""
    _pins.clear()
    _pins.update(revisions)


def pinned_revisions() -> dict[str, str]:
    """The commit of each repository, by its path on the Hub: `ORG/MODEL` or `datasets/ORG/NAME`."""
    return dict(_pins)


def model_revision(name: str) -> str | None:
    """The `revision` for `from_pretrained`. None for a folder, or a name that will not load."""
    if name not in _pins and not Path(name).exists():
        from huggingface_hub import hf_hub_download

        try:  # The cache keeps a file in a folder that is named for its commit. It answers offline too.
            _pins[name] = Path(hf_hub_download(name, "config.json")).parent.name
        except Exception:  # Its errors have no common base, and `from_pretrained` explains them.
            return None
    return None if Path(name).exists() else _pins[name]


def load_hub_dataset(name: str, subset: str | None) -> Any:
    """What `datasets.load_dataset` gives, at the pinned commit."""
    import datasets
    from datasets.packaged_modules.cache.cache import Cache

    key = f"datasets/{name}"
    pin = _pins.get(key)
    found = datasets.load_dataset(name, subset, revision=pin) if pin else datasets.load_dataset(name, subset)
    files = [Path(file["filename"]) for split in found.values() for file in split.cache_files]
    if not files or not _COMMIT.fullmatch(files[0].parent.name):
        return found
    *_, config, version, commit, _ = files[0].parts
    if _pins.setdefault(key, commit) == commit:
        return found
    # Offline, `datasets` ignores the revision, and gives the newest copy in its cache.
    if not files[0].parent.with_name(_pins[key]).is_dir():
        raise UserError(f"the run began with its revision {pin}, which is not in the cache. Go online once.")
    short_name = name.rpartition("/")[2]
    return Cache(
        repo_id=name, dataset_name=short_name, config_name=config, version=version, hash=pin
    ).as_dataset()
