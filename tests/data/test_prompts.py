"""No text that belongs to the prompt is dropped in silence."""

import pytest

from rlhf.data.formats import prompt_row
from rlhf.data.record import Record
from rlhf.data.splits import read_examples, read_prompts
from rlhf.recipe.data import DataSettings
from tests.data.test_reading import assistant, user
from tests.tiny import write_rows

SYSTEM = {"role": "system", "content": "s"}


@pytest.mark.parametrize(
    ("cells", "prompt"),
    [
        ({"instruction": "q", "Context": "The text."}, [user("q\n\nThe text.")]),
        ({"question": "q", "passage": ["One.", "Two."]}, [user("q\n\nOne.\n\nTwo.")]),
        (
            {"prompt": "Given the\ntext, q", "context": "the text", "question": "q"},
            [user("Given the\ntext, q")],
        ),
        ({"prompt": [SYSTEM, user("q")], "context": "x"}, [SYSTEM, user("q\n\nx")]),
        ({"instruction": "q", "input": float("nan"), "system": float("nan")}, [user("q")]),
        ({"context": [user("q")]}, [user("q")]),
        ({"System Prompt": "s", "question": "q", "context": ""}, [SYSTEM, user("q")]),
        (
            {"instruction": "q", "history": [["a", "b"]], "system": "s"},
            [SYSTEM, user("a"), assistant("b"), user("q")],
        ),
    ],
)
def test_every_task_gets_the_whole_prompt(cells, prompt, shown):
    for others, flags in (({}, []), ({"response": "a"}, ["--sft"]), ({"chosen": "a", "rejected": "b"}, [])):
        assert shown([cells | others], *flags)[0][0]["prompt"] == prompt


@pytest.mark.parametrize("name", ["input", "instruction", "article", "choices"])
def test_it_asks_about_a_column_that_may_belong_to_the_prompt(name, shown, refusal):
    rows = [{"question": "q", name: "More.", "answer": "a", "source": "web"}]
    assert f"{{context: {name}}}" in refusal(rows, "--sft")
    for columns, prompt in ((f"{{context: {name}}}", "q\n\nMore."), (f"{{{name}: null}}", "q")):
        lines, report = shown(rows, "--sft", f"--data.columns={columns}")
        assert lines[0]["prompt"] == [user(prompt)] and "does not see: source." in report


def test_a_second_system_turn_or_prompt_is_refused(refusal):
    dialogue = {"messages": [SYSTEM, user("q"), assistant("a")]}
    assert "`system` differs" in refusal([dialogue | {"system": "Other."}], "--sft")
    assert "not in the dialogue" in refusal([dialogue | {"prompt": "Other."}], "--sft")


def test_reward_functions_get_columns_by_both_spellings_and_unchanged():
    cells = {"Prompt": "q", "Right Answer": "4", "label": 0, "context": "secret"}
    row = prompt_row(Record(cells, "here", {"context": None}))
    assert row.prompt == "q"
    assert row.columns == {"Right Answer": "4", "right_answer": "4", "label": 0, "context": "secret"}


@pytest.mark.parametrize(
    ("cells", "name"),
    [
        ({"A": "red", "B": "blue", "C": "green"}, "a"),
        ({"option_a": "red", "option_b": "blue"}, "option_a"),
        ({"text": "A long article."}, "text"),
        ({"sql_context": "CREATE TABLE t"}, "sql_context"),
        ({"reasoning": "Since it is."}, "reasoning"),
        ({"reaction": "thumbs down"}, "reaction"),
    ],
)
def test_sft_asks_about_choices_passages_reasoning_and_thumbs(shown, refusal, cells, name):
    assert f"`{name}`" in refusal([{"question": "Which?", "answer": "A"} | cells], "--sft")


def test_sft_does_not_ask_about_alpacas_text_and_takes_a_number_as_an_answer(shown):
    rows, _ = shown(
        [{"instruction": "Add.", "input": "2 2", "output": 4, "text": "### Add. ### 2 2 ### 4"}], "--sft"
    )
    assert [row["completion"] for row in rows] == ["4"]


@pytest.mark.parametrize(
    ("name", "up", "down"),
    [
        ("label", "WAHR", "FALSCH"),
        ("label", "desirable", "undesirable"),
        ("feedback", "thumbs_up", "thumbs_down"),
    ],
)
def test_sft_learns_no_disliked_answer_however_it_is_spelled(shown, name, up, down):
    given = [
        {"prompt": "q", "completion": text, name: thumb} for text, thumb in (("good", up), ("bad", down))
    ]
    assert [row["completion"] for row in shown(given, "--sft")[0]] == ["good"]


def test_sft_skips_a_turn_with_a_thumb_down(shown):
    turns = [user("q"), assistant("bad") | {"label": False}, user("No."), assistant("good") | {"label": True}]
    assert [row["completion"] for row in shown([{"messages": turns}], "--sft")[0]] == ["good"]


@pytest.mark.parametrize(
    "cells",
    [{"messages": [SYSTEM, user("q"), assistant("a")]}, {"system": [{"type": "text", "text": "s"}]}],
    ids=["dialogue", "blocks"],
)
def test_a_prompt_keeps_the_system_turn_beside_it(cells):
    assert prompt_row(Record({"prompt": "q"} | cells, "here", {})).prompt == [SYSTEM, user("q")]


def test_a_tool_result_loses_the_tags_that_the_template_adds():
    tagged = {
        "from": "tool",
        "value": "<tool_response>\nA\n</tool_response>\n<tool_response>B</tool_response>",
    }
    prompt = prompt_row(Record({"messages": [user("q"), tagged]}, "here", {})).prompt
    assert prompt[1:] == [{"role": "tool", "content": "A"}, {"role": "tool", "content": "B"}]


def test_decimal_commas_reach_a_reward_as_numbers_and_pandas_columns_are_rows(tmp_path):
    (tmp_path / "a.csv").write_text("Question;Answer\nq;3,5\nr;1,250\n")
    (tmp_path / "a.json").write_text(
        '{"question": {"0": "q", "1": "r"}, "answer": {"0": "3.5", "1": "1.250"}}'
    )
    for name in ("a.csv", "a.json"):
        rows = read_prompts(DataSettings(train=str(tmp_path / name))).train
        assert [(row.prompt, row.columns["answer"]) for row in rows] == [("q", "3.5"), ("r", "1.250")]


def test_sft_and_rl_hold_out_the_same_dialogues_beside_their_first_prompts(tmp_path):
    rows = [
        {"prompt": f"q{n}", "messages": [user(f"q{n}"), assistant("a"), user("More."), assistant("b")]}
        for n in range(100)
    ]
    settings = DataSettings(train=write_rows(tmp_path / "a.jsonl", rows), held_out=0.2)
    first, second = ({row.where for row in read(settings).eval} for read in (read_prompts, read_examples))
    assert first == second and len(first) > 10
