import pytest

from rlhf import UserError, load_recipe
from rlhf.recipe.overrides import parse_flags
from rlhf.recipe.tasks import algorithms, unused_keys

TASKS = {
    "policy": {"task": "policy", "model": "org/model", "rewards": [{"function": "mine.py:f"}]},
    "control": {"task": "control", "env": "Pendulum-v1"},
}


@pytest.mark.parametrize("task", TASKS)
def test_a_spelled_out_recipe_changes_to_any_other_preset_as_a_bare_one_does(task):
    bare = {name: load_recipe(TASKS[task], {"algorithm.name": name}) for name in algorithms(task)}
    for old in bare.values():
        for name, expected in bare.items():
            if {name, old.algorithm.name} == {"rloo", "grpo"}:
                changes = {"algorithm.group_size": old.algorithm.group_size}
                expected = load_recipe(expected, changes)
            assert (
                load_recipe(old.model_dump(mode="json"), {"algorithm.name": name}).algorithm
                == expected.algorithm
            )


@pytest.mark.parametrize(("name", "minibatches"), [("a2c", 1), ("reinforce", 1), ("rloo", 1), ("grpo", 2)])
def test_ppos_schedule_carries_over_only_to_a_preset_that_holds_updates_back(name, minibatches):
    algorithm = load_recipe("sentiment-ppo", {"algorithm.name": name}).algorithm
    assert (algorithm.epochs, algorithm.minibatches, algorithm.gae_lambda) == (1, minibatches, 0.95)


def test_flags_name_an_own_part_relative_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--algorithm.advantage.use=mine.py:Mine", "--algorithm.advantage.args.decay=0.5"]
    part = load_recipe("cartpole-a2c", parse_flags(flags)).algorithm.advantage
    assert (part.use, part.args) == (f"{tmp_path / 'mine.py'}:Mine", {"decay": 0.5})


@pytest.mark.parametrize(
    ("task", "algorithm", "message"),
    [
        ("control", {"name": "grpo"}, "grpo needs groups .* reinforce, a2c, .*, sac, compatible-dpg"),
        ("control", {"name": "ppo"}, "there is no 'ppo'.* ppo-clip, ppo-penalty"),
        ("control", {"advantage": "standardised"}, "use gae or monte-carlo"),
        ("control", {"name": "td3", "epochs": 2}, "algorithm.epochs: unknown key"),
        ("control", {"name": "td3", "learning_starts": 2}, r"Did you mean algorithm\.random_steps"),
        ("policy", {"name": "grpo", "group_size": 1}, "set group_size to 2 or more"),
        ("policy", {"name": "grpo", "group_size": 5}, r"multiple of algorithm.group_size \(5\)"),
        (
            "policy",
            {"advantage": "mine.py:X"},
            r"algorithm.advantage: should be 'gae'.*\{use: file.py:Name\}",
        ),
        ("policy", {"objective": {"use": "a.py:X", "arg": {}}}, "algorithm.objective.arg: .* use, args"),
    ],
)
def test_a_fault_is_named_with_its_fix(task, algorithm, message):
    with pytest.raises(UserError, match=message):
        load_recipe(TASKS[task], algorithm=algorithm)


def test_keys_that_an_algorithm_does_not_read_are_named():
    given = {"name": "a2c", "clip": 0.3, "gae_lambda": 0.5, "trust_region": {"target": 0.01}}
    assert unused_keys(load_recipe(TASKS["policy"], algorithm=given)) == ["algorithm.clip"]
    given = {"name": "sac", "exploration": {"std": 1}, "temperature": {"initial": 1, "final": 0.1}}
    found = unused_keys(load_recipe(TASKS["control"], algorithm=given))
    assert found == ["algorithm.exploration", "algorithm.temperature.final"]
