import json

from tests.launching import ROOT, finish, start


def test_the_gpu_check_runs_at_tiny_size_on_a_cpu(tmp_path):
    flags = ["--tiny", "--out", tmp_path / "out.json", "--peers", tmp_path / "none"]
    only = ["agreement *", "learning auto", "resume", "decoding *", "grpo *", "dpo *", "*lora *"]
    finish(start(ROOT / "scripts" / "benchmarks" / "gpu_check.py", *flags, "--only", *only))
    items = json.loads((tmp_path / "out.json").read_text())["items"]
    assert items["agreement fp32"]["learner"] < 1e-4 and items["resume"]["largest_difference"] == 0
    assert items["learning auto"]["passed"] and 1 < items["decoding tiny"]["8 rows"]["mean_length"] < 8
    assert set(items["grpo tiny"]["rlhf"]["phases"]) >= {"sample", "learn", "optimizer"}
