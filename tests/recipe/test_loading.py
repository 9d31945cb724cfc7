import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf import UserError, load_recipe
from rlhf.recipe.loading import shipped_recipes
from rlhf.recipe.overrides import parse_flags
from rlhf.recipe.stages import plan_stages
from rlhf.recipe.yaml_text import parse_yaml, to_yaml

POLICY = "task: policy\nmodel: org/model\nrewards: [{function: mine.py:f}]\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads recipes/r.yaml from the folder above it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipes").mkdir()

    def load(text, *flags):
        (tmp_path / "recipes" / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe("recipes/r.yaml", parse_flags(list(flags)))

    return load


def test_an_exponent_is_a_number_in_files_and_flags(load):
    recipe = load(POLICY + "optimizer: {lr: 5e-5}", "--optimizer.eps", "1E-3", "--rewards.0.args.scale=2e3")
    assert (recipe.optimizer.lr, recipe.optimizer.eps, recipe.rewards[0].args) == (
        5e-5,
        1e-3,
        {"scale": 2000.0},
    )


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("batchsize: 4", [], r"batchsize: unknown key\. Did you mean batch_size\?"),
        ("", ["--algorithm.epocs=2"], r"algorithm\.epocs: unknown key\. Did you mean epochs\?"),
        ("", ["--rewards.0.wieght=2"], r"rewards\.0\.wieght: unknown key\. Did you mean weight\?"),
        ("lr: 1", [], r"Did you mean optimizer\.lr\?"),
        ("learning_rate: 1", [], r"Did you mean optimizer\.lr\?"),
        ("generation: {top_k: 5}", [], "The keys here are max_new_tokens, temperature"),
        ("steps: 0", [], "steps: should be greater than or equal to 1, not 0"),
        ("optimizer: {lr: .nan}", [], "optimizer.lr: should be a finite number"),
        ("algorithm: ppo-clip", [], "algorithm: must be a mapping with keys such as name"),
        ("algorithm: {name: sac}", [], "sac needs continuous .* reinforce, a2c, .*, grpo"),
        ("algorithm: {name: ppo-penalty, epochs: 1, minibatches: 1}", [], "no gradient in a rollout's first"),
        ("steps: 1\nepochs: 1", [], "steps or epochs, not both"),
        ("steps: 1\nsteps: 2", [], "steps is given twice\n.*line 5"),
        ("data: {train: [", [], "Cannot read the recipe"),
        ("seed: !!python/object/apply:os.getpid []", [], "could not determine a constructor"),
        ("checkpoint: {every: 4}", [], "Did you mean every_steps"),
        ("reference_kl: {coefficient: 0, target: 1}", [], "cannot adapt"),
        ("extends: r.yaml", [], "extends itself"),
        ("extends: quickstrat", [], "Did you mean quickstart"),
        ("stages: {../up: sentiment-reward}", [], "must be made of letters"),
        ("stages: {first: {extends: sentiment-reward, stpes: 1}}", [], r"stages\.first\.stpes"),
        ("", ["--task=ppo"], "task is 'ppo'. It must be one of sft, reward, dpo, policy, control"),
        ("", ["--rewards.weight=2"], r"as in rewards\.0\.weight"),
        ("", ["--rewards.0.model=x"], "either a model or a function"),
        ("", ["--steps"], "--key=value"),
    ],
)
def test_a_fault_is_named_with_its_fix(load, text, flags, message):
    with pytest.raises(UserError, match=message):
        load(POLICY + text, *flags)


def test_a_path_is_relative_to_where_it_was_written(load, tmp_path):
    recipe = load(
        POLICY + "data: {train: a.jsonl}\noutput: out", "--data.eval=b.jsonl", "--rewards.1.model=./m"
    )
    assert (recipe.data.train, recipe.output) == (f"{tmp_path}/recipes/a.jsonl", f"{tmp_path}/recipes/out")
    assert recipe.rewards[0].function == f"{tmp_path}/recipes/mine.py:f"
    assert (recipe.data.eval, recipe.rewards[1].model) == (f"{tmp_path}/b.jsonl", f"{tmp_path}/m")
    assert recipe.model == "org/model"
    (tmp_path / "recipes" / "org" / "model").mkdir(parents=True)
    assert (load(POLICY).model, load(POLICY).output) == (
        f"{tmp_path}/recipes/org/model",
        f"{tmp_path}/runs/r",
    )


