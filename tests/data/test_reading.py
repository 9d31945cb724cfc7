import csv
import gzip
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf import UserError
from rlhf.data.layouts import Record, pair_row, prompt_row
from rlhf.data.order import batch_rows
from rlhf.data.splits import read_pairs, read_prompts, read_rows
from rlhf.recipe.schema import DataSettings
from tests.tiny import write_rows


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def pair(columns=None, **cells):
    row = pair_row(Record(cells, "here", columns or {}))
    return row.prompt, row.replies


ROWS = [{"prompt": 'Say "thé",\nplease; now', "chosen": "007", "rejected": "NA"}] * 2
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator, header=("prompt", "chosen", "rejected")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [header, ROWS[0].values(), ["", "", ""], ROWS[1].values()]
    )
    return text.getvalue()


FILES = {
    "a.jsonl": LINES.encode(),
    "windows.jsonl": (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS, indent=1).encode("utf-8-sig"),
    "lines.json": LINES.encode(),
    "a.csv": table(",").encode(),
    "excel.CSV": table(";", (" Prompt", "Chosen ", "REJECTED")).encode("utf-8-sig"),
    "typed.csv": ("prompt, chosen, rejected" + '\n"Say ""thé"",\nplease; now", 007, "NA"' * 2).encode(),
    "a.tsv": table("\t").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_rows(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    rows = read_rows(str(tmp_path / name), pair_row, {})
    assert [(row.prompt, row.replies) for row in rows] == [(ROWS[0]["prompt"], ["007", "NA"])] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES.encode() + b'{"prompt": "cut', r"a\.jsonl, line 3.*not valid JSON"),
        ("a.jsonl", LINES.encode() + b'{"prompt": "q", "chosen": "a"}', "line 3: there is no `rejected`"),
        ("a.jsonl", b'{"chosen": 7, "rejected": "a"}', "`chosen` must be text"),
        ("a.jsonl", rb'{"chosen": "\ud83d", "rejected": "a"}', "half of a character"),
        ("a.jsonl", b"[1]", "line 1: a row must be a JSON object"),
        ("a.jsonl", b'{"chosen": "a", "rejected": "a"}', "1 of 1 have identical sides"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "Cannot read"),
        ("a.csv", table(",").encode("utf-16"), "not UTF-8"),
        ("a.csv", b"ask,good,bad\nq,a,b\n", r"ask, good, bad\. data\.columns"),
        ("a.csv", b"chosen,rejected\na,b\nYes, I do,no\n", "line 3: 3 cells under 2 headings"),
        ("a.csv", b'chosen,rejected\n"a,b\nc,d\n', "line 2: not valid CSV"),
        ("a.xlsx", b"", r"must be a \.jsonl"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_pairs(DataSettings(train=str(tmp_path / name)))


def test_pair_layouts():
    sides = {"chosen": [user("q"), assistant("a")], "rejected": [user("q"), assistant("b")]}
    as_dialogue = ([user("q")], ["a", "b"])
    assert pair(**sides) == pair(prompt="q", **sides) == as_dialogue
    assert pair(prompt=[user("q")], chosen=[assistant("a")], rejected=[assistant("b")]) == as_dialogue
    assert pair(chosen="\n\nHuman: q\n\nAssistant: a", rejected="\n\nHuman: q\n\nAssistant: b") == as_dialogue
    assert pair(chosen="a", rejected="b") == ("", ["a", "b"])
    assert pair(
        {"prompt": "Ask", "chosen": "rejected", "rejected": "chosen"}, ask="q", chosen="b", rejected="a"
    ) == ("q", ["a", "b"])


def test_dialogues_are_split_at_the_turn_where_they_part():
    shared = [user("1"), assistant("2"), user("3")]
    assert pair(chosen=[*shared, assistant("a")], rejected=[*shared, assistant("b")]) == (shared, ["a", "b"])
    longer = [assistant("a"), user("4"), assistant("5")]
    assert pair(chosen=shared + longer, rejected=[*shared, assistant("b")]) == (shared, [longer, "b"])


@pytest.mark.parametrize(
    ("cells", "prompt"),
    [
        ({"question": "q"}, "q"),
        ({"instruction": "do", "input": "this"}, "do\n\nthis"),
        ({"messages": [user("q"), assistant("a")]}, [user("q")]),
        ({"system": "s", "prompt": "q"}, [{"role": "system", "content": "s"}, user("q")]),
        ({"chosen": "Human: q\n\nAssistant: a", "rejected": "Human: q\n\nAssistant: b"}, [user("q")]),
    ],
)
def test_prompt_layouts(cells, prompt):
    row = prompt_row(Record(cells | {"answer": 4}, "here", {}))
    assert row.prompt == prompt and row.columns["answer"] == 4


def test_a_string_prompt_is_remembered_as_one():
    assert prompt_row(Record({"system": "s", "prompt": "q"}, "here", {})).text == "q"
    assert prompt_row(Record({"prompt": [user("q")]}, "here", {})).text is None


def test_a_system_column_applies_to_whole_dialogues():
    prompt, _ = pair(system="s", chosen=[user("q"), assistant("a")], rejected=[user("q"), assistant("b")])
    assert prompt == [{"role": "system", "content": "s"}, user("q")]


def test_a_prompt_under_an_unknown_name_is_not_dropped_in_silence():
    cells = {"id": "a1", "query": "Why not?", "chosen": "a", "rejected": "b"}
    with pytest.raises(UserError, match="`query` might be it"):
        pair(**cells)
    assert (pair({"prompt": "query"}, **cells)[0], pair({"prompt": None}, **cells)[0]) == ("Why not?", "")


def test_every_stage_holds_out_the_same_prompts(tmp_path):
    rows = [{"prompt": f"q{n % 100}", "chosen": f"a{n}", "rejected": "b"} for n in range(200)]
    pairs = read_pairs(DataSettings(train=write_rows(tmp_path / "a.jsonl", rows), held_out=0.2))
    prompts = read_prompts(DataSettings(train=write_rows(tmp_path / "b.jsonl", rows[::-1]), held_out=0.2))
    held = {row.prompt for row in pairs.eval}
    assert held == {row.prompt for row in prompts.eval} and 10 < len(held) < 30
    assert len(pairs.train) + len(pairs.eval) == 200 and not held & {row.prompt for row in pairs.train}


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 3))
def test_each_epoch_uses_every_row_once(rows, size, seed):
    stream = [row for step in range(2 * rows) for row in batch_rows(rows, size, step, seed)]
    assert sorted(stream[:rows]) == sorted(stream[rows : 2 * rows]) == list(range(rows))
    assert set(Counter(stream).values()) == {2 * size}
