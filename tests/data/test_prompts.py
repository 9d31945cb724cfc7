"""No text that belongs to the prompt is dropped in silence."""

import pytest

from rlhf.data.formats import prompt_row
from rlhf.data.record import Record
from tests.data.test_reading import assistant, user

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
