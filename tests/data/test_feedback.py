"""Thumbs, ratings and votes, as each task reads them."""

import pytest

from rlhf import UserError
from rlhf.data.splits import read_decided_pairs, read_pairs
from rlhf.recipe.data import DataSettings, PairDataSettings
from tests.data.test_reading import assistant, user
from tests.tiny import write_rows


def rated(column, *values):
    return [{"prompt": "q", "completion": f"c{n}", column: value} for n, value in enumerate(values)]


def completions(printed):
    return [line["completion"] for line in printed[0]]


def test_sft_trains_only_on_thumbs_up(shown):
    assert completions(shown(rated("label", None, True, False, "TRUE", "thumbs-down", "👍"), "--sft")) == [
        "c1",
        "c3",
        "c5",
    ]
    dialogues = [{"messages": [user("q"), assistant(str(liked))], "label": liked} for liked in (False, True)]
    assert completions(shown(dialogues, "--sft")) == ["True"]
    assert [(line["completion"], line["label"]) for line in shown(dialogues)[0]] == [
        ("False", False),
        ("True", True),
    ]


def test_sft_asks_about_a_label_that_may_be_a_class(shown, refusal):
    rows = rated("label", 0, 1)
    assert "{label: label}" in (message := refusal(rows, "--sft")) and "{label: null}" in message
    assert completions(shown(rows, "--sft", "--data.columns={label: label}")) == ["c1"]
    assert completions(shown(rows, "--sft", "--data.columns={label: null}")) == ["c0", "c1"]
    assert completions(shown(rated("label", "sport", None), "--sft")) == ["c0", "c1"]


def test_sft_asks_for_the_lowest_rating(shown, refusal):
    rows = rated("Rating", 5, 3, "4", "")
    assert "data.min_rating" in refusal(rows, "--sft")
    assert completions(shown(rows, "--sft", "--data.min_rating=4")) == ["c0", "c2"]
    assert len(completions(shown(rows, "--sft", "--data.columns={rating: null}"))) == 4
    assert completions(
        shown(rated("stars", 1, 2), "--sft", "--data.min_rating=2", "--data.columns={rating: stars}")
    ) == ["c1"]


def test_dpo_pairs_the_completions_of_a_prompt(tmp_path, capsys):
    rows = [*rated("rating", 1, 3, 3), {"prompt": "alone", "completion": "x", "rating": 5}]
    pairs = read_decided_pairs(DataSettings(train=write_rows(tmp_path / "a.jsonl", rows))).train
    assert [pair.completions for pair in pairs] == [["c1", "c0"], ["c2", "c0"]]
    assert "1 of 4 rows that have no differently rated" in capsys.readouterr().err
    many = write_rows(tmp_path / "b.jsonl", rated("label", *[True] * 200, *[False] * 200))
    pairs = read_decided_pairs(DataSettings(train=many)).train
    assert len(pairs) == 800 and len({text for pair in pairs for text in pair.completions}) == 400


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (rated("label", True, True), "thumbs are the same"),
        (rated("label", 1, 3), "line 2.*{rating: label}"),
        (rated("rating", 1, "fine"), "line 2: `rating` must be a number"),
        ([{"prompt": "q", "left": "a", "right": "b", "pick": 1}], r"data\.votes"),
    ],
)
def test_a_reward_model_refuses_feedback_that_it_cannot_use(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        read_pairs(PairDataSettings(train=write_rows(tmp_path / "a.jsonl", rows)))


def test_the_side_with_more_votes_wins(shown, refusal):
    votes = [
        {"v": 1, "w": "1E+00"},
        {"v": 2, "w": 0},
        {"v": 1, "w": 2},
        {"w": [2, 1, 2]},
        {"v": "", "w": None},
    ]
    rows = [
        {"prompt": "q", "response1": f"a{n}", "response2": f"b{n}"} | given for n, given in enumerate(votes)
    ]
    flag = "--data.votes={columns: [v, w], a: 1, b: 2, tie: 0}"
    lines, report = shown(rows, flag)
    assert [line["chosen"] for line in lines] == ["a0", "b1", "b3"]
    assert "1 of 5 rows that are ties" in report and "1 of 5 rows that have no votes" in report
    assert "`v` holds '3'" in refusal([rows[0] | {"v": 3}], flag)
    assert "data.votes names x" in refusal(rows, flag.replace("w]", "x]"))


def test_class_labels_are_shown_as_a_column_of_prompts(shown):
    rows = [{"question": "q", "answer": "a", "label": label} for label in range(3)]
    assert shown(rows)[0] == [{"prompt": [user("q")], "answer": "a", "label": label} for label in range(3)]
