import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rlhf
from rlhf import UserError
from rlhf.data.rows import Completion, PromptRow, as_messages
from rlhf.recipe.schema import RewardSettings
from rlhf.reward.functions import RewardFunction
from rlhf.reward.mix import RewardMix
from tests import tiny

EXAMPLES = Path(__file__).parents[2] / "reward_models" / "examples.py"
COMPLETIONS = [
    Completion(PromptRow("Sum?", "a.jsonl, line 1", {"answer": "4"}, "Sum?"), "<b>4</b>", [7, 8, 9, 1], True),
    Completion(PromptRow(as_messages("Hi"), "a.jsonl, line 2"), "Hello", [5, 6], False),
]


def call(function, **args):
    return RewardFunction(function, args, ["answer"])(COMPLETIONS)


def mix(*rewards):
    settings = [RewardSettings(**reward) for reward in rewards]
    functions = {
        at: RewardFunction(part.function, {}, []) for at, part in enumerate(settings) if part.function
    }
    return RewardMix(settings, functions, "fp32", torch.device("cpu"))


def test_a_function_gets_trls_arguments_in_the_form_of_each_row():
    seen = {}
    assert call(lambda **given: seen.update(given) or [1, None], scale=3) == [1.0, None]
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
    assert COMPLETIONS[0].ids == [7, 8, 9, 1] and COMPLETIONS[1].row.prompt == as_messages("Hi")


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
    rollout, _ = trainer.collector.collect(trainer.train_prompts, [0])
    assert rollout.weights.tolist() == [0, 1, 1, 0, 1]
    assert (trainer.evaluate()["reward"], trainer.evaluate()["dropped"]) == (2, 0.4)


def test_each_model_gets_text_through_its_own_tokenizer_and_template(encoder_model, tmp_path):
    folder = tiny.save_model(
        tmp_path / "other", template="{{ messages[1].content }}|{{ messages[0].content }}", classifier=True
    )
    config = json.loads(Path(folder, "config.json").read_text())
    Path(folder, "config.json").write_text(json.dumps(config | {"rlhf": {"offset": 0.25}}))

    def plain(name, text, **options):
        ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", **options).input_ids
        return AutoModelForSequenceClassification.from_pretrained(name)(ids).logits.item()

    expected = plain(encoder_model, "HiHello") + 2 * (
        plain(folder, "Hello|Hi", add_special_tokens=False) - 0.25
    )
    scores = mix({"model": encoder_model}, {"model": folder, "weight": 2})(COMPLETIONS)
    assert scores[1].total == pytest.approx(expected, abs=1e-5)


def test_a_text_too_long_for_a_model_is_never_scored_without_it(encoder_model):
    long = Completion(PromptRow("Hi", "here"), "a" * 300, [], False)
    scores = mix({"model": encoder_model}, {"function": lambda: [1, 1]})([long, COMPLETIONS[0]])
    assert scores[0].total is None and scores[1].total is not None
    with pytest.raises(UserError, match="Text 1 is longer than the model's 256 tokens"):
        rlhf.RewardModel.load(encoder_model).score(["Hi", "Hi"], ["a", long.text])


def test_a_model_with_no_trained_head_is_not_a_reward(chat_model):
    with pytest.raises(
        UserError, match=r"not a trained LlamaForSequenceClassification: it has no score\.weight"
    ):
        rlhf.RewardModel.load(chat_model)
