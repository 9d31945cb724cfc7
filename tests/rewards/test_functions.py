import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from rlhf import UserError
from rlhf.data.rows import PromptRow, as_messages
from rlhf.models.placement import Placement
from rlhf.recipe.rewards import RewardSettings
from rlhf.rewards.combined import CombinedReward
from rlhf.rewards.functions import RewardFunction
from tests import tiny
from tests.tiny import episode

EXAMPLES = Path(__file__).parents[2] / "reward_models" / "examples.py"
COMPLETIONS = [
    episode(PromptRow("Sum?", "a.jsonl, line 1", {"answer": "4"}, "Sum?"), "<b>4</b>", [7, 8, 9, 1], True),
    episode(PromptRow(as_messages("Hi"), "a.jsonl, line 2"), "Hello", [5, 6], False),
]


def call(function, **args):
    results = RewardFunction(RewardSettings(function=function, args=args), [COMPLETIONS[0].row]).start(
        COMPLETIONS
    )()
    return [result.value for result in results]


def mix(*rewards):
    settings = [RewardSettings(**reward) for reward in rewards]
    functions = {
        at: RewardFunction(part, [COMPLETIONS[0].row]) for at, part in enumerate(settings) if part.function
    }
    return CombinedReward(settings, functions, Placement(torch.device("cpu"), torch.float32))


def test_a_function_gets_trls_arguments_in_the_form_of_each_row():
    seen = {}
    assert call(lambda **given: seen.update(given) or [1, None], scale=3) == [1.0, None]
    assert all(seen.pop(name) for name in ("trainer_state", "log_metric", "log_extra"))
    assert seen == {
        "prompts": ["Sum?", [{"role": "user", "content": "Hi"}]],
        "completions": ["<b>4</b>", [{"role": "assistant", "content": "Hello"}]],
        "completion_ids": [[7, 8, 9, 1], [5, 6]],
        "finished": [True, False],
        "answer": ["4", None],
        "scale": 3,
    }


def test_a_function_cannot_change_what_is_trained_on():
    call(lambda prompts, completion_ids: [prompts[1].clear(), completion_ids[0].clear()])
    assert COMPLETIONS[0].completion_ids == [7, 8, 9, 1] and COMPLETIONS[1].row.prompt == as_messages("Hi")


@pytest.mark.parametrize(
    "result", [np.array([1, 2]), torch.tensor([1.0, 2]), (np.float32(1), torch.tensor(2))]
)
def test_arrays_count_as_lists(result):
    assert call(lambda: result) == [1.0, 2.0]


@pytest.mark.parametrize("result", [1.0, [1.0], [1, 2, 3], None, torch.tensor(1.0), "ab"])
def test_a_wrong_length_is_an_error_that_names_the_function(result):
    def careless():
        return result

    with pytest.raises(UserError, match="careless must return a list with one number or None for each of 2"):
        call(careless)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "1", [1.0]])