def test_extending_merges_keys_and_keeps_each_files_paths(load, tmp_path):
    (tmp_path / "base.yaml").write_text(POLICY + "steps: 9\noptimizer: {lr: 1, eps: 2}\ndata: {train: a.txt}")
    recipe = load("extends: ../base.yaml\nepochs: 2\noptimizer: {lr: 3}")
    assert (recipe.steps, recipe.epochs, recipe.optimizer.lr, recipe.optimizer.eps) == (None, 2, 3, 2)
    assert recipe.data.train == f"{tmp_path}/a.txt"
    assert recipe.step_count(rows=10, rows_in_step=3) == 7


def test_a_preset_fills_in_only_what_the_recipe_leaves_out(load):
    algorithm = load(POLICY + "algorithm: {epochs: 7}", "--algorithm.name=ppo-penalty").algorithm
    assert (algorithm.objective, algorithm.epochs) == ("penalty", 7)


def test_a_saved_recipe_can_switch_to_another_preset(load):
    saved = to_yaml(load(POLICY).model_dump(mode="json"))
    assert load(saved, "--algorithm.name=ppo-penalty").algorithm.objective == "penalty"
    assert load(saved, "--algorithm.minibatches=1", "--algorithm.name=ppo-penalty").algorithm.minibatches == 1


@pytest.mark.parametrize("text", ["007", "no", "[Be brief]", "a: b", "1e3"])
def test_text_in_a_flag_stays_text(load, text):
    assert load(POLICY, f"--chat.system={text}").chat.system == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(load, encoding):
    text = (POLICY + "chat: {system: café}\n").replace("\n", "\r\n")
    assert load(text.encode(encoding)).chat.system == "café"


@given(st.one_of(st.text(), st.floats(allow_nan=False), st.from_regex(r"\d\.?\d?e-?\d", fullmatch=True)))
def test_written_values_read_back_the_same(value):
    assert parse_yaml(to_yaml({"key": value})) == {"key": value}


def test_stages_run_in_their_own_folders_and_take_only_their_own_overrides(load, tmp_path):
    recipe = load("extends: quickstart", "--steps=3", "--stages.reward.steps=2", "--output=out")
    first, last = plan_stages(recipe)
    assert (first.task, first.steps, first.output) == ("reward", 2, f"{tmp_path}/out/stages/reward")
    assert (last.steps, last.rewards[0].model) == (3, f"{tmp_path}/out/stages/reward/model")
    with pytest.raises(UserError, match=r"stage:rewrad names no earlier stage\. Did you mean reward"):
        plan_stages(load("extends: quickstart", "--rewards.0.model=stage:rewrad"))


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_printed_in_full_is_the_same_recipe(load, name):
    recipe = load_recipe(name)
    assert load(to_yaml(recipe.model_dump(mode="json"))) == recipe


LAUGHS = "".join(f"k{n}: &a{n} [{', '.join([f'*a{n - 1}' if n else 'x'] * 9)}]\n" for n in range(12))
CHAIN = "".join(f"k{n}: &a{n} [{f'*a{n - 1}' if n else 'x'}]\n" for n in range(2000))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("chat: " + "[" * 3000 + "]" * 3000, [], "levels deep"),
        ("stages: &all {again: {stages: *all}}", [], r"\*all is inside"),
        (LAUGHS, [], "grows too large"),
        (CHAIN, [], "grows too large"),
        ("chat: {date: 2026-02-30}", [], r"cannot be read \(day .*range"),
        ("chat: !!map x", [], "expected a mapping"),
        ("", ["--chat.kwargs=" + "{a: " * 3000], "levels deep"),
        ("", ["--chat.kwargs" + ".a" * 3000 + "=1"], "at most 40 parts"),
    ],
    ids=range(8),
)
def test_an_endless_or_unreadable_value_is_a_message(load, text, flags, message):
    with pytest.raises(UserError, match=message):
        load(POLICY + text, *flags)


def test_an_alias_repeats_a_section_and_a_mapping_cannot_hold_itself(load):
    recipe = load(POLICY + "chat: {kwargs: {a: &shared {n: 1}, b: {<<: *shared, m: 2}}}")
    assert recipe.chat.kwargs == {"a": {"n": 1}, "b": {"n": 1, "m": 2}}
    endless = {"task": "sft"}
    endless["stages"] = {"again": endless}
    with pytest.raises(UserError, match="contains itself"):
        load_recipe(endless)
