"""What each side of a benchmark reads, and what it reports."""

import argparse
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def read_work() -> dict[str, Any]:
    """The work's file, and then this side's own settings as JSON."""
    parser = argparse.ArgumentParser()
    parser.add_argument("work", type=Path)
    parser.add_argument("settings", type=json.loads)
    arguments = parser.parse_args()
    return json.loads(arguments.work.read_text()) | arguments.settings


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()


def result(step_ends: list[float], **more: Any) -> dict[str, Any]:
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"step_ends": step_ends, "peak_gib": peak / 2**30, **more}


def report(found: dict[str, Any]) -> None:
    print("\n" + json.dumps(found))


def shortness(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """GRPO's reward. It differs within a group, so that no side can skip an update."""
    return [-(len(ids) + sum(ids) % 7) / 50 for ids in completion_ids]
