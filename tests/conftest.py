import gc
import os

os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch
from hypothesis import settings

# Without a GPU, its kernels run on the CPU, slowly. Triton reads this when it is first imported.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # Tiny models only lose time to threads.


def pytest_collection_finish():
    gc.freeze()  # Each run ends with a collection, which would walk through all of torch again.


def pytest_sessionfinish():
    gc.unfreeze()  # Or else Triton reports its objects as leaked.


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), "gpt2")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("chat"), "llama", tiny.TEMPLATE)


@pytest.fixture(scope="session")
def encoder_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("encoder"), "distilbert", classifier=True)


@pytest.fixture(scope="session")
def chat_reward_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("judge"), "llama", tiny.TEMPLATE, classifier=True, seed=1)


@pytest.fixture
def policy_recipe(tmp_path, base_model):
    prompts = [{"prompt": text} for text in ["One", "One more", "Two words here", "x", "The last prompt"]]
    return {
        "task": "policy",
        "model": base_model,
        "data": {"train": tiny.write_rows(tmp_path / "prompts.jsonl", prompts)},
        "rewards": [{"function": f"{tiny.__file__}:mean_id"}],
        "generation": {"max_new_tokens": 6},
        "optimizer": {"lr": 1e-3},
        "precision": "fp32",
        "steps": 2,
        "batch_size": 6,
        "output": str(tmp_path / "run"),
    }


@pytest.fixture
def reward_recipe(tmp_path, chat_model):
    """Completions that end in "!" win. They are as long as the ones that lose."""

    def pairs(numbers):
        return [{"prompt": f"Q{n}", "chosen": f"{n * 7}!", "rejected": f"{n * 7}?"} for n in numbers]

    return {
        "task": "reward",
        "model": chat_model,
        "data": {
            "train": tiny.write_rows(tmp_path / "pairs.jsonl", pairs(range(24))),
            "eval": tiny.write_rows(tmp_path / "held-out.jsonl", pairs(range(24, 34))),
        },
        "optimizer": {"lr": 3e-3},
        "precision": "fp32",
        "steps": 2,
        "batch_size": 8,
        "output": str(tmp_path / "reward-run"),
    }


@pytest.fixture
def gpu(monkeypatch):
    """The GPU or, without one, a CPU on which the GPU's kernels are used."""
    pytest.importorskip("triton")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    monkeypatch.setattr("rlhf.kernels.usable", lambda given: given.type == device.type)
    return device
