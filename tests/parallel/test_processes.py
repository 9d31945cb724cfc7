"""Any number of processes, whole or sharded, gives the run of one."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import rlhf
from rlhf.runs.folder import Run
from tests import tiny
from tests.launching import torchrun

# The launchers' processes: two on one machine, and three on two machines.
LAUNCHES = {2: [2], 3: [2, 1]}
GROUPS = {"batch_size": 8}  # Two groups of four, so three processes must split one.
POLICIES = {
    "reinforce": {
        "algorithm": {"name": "reinforce"},
        "generation": {"max_new_tokens": 6, "truncated": "mask"},
    },
    "a2c": {"algorithm": {"name": "a2c", "entropy_bonus": 0.01}, "model": "bloom", "freeze": 0.5},
    "ppo-clip": {"critic": "separate", "rewards": "with models", "activation_checkpointing": True},
    # Minibatches this small leave a process with no rows in some of them.
    "ppo-penalty": {"algorithm": {"name": "ppo-penalty", "minibatches": 3}, "reference_kl": {"target": 1}},
    "rloo": {"algorithm": {"name": "rloo"}} | GROUPS,
    "grpo": {"algorithm": {"name": "grpo", "group_size": 4}} | GROUPS,
    "lora": {"lora": {"rank": 2}, "critic": "separate"},
}
REWARDS = {
    "reward": {"validate_every": 1},
    "reward-lora": {"lora": {"rank": 2}, "model": "encoder"},
    # All texts are linked, so they are spread over the processes.
    "reward-ranking": {"data": "ranking", "batch_size": 15},
}
CONTROL = {
    "cartpole": {"task": "control", "env": "CartPole-v1", "algorithm": {"name": "reinforce"}},
    "pendulum": {"task": "control", "env": "Pendulum-v1", "algorithm": {"name": "ppo-penalty", "epochs": 2}},
}
# The others write only their last checkpoint.
RESUMED = ["ppo-penalty", "reward"]
MODES = [(name, mode) for name in [*POLICIES, *REWARDS] for mode in ("ddp", "fsdp")]
MODES += [(name, "ddp") for name in CONTROL]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("processes")


@pytest.fixture(scope="module")
def recipes(folder, encoder_model, chat_reward_model):
    # With many stop tokens, completions have very different lengths.
    stops = {"eos_token_id": list(range(4, 60))}
    models = {name: tiny.save_model(folder / name, name, **stops) for name in ("llama", "bloom")}
    prompts = [{"prompt": "word " * (n * n % 7) + str(n)} for n in range(7)]
    pairs = [{"prompt": f"Q{n}", "chosen": "ab" * n + "!", "rejected": f"{n * 7}?"} for n in range(12)]
    ranking = [
        {"prompt": "Q", "chosen": "x" * high, "rejected": "x" * low}
        for high in range(2, 7)
        for low in range(1, high)
    ]
    files = {
        name: tiny.write_rows(folder / f"{name}.jsonl", rows)
        for name, rows in [("prompts", prompts), ("pairs", pairs), ("ranking", ranking)]
    }
    function = {"function": f"{tiny.__file__}:mean_id"}
    named = models | {
        "encoder": encoder_model,
        "with models": [function, {"model": encoder_model}, {"model": chat_reward_model}],
        "ranking": {"train": files["ranking"]},
    }
    # With a smaller ε, Adam turns rounding in a zero gradient into a full step.
    shared = {"model": "llama", "optimizer": {"lr": 1e-3, "eps": 1e-4}, "precision": "fp32", "steps": 3}
    shared |= {"batch_size": 7, "token_budget": 40}
    policy = {"task": "policy", "rewards": [function], "generation": {"max_new_tokens": 6}}
    policy["data"] = {"train": files["prompts"], "max_eval_rows": 2}  # Fewer than three processes.
    reward = {"task": "reward", "data": {"train": files["pairs"], "validation": files["pairs"]}}
    control = {
        "envs": 5,
        "steps": 400,
        "eval_episodes": 2,
        "max_episode_steps": 20,
        "optimizer": {"eps": 1e-4},
    }
    given = {name: shared | policy | changes for name, changes in POLICIES.items()}
    given |= {name: shared | reward | changes for name, changes in REWARDS.items()}
    given |= {name: control | recipe for name, recipe in CONTROL.items()}
    return {
        name: {
            key: named.get(value, value) if isinstance(value, str) else value for key, value in recipe.items()
        }
        | ({"checkpoint": {"every_steps": 1, "keep": 3}} if name in RESUMED else {})
        for name, recipe in given.items()
    }


@pytest.fixture(scope="module")
def alone(recipes, folder):
    return {name: rlhf.train(recipe, output=folder / name) for name, recipe in recipes.items()}


def cut_back(run, to):
    """A copy, as if it had crashed after the checkpoint of step 1."""
    shutil.copytree(run.path, to, ignore=shutil.ignore_patterns("summary.json", "model", "step-[23]"))
    return str(to)


@pytest.fixture(scope="module")
def together(recipes, folder, alone):
    """Each launch also resumes two runs that had another number of processes."""
    runs, earlier = {}, {name: alone[name] for name in RESUMED}
    for count, shares in LAUNCHES.items():
        jobs = {(name, mode, count): recipes[name] | {"sharding": mode} for name, mode in MODES}
        jobs = {
            key: recipe | {"output": str(folder / "-".join(map(str, key)))} for key, recipe in jobs.items()
        }
        for name, run in earlier.items():
            output = cut_back(run, folder / f"{name}-resumed-{count}")
            jobs[name, "resumed", count] = recipes[name] | {"sharding": "fsdp", "output": output}
        (folder / "jobs.json").write_text(json.dumps(list(jobs.values())))
        with (folder / "log").open("w") as log:
            launchers = torchrun(
                shares, Path(__file__).with_name("train_all.py"), folder / "jobs.json", stderr=log
            )
            assert not any(launcher.wait(400) for launcher in launchers), (folder / "log").read_text()[-6000:]
        runs |= {key: Run(Path(recipe["output"])) for key, recipe in jobs.items()}
        earlier = {name: runs[name, "fsdp", count] for name in earlier}
    return runs


def assert_same_run(run, expected):
    def texts(run):
        path = run.path / "samples.jsonl"
        return (
            [json.loads(line)["completion"] for line in path.read_bytes().splitlines()]
            if path.exists()
            else []
        )

    assert texts(run) == texts(expected)
    assert_close(
        *(load_file(side.model / "model.safetensors") for side in (run, expected)), atol=3e-5, rtol=0
    )
    for ours, theirs in zip(run.metrics, expected.metrics, strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, abs=1e-4, rel=1e-3)


@pytest.mark.parametrize("count", LAUNCHES)
@pytest.mark.parametrize(("name", "mode"), MODES)
def test_several_processes_draw_the_samples_and_reach_the_weights_of_one(alone, together, name, mode, count):
    run = together[name, mode, count]
    assert (run.summary["hardware"]["processes"], run.summary["hardware"]["sharding"]) == (count, mode)
    assert_same_run(run, alone[name])


@pytest.mark.parametrize("name", RESUMED)
def test_a_run_resumes_on_another_number_of_processes(recipes, alone, together, tmp_path, name):
    for count in LAUNCHES:
        assert_same_run(together[name, "resumed", count], alone[name])
    for mode in ("ddp", "fsdp"):
        output = cut_back(together[name, mode, 3], tmp_path / mode)
        assert_same_run(rlhf.train(recipes[name], output=output), alone[name])


def test_whole_models_stay_equal_and_sharded_ones_take_half_each(together):
    whole, sharded = (
        json.loads((together["ppo-clip", mode, 2].path / "shares.json").read_text())
        for mode in ("ddp", "fsdp")
    )
    assert whole[0] == whole[1]
    assert [share["elements"] for share in sharded] == pytest.approx([whole[0]["elements"] / 2] * 2, rel=0.01)


def test_each_process_writes_its_share_of_a_checkpoint(together):
    for mode in ("ddp", "fsdp"):
        first, second = sorted(together["ppo-clip", mode, 2].checkpoints.at(3).path.glob("*.distcp"))
        assert first.stat().st_size == pytest.approx(second.stat().st_size, rel=0.2)
