"""The folder that a comparison writes."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf.errors import UserError
from rlhf.experiments.results import Comparison, Entry
from rlhf.reports.comparison_page import comparison_page
from rlhf.runs.disk import read_object, refuse_newer, refuse_occupied, to_json, write_text
from rlhf.runs.folder import Run

FORMAT_VERSION = 1
RESULT = "comparison.json"
_EXTRAS = ("tuning", "gradient_variance", "best_of_n")


@dataclass(frozen=True)
class ComparisonFolder:
    path: Path

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def exists(self) -> bool:
        return "rlhf_comparison" in read_object(self.path / RESULT)

    @property
    def result(self) -> dict[str, Any]:
        stored = read_object(self.path / RESULT)
        refuse_newer(self.path, stored["format_version"], FORMAT_VERSION)
        return stored

    @property
    def failed(self) -> list[dict[str, Any]]:
        return [run for run in self.result["runs"] if run["status"] == "failed"]

    def refuse_other_contents(self) -> None:
        if self.exists:
            refuse_newer(self.path, read_object(self.path / RESULT)["format_version"], FORMAT_VERSION)
        else:
            refuse_occupied(self.path, RESULT, "comparison")

    def claim(self) -> None:
        if not self.exists:
            self._write({"runs": []})

    def remembered(self, name: str, identity: Any, measure: Callable[[], Any]) -> Any:
        """What `measure` gave the last time that it was called for this `identity`, or else now."""
        path, key = self.path / f"{name}.json", json.loads(to_json({"key": identity}))
        if (stored := read_object(path)).get("key") != key["key"]:
            write_text(path, to_json(stored := key | {"value": measure()}))
        return stored["value"]

    def publish(self, comparison: Comparison) -> None:
        result = comparison.result()
        for run in result["runs"]:
            run["folder"] = Path(run["folder"]).relative_to(self.path).as_posix()
        write_text(self.report, comparison_page(self.path.name, comparison, result))
        self._write(result)

    def comparison(self) -> Comparison:
        stored = self.result
        if not stored["runs"]:
            raise UserError(f"{self.path} has not finished. The command that started it resumes it.")
        entries = [
            Entry(run["variant"], run["seed"], Run(self.path / run["folder"]), run.get("error"))
            for run in stored["runs"]
        ]
        differences = {own["variant"]: own["keys"] for own in stored["variants"]}
        extras = {key: stored[key] for key in _EXTRAS if key in stored}
        return Comparison(entries, stored["task"], differences, stored["threshold"], extras)

    def _write(self, result: dict[str, Any]) -> None:
        marker = {"rlhf_comparison": True, "format_version": FORMAT_VERSION}
        write_text(self.path / RESULT, to_json(marker | result, indent=2))
