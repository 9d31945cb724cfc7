"""The folder that a run writes. Nothing that the run did not write is ever replaced."""

import json
import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.recipe.schema import Recipe
from rlhf.recipe.yaml_text import to_yaml
from rlhf.runs.identity import differences, with_new_keys

FORMAT_VERSION = 1
MARKER = "run.json"


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def finished(self) -> bool:
        """The summary is written last."""
        return self._marker() is not None and (self.path / "summary.json").exists()

    @property
    def summary(self) -> dict[str, Any]:
        return json.loads((self.path / "summary.json").read_text("utf-8"))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    def check_usable(self, identity: dict[str, Any]) -> None:
        """Refuse a folder that holds anything but a run with this identity, or one that never took a step."""
        marker = self._marker()
        if marker is None:
            if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
                raise UserError(f"{self.path} holds something that is not a run. Choose another --output.")
        elif marker["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer version of rlhf. Upgrade to open it.")
        elif (self.finished or self.has_steps) and (
            changed := differences(with_new_keys(marker["identity"], identity), identity)
        ):
            raise UserError(
                f"{self.path} holds a run that differs in {', '.join(changed)}. "
                "Choose another --output, or delete that folder."
            )

    def begin(self, recipe: Recipe, identity: dict[str, Any]) -> None:
        """Claim the folder, and clear what an unfinished attempt at the same run left in it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._write_json(
                MARKER, {"rlhf_run": True, "format_version": FORMAT_VERSION, "identity": identity}
            )
        except OSError as error:
            raise UserError(f"Cannot write to the output folder {self.path}: {error.strerror}.") from None
        (self.path / "recipe.yaml").write_text(to_yaml(recipe.model_dump(mode="json")), "utf-8")
        for log in ("metrics.jsonl", "samples.jsonl"):
            (self.path / log).unlink(missing_ok=True)
        shutil.rmtree(self.partial_model, ignore_errors=True)

    def append(self, log: str, lines: Iterable[dict[str, Any]]) -> None:
        if text := "".join(json.dumps(_finite(line)) + "\n" for line in lines):
            with (self.path / log).open("a", encoding="utf-8") as file:
                file.write(text)

    @property
    def partial_model(self) -> Path:
        """Where the model is written. `keep_model` renames it once it is whole."""
        return self.path / "model.partial"

    def keep_model(self) -> None:
        for kept in (self.model, self.path / "adapter"):
            shutil.rmtree(kept, ignore_errors=True)
        if (adapter := self.partial_model / "adapter").exists():
            adapter.rename(self.path / "adapter")
        self.partial_model.rename(self.model)

    def finish(self, summary: dict[str, Any]) -> None:
        self._write_json("summary.json", summary)

    @property
    def has_steps(self) -> bool:
        return (self.path / "metrics.jsonl").exists()

    def _marker(self) -> dict[str, Any] | None:
        try:
            marker = json.loads((self.path / MARKER).read_bytes())
        except (OSError, ValueError):
            return None
        return marker if isinstance(marker, dict) and marker.get("rlhf_run") else None

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        partial = self.path / f"{name}.partial"
        partial.write_text(json.dumps(_finite(content), indent=2) + "\n", "utf-8")
        partial.replace(self.path / name)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
