import json
from dataclasses import replace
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
from rlhf.rewards import combined
from rlhf.rewards.combined import CombinedReward
from rlhf.rewards.functions import RewardFunction, reward_functions
from rlhf.rollouts.samples import summarise_samples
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


def mix(*rewards, rows=(COMPLETIONS[0].row,)):
    settings = [RewardSettings(**reward) for reward in rewards]
    functions = reward_functions(settings, list(rows))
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
    cheerful = EXAMPLES.with_name("cheerful.py")
    good = [episode(row, "Good, good day") for row in (COMPLETIONS[0].row, COMPLETIONS[1].row)]
    for name, reward in (("cheerful_words", 2), ("cheerful_and_varied", 0.8)):
        assert [score.total for score in mix({"function": f"{cheerful}:{name}"})(good)] == [reward] * 2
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


def test_columns_reach_parameters_in_any_case_and_spacing():
    def function(answer, Answer, ground_truth, sourceURL, weight=1):
        return [answer[0] + Answer[0] + ground_truth[0] + sourceURL[0] + weight]

    row = PromptRow("Q", "here", {"ANSWER": 1, " Ground Truth": 10, "source-url": 100})
    assert mix({"function": function}, rows=[row])([episode(row, "")])[0].total == 113
    with pytest.raises(UserError, match="takes answer, and here has the columns ANSWER and Answer"):
        mix({"function": lambda answer: []}, rows=[PromptRow("Q", "here", {"ANSWER": 1, "Answer": 2})])


def test_a_function_for_trl_sees_progress_and_logs_metrics_and_extras():
    def first(completions, trainer_state, log_metric, log_extra, **kwargs):
        log_metric("hits", torch.tensor(1.0))
        log_metric("hits", 2)
        log_metric("broken", float("nan"))
        log_extra("size", np.array([len(text) for text in completions]))
        log_extra("too_few", ["a"])
        return [trainer_state.global_step / trainer_state.max_steps] * 2

    async def second(log_extra):
        log_extra("size", [{1}, None])
        return [0, 0]

    reward = mix({"function": first}, {"function": second})
    reward.set_progress(3, 12)
    score = reward(COMPLETIONS)[0]
    assert (score.total, score.metrics) == (0.25, {"hits": 1.5, "broken": None})
    assert score.extras == {"size": 8, "second/size": "{1}"}


def test_what_a_function_logs_reaches_the_run_and_replaces_nothing(policy_recipe):
    def logs(completion_ids, log_metric, log_extra):
        for name in ("batch", "step", "length"):
            log_metric(name, 100 * len(completion_ids))
        for name in ("ids", "reward"):
            log_extra(name, completion_ids)
        return [1] * len(completion_ids)

    run = rlhf.train(policy_recipe, rewards=[{"function": logs}], steps=1)
    metrics = run.metrics[0]
    assert metrics["batch"] == metrics["logged/step"] == metrics["logged/length"] == 600
    assert metrics["step"] == 1 and metrics["length"] <= 6
    for sample in run.lines("samples.jsonl"):
        assert (
            sample["reward"] == 1 and len(sample["ids"]) == len(sample["logged/reward"]) == sample["length"]
        )


def reasoned(text, answer):
    return replace(episode(COMPLETIONS[0].row, text), answer=answer)


def test_functions_get_the_whole_text_and_verifiers_the_answer():
    episodes = [reasoned("5</think>4", "4"), reasoned("4", None), reasoned("4</think> ", " ")]

    def totals(**reward):
        return [score.total for score in mix(reward)(episodes)]

    assert totals(function=lambda completions: list(map(len, completions))) == [10, 1, 10]
    assert totals(function=lambda final_answers: [text is None for text in final_answers]) == [0, 1, 1]
    assert totals(function="rlhf.rewards:exact_answer") == [1, 0, 0]
    assert totals(function="rlhf.rewards:exact_answer", include_reasoning=True) == [1, 1, 1]
    assert totals(function="rlhf.rewards:regex", args={"pattern": "5"}, weight=-1) == [0, -1, -1]


@pytest.mark.parametrize("weight", [1, -1])
@pytest.mark.parametrize("offset", [-40, 0, 40])
def test_a_model_scores_the_answer_and_no_answer_is_worse_than_any(encoder_model, weight, offset):
    reward = mix({"model": encoder_model, "weight": weight})
    model = next(iter(reward.parts.values())).source.members[0]
    model.offset = offset
    episodes = [reasoned("Hm</think>Yes", "Yes"), reasoned("Hm" * 200, None), reasoned("Hm</think>", "")]
    answered, unfinished, empty = (score.total for score in reward(episodes))
    assert answered == pytest.approx(weight * (model.score(["Sum?"], ["Yes"])[0] - offset), abs=1e-4)
    assert unfinished == empty <= min(answered - 1, -5)
    assert reward(episodes[1:])[0].total < answered  # Nor does a batch with no answer at all look better.


def test_a_model_sees_the_rows_template_variables_and_on_request_the_reasoning(tmp_path):
    folder = tiny.save_model(tmp_path, template="{{ mood }}" + tiny.TEMPLATE, classifier=True)
    row = PromptRow(as_messages("Hi"), "here", template_kwargs={"mood": "glad"})
    thinks = replace(episode(row, "<think>Hm</think>Yes"), answer="Yes")
    tokenizer, model = (
        kind.from_pretrained(folder) for kind in (AutoTokenizer, AutoModelForSequenceClassification)
    )
    for include, text in ((False, thinks.answer), (True, thinks.text)):
        messages = row.prompt + as_messages(text, "assistant")
        ids = tokenizer.apply_chat_template(messages, mood="glad", return_tensors="pt")["input_ids"]
        score = mix({"model": folder, "include_reasoning": include})([thinks])[0]
        assert score.total == pytest.approx(model(ids).logits.item(), abs=1e-5)


def test_no_answer_is_worse_than_the_answers_of_other_processes_too(encoder_model, monkeypatch):
    reward = mix({"model": encoder_model, "name": "m"})
    monkeypatch.setattr(combined, "gather", lambda items: [*items, (None, {"m": [(-30.0, 0.0)]})])
    assert reward([reasoned("Hm", None)])[0].total == -31


def test_a_step_averages_what_only_some_processes_logged():
    keys = ("reward", "reference_kl", "length", "repetition", "finished", "dropped", "log_prob")
    plain = dict.fromkeys(keys, 1) | {"rewards": {}}
    first, second = (
        {"metrics": {"a": 1, "b": 7}, "no_answer": True},
        {"metrics": {"a": 4}, "no_answer": False},
    )
    metrics = summarise_samples([plain, plain | first, plain | second, plain | second])
    assert (metrics["a"], metrics["b"], metrics["no_answer"]) == (3, 7, 0.25)
