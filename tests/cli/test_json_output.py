"""`--json` keeps stdout for its one object."""

import json
import subprocess

import rlhf
from tests.launching import start

TALKATIVE = """
import atexit, ctypes, os, subprocess, sys
if "eval" in sys.argv:
    print("at import")
    atexit.register(print, "at exit")
def reward(completion_ids):
    if "eval" in sys.argv:
        print("from print")
        sys.__stdout__.write("from the first stream\\n")
        ctypes.CDLL(None).puts(b"from C")
        subprocess.run(["echo", "from a child"])
    return [sum(ids) / 100 for ids in completion_ids]
"""


def test_what_a_reward_prints_goes_to_stderr(policy_recipe, tmp_path):
    (tmp_path / "talkative.py").write_text(TALKATIVE)
    run = rlhf.train(policy_recipe, steps=1, rewards=[{"function": f"{tmp_path}/talkative.py:reward"}])
    process = start("-m", "rlhf", "eval", run.path, "--json", "--samples=2", stdout=subprocess.PIPE)
    said, errors = process.communicate(timeout=400)
    assert json.loads(said)["samples"] == 2
    for text in ("at import", "at exit", "from print", "from the first stream", "from C", "from a child"):
        assert text in errors