def test_a_value_that_is_not_a_finite_number_names_the_row(value):
    with pytest.raises(UserError, match=r"a\.jsonl, line 2 and the completion 'Hello'"):
        call(lambda: [0, value])


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("def f():\n    return 1 / 0", "f", r"f raised ZeroDivisionError.*mine\.py, line 2"),
        ("def shorter(): ...", "shortr", "no function called shortr. Did you mean shorter"),
        ("import not_installed", "f", r"raised ModuleNotFoundError.*mine\.py, line 1"),
        ("def f(:", "f", "raised SyntaxError"),
        ("def f(solution): ...", "f", "'solution'. It gets prompts, .*, answer"),
    ],
)
def test_a_fault_in_the_users_file_is_named(tmp_path, source, name, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        call(f"{tmp_path / 'mine.py'}:{name}")


def test_a_function_can_come_from_a_module():
    assert call("tests.tiny:vowel_share") == [0, 1]


def test_trls_rewards_plug_in():
    penalty = call("trl.rewards:get_soft_overlong_punishment", max_completion_len=5, soft_punish_cache=2)
    assert penalty == [-0.5, 0]
    completion = episode(PromptRow(as_messages("Hi"), "here"), "<think>So.</think>Yes", [], True)
    scores = mix({"function": "trl.rewards:think_format_reward"})([completion, COMPLETIONS[1]])
    assert [score.total for score in scores] == [1, 0]


def test_a_function_can_have_its_own_name_for_a_nested_column():
    row = PromptRow("Sum?", "here", {"reward_model": {"ground_truth": "4"}}, "Sum?")
    settings = RewardSettings(
        function="rlhf.rewards:exact_answer", columns={"answer": "reward_model.ground_truth"}
    )
    assert RewardFunction(settings, [row]).start([episode(row, "It is 4.", [], True)])()[0].value == 1
    with pytest.raises(UserError, match=r"column reward_model\.ground_truth, but no row has it"):
        RewardFunction(settings, [COMPLETIONS[0].row])


def test_the_examples():
    assert call(f"{EXAMPLES}:brevity", tokens=3) == pytest.approx([-1 / 3, 0])
    assert call(f"{EXAMPLES}:finishes") == [1, 0]
    assert call(f"{EXAMPLES}:mentions_answer") == [1, None]


def test_none_means_that_a_reward_does_not_apply():
    first, second = {"function": lambda: [2, None], "weight": 0.5}, {"function": lambda: [None, None]}
    assert [score.total for score in mix(first, second)(COMPLETIONS)] == [1, None]
    scores = mix(first, {"function": lambda: [3, 4], "weight": -1, "name": "cost"})(COMPLETIONS)
    assert [score.total for score in scores] == [-2, -4]
    assert scores[1].parts == {"<lambda>": None, "cost": 4}


def test_an_unscored_row_is_left_out_of_the_update_and_the_mean(policy_recipe):
    trainer = rlhf.trainer(policy_recipe, rewards=[{"function": lambda prompts: [None, 4, 2, None, 0]}])
    rollout, _ = trainer.collector.collect(list(trainer.prompts.train), [0])
    assert rollout.weights.tolist() == [0, 1, 1, 0, 1]
    assert (trainer.evaluate()["reward"], trainer.evaluate()["dropped"]) == (2, 0.4)


def test_each_model_gets_text_through_its_own_tokenizer_and_template(encoder_model, tmp_path):
    folder = tiny.save_model(
        tmp_path / "other", template="{{ messages[1].content }}|{{ messages[0].content }}", classifier=True
    )
    config = json.loads(Path(folder, "config.json").read_text())
    Path(folder, "config.json").write_text(json.dumps(config | {"rlhf": {"offset": 0.25, "temperature": 4}}))

    def plain(name, text, **options):
        ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", **options).input_ids
        return AutoModelForSequenceClassification.from_pretrained(name)(ids).logits.item()

    expected = plain(encoder_model, "HiHello") + 2 / 4 * (
        plain(folder, "Hello|Hi", add_special_tokens=False) - 0.25
    )
    scores = mix({"model": encoder_model}, {"model": folder, "weight": 2})(COMPLETIONS)
    assert scores[1].total == pytest.approx(expected, abs=1e-5)


def test_a_text_too_long_for_a_model_is_never_scored_without_it(encoder_model):
    long = episode(PromptRow("Hi", "here"), "a" * 300, [], False)
    scores = mix({"model": encoder_model}, {"function": lambda: [1, 1]})([long, COMPLETIONS[0]])
    assert scores[0].total is None and scores[1].total is not None
    with pytest.raises(UserError, match="Text 1 is longer than the model's 256 tokens"):
        rlhf.RewardModel.load(encoder_model).score(["Hi", "Hi"], ["a", long.text])


def test_a_model_with_no_trained_head_is_not_a_reward(chat_model):
    with pytest.raises(
        UserError, match=r"not a trained LlamaForSequenceClassification: it has no score\.weight"
    ):
        rlhf.RewardModel.load(chat_model)


@pytest.mark.parametrize(("combine", "spreads"), [("mean", 0), ("worst", 1), ("mean-less-spread", 3)])
def test_an_ensemble_combines_its_members_and_logs_their_disagreement(
    encoder_model, chat_reward_model, combine, spreads
):
    members = [encoder_model, chat_reward_model]
    first, second = (rlhf.RewardModel.load(name).score(["Hi"], ["Hello"])[0] for name in members)
    spread = abs(first - second) / 2
    _, score = mix({"ensemble": members, "combine": combine, "spread_weight": 3})(COMPLETIONS)
    assert score.total == pytest.approx((first + second) / 2 - spreads * spread, abs=1e-5)
    assert score.parts["ensemble/disagreement"] == pytest.approx(spread, abs=1e-5)


@pytest.mark.parametrize("family", ["distilbert", "llama"])
def test_a_classifier_rewards_the_log_odds_of_the_chosen_label(tmp_path, family):
    labels = {"num_labels": 3, "id2label": {0: "SAD", 1: "FLAT", 2: "GLAD"}}
    folder = tiny.save_model(tmp_path, family, classifier=True, **labels)
    ids = AutoTokenizer.from_pretrained(folder)("HiHello", return_tensors="pt").input_ids
    chance = AutoModelForSequenceClassification.from_pretrained(folder)(ids).logits.softmax(-1)[0, 2]
    for label in ("glad", 2):
        assert mix({"model": folder, "label": label})(COMPLETIONS)[1].total == pytest.approx(
            chance.logit().item(), abs=1e-4
        )
    with pytest.raises(UserError, match=r"several outputs.*SAD, FLAT, GLAD"):
        mix({"model": folder})


def test_prompts_and_completions_are_checked_against_each_reward_model_at_the_start(
    policy_recipe, tmp_path, capsys
):
    short = tiny.save_model(tmp_path / "short", "distilbert", classifier=True, max_position_embeddings=16)
    trainer = rlhf.trainer(policy_recipe, rewards=[{"model": short}])
    assert [prompt.row.prompt for prompt in trainer.prompts.train] == ["One", "One more", "x"]
    assert "2 of 5 training rows that do not fit" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"takes 16 tokens.* Lower generation\.max_new_tokens"):
        rlhf.trainer(policy_recipe, {"generation.max_new_tokens": 16}, rewards=[{"model": short}])
