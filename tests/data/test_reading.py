import csv
import gzip
import io
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf import UserError
from rlhf.cli import main
from rlhf.data.files import MAX_ROW_CHARACTERS
from rlhf.data.formats import judged_row, plain_pair, prompt_row
from rlhf.data.record import Record
from rlhf.data.splits import read_pairs
from rlhf.recipe.data import PairDataSettings
from tests.tiny import write_rows


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def pair(columns=None, **cells):
    row = judged_row(Record(cells, "here", columns or {}))
    return row.prompt, row.completions


ROWS = [{"prompt": 'Say "thé",\nplease; now', "chosen": "007", "rejected": "NA"}] * 2
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator, header=("prompt", "chosen", "rejected")):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [header, ROWS[0].values(), ["", "", ""], ROWS[1].values()]
    )
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


UNDERSTOOD = [ROWS[0] | {"prompt": [user(ROWS[0]["prompt"])]}] * 2
FILES = {
    "a.parquet": parquet(ROWS),
    "hinted.csv": ("sep=;\r\n" + table(";")).encode(),
    "a.jsonl": LINES.encode(),
    "windows.jsonl": (LINES + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "a.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "array.json": json.dumps(ROWS, indent=1).encode("utf-8-sig"),
    "lines.json": LINES.encode(),
    "a.csv": table(",").encode(),
    "excel.CSV": table(";", (" Prompt", "Chosen ", "REJECTED")).encode("utf-8-sig"),
    "typed.csv": ("prompt, chosen, rejected" + '\n"Say ""thé"",\nplease; now", 007, "NA"' * 2).encode(),
    "a.tsv": table("\t").encode(),
    "tabs.txt": table("\t").encode(),
    "lines.txt": LINES.encode(),
    "titled.csv": ("Our pairs, second round\n\n" + table(";")).encode(),
    "wrapped.json": json.dumps({"count": 2, "authors": [{"name": "x"}], "items": ROWS}, indent=1).encode(),
    "nested.json": json.dumps({"result": {"rows": ROWS}}).encode(),
    "printed.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_rows(tmp_path, name, shown):
    (tmp_path / name).write_bytes(FILES[name])
    assert shown(tmp_path / name)[0] == UNDERSTOOD


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_it_is_named(tmp_path, encoding, shown):
    (tmp_path / "a.csv").write_bytes(table(",").encode(encoding))
    assert shown(tmp_path / "a.csv", f"--data.encoding={encoding}")[0] == UNDERSTOOD


def test_folders_and_hub_sets(tmp_path, shown, monkeypatch):
    import datasets

    for name in ("1.jsonl", "2.jsonl"):
        write_rows(tmp_path / name, ROWS[:1])
    assert shown(tmp_path)[0] == UNDERSTOOD
    (tmp_path / "1.jsonl").rename(tmp_path / "train-0001.jsonl")
    write_rows((tmp_path / "2.jsonl").rename(tmp_path / "pairs_test.jsonl"), ROWS * 2)
    assert [len(shown(tmp_path, *flags)[0]) for flags in ([], ["--data.train_split=test"])] == [1, 4]
    with pytest.raises(UserError, match=r"no split called test\. It has no splits"):
        read_pairs(PairDataSettings(train=str(tmp_path / "train-0001.jsonl"), eval_split="test"))

    other = datasets.Dataset.from_list([ROWS[0] | {"prompt": "Other"}])
    both = datasets.DatasetDict(test=other, train=datasets.Dataset.from_list(ROWS))
    both.save_to_disk(tmp_path / "saved")
    assert shown(tmp_path / "saved")[0] == shown(tmp_path / "saved" / "train")[0] == UNDERSTOOD

    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("org/set", "small"): both}[name])
    splits = read_pairs(PairDataSettings(train="org/set", subset="small", eval_split="test"))
    assert (len(splits.train), splits.eval[0].prompt, splits.eval[0].where) == (
        2,
        "Other",
        "org/set (test), row 1",
    )

    code = "from rlhf.cli import main; import sys; main(['data', 'saved']); print(*sys.modules)"
    assert (
        "torch" not in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    )


Q, A, B = user("q"), assistant("007"), assistant("7")
LAYOUTS = {
    "arena": {"conversation_a": [Q, B], "conversation_b": [Q, A], "winner": "model_b"},
    "votes": {
        "prompt": "q",
        "Response A": "007",
        "response_b": "7",
        "winner_model_a": "TRUE",
        "winner_model_b": 0,
    },
    "letters": {"prompt": "q", "response_a": "7", "response_b": "007", "winner": " B"},
    "openai": {"input": {"messages": [Q]}, "preferred_output": [A], "non_preferred_output": [B]},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "q"}],
        "chosen": {"from": "gpt", "value": "007"},
        "rejected": {"from": "gpt", "value": "7"},
    },
    "parts": {
        "chosen_messages": [Q, assistant([{"type": "text", "value": "0"}, {"type": "text", "text": "07"}])],
        "rejected_messages": [user([{"type": "text", "text": "q"}]), B | {"name": None}],
    },
    "ranked": {"question": "q", "ranked": ["007", "7"]},
    "scored": {"instruction": "q", "responses": ["7", "007"], "scores": [1, 2.5]},
    "placed": {"prompt": [Q], "responses": [[B], [A]], "ranks": [2, 1]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pair_and_the_same_prompt(tmp_path, layout, shown):
    rows, _ = shown(write_rows(tmp_path / "a.jsonl", [LAYOUTS[layout]]))
    assert rows == [{"prompt": [Q], "chosen": "007", "rejected": "7"}]
    assert prompt_row(Record(LAYOUTS[layout], "here", {})).prompt in ("q", [Q])


def test_margins_ties_and_rankings_are_all_accounted_for(tmp_path, shown):
    sides = {"prompt": "q", "chosen": "a", "rejected": "b"}
    rows = [
        sides | {"margin": "0,5"},
        sides | {"score_chosen": 8, "score_rejected": 6},
        sides | {"score_chosen": 6, "score_rejected": 6},
        sides | {"score_chosen": 1, "score_rejected": 6},
        sides | {"margin": "", "rejected": ""},
        {"prompt": "q", "responses": ["c", "a", "b"], "scores": [1, 9, 1]},
    ]
    pairs, report = shown(write_rows(tmp_path / "a.jsonl", rows))
    found = [(pair["chosen"], pair["rejected"], pair.get("margin")) for pair in pairs]
    assert found == [("a", "b", 0.5), ("a", "b", None), ("a", "", None), ("a", "c", None), ("a", "b", None)]
    assert pairs[1]["score_gap"] == 2
    for count in (
        "5 of 8 pairs are usable",
        "2 of 8 pairs that are ties",
        "1 of 8 pairs that score",
        "an empty",
    ):
        assert count in report
    assert sum("tie" in pair for pair in shown(tmp_path / "a.jsonl", "--data.ties=soft")[0]) == 2


def test_prompts_are_shown_with_their_columns_and_as_text(tmp_path, shown, capsys):
    row = {"question": "q\x1b[2J\x9b\u202e", "reward_model": {"ground_truth": "4"}}
    assert main(["data", write_rows(tmp_path / "a.jsonl", [row])]) == 0
    printed = capsys.readouterr().out
    assert printed.isascii() and "\x1b" not in printed
    assert json.loads(printed) == {"prompt": [user(row["question"])], "reward_model": {"ground_truth": "4"}}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_row_past_the_limit_is_refused(tmp_path, name):
    row = {"chosen": "a\n" * (MAX_ROW_CHARACTERS // 4 + 1), "rejected": "b\n" * (MAX_ROW_CHARACTERS // 4)}
    content = {
        "a.jsonl": lambda: json.dumps(row).encode(),
        "a.json": lambda: json.dumps([row]).encode(),
        "a.csv": lambda: 'chosen,rejected\n"{chosen}","{rejected}"'.format(**row).encode(),
        "a.parquet": lambda: parquet([row]),
    }
    (tmp_path / name).write_bytes(content[name]())
    with pytest.raises(UserError, match="longer than the limit of 10,000,000"):
        read_pairs(PairDataSettings(train=str(tmp_path / name)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES.encode() + b'{"prompt": "cut', r"a\.jsonl, line 3.*not valid JSON"),
        ("a.jsonl", LINES.encode() + b'{"prompt": "q", "chosen": "a"}', "line 3: there is no `rejected`"),
        ("a.jsonl", b'{"chosen": 7, "rejected": "a"}', "`chosen` must be text"),
        ("a.jsonl", rb'{"chosen": "\ud83d", "rejected": "a"}', "half of a character"),
        ("a.jsonl", b"[1]", "item 1: a row must be a JSON object"),
        ("a.jsonl", b'{"chosen": "a", "rejected": "a"}', "1 of 1 have identical sides"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "Cannot read"),
        ("a.csv", table(",").encode("utf-16"), "not UTF-8.*CSV UTF-8.*data.encoding"),
        ("a.csv", b"c\0h\0o\0", "not UTF-8"),
        ("a.parquet", b"PAR1", "Cannot read"),
        ("a.csv", b'chosen,rejected,margin\na,b,"1,250"', "row 2: `margin` must be a number"),
        ("a.csv", b"response_a,response_b,winner\na,b,1", "`winner` must be model_a"),
        ("a.jsonl", b'{"chosen": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
        ("a.csv", b"ask,good,bad\nq,a,b\n", r"ask, good, bad\. data\.columns"),
        ("a.csv", b"chosen,rejected\na,b\nYes, I do,no\n", "row 3: 3 cells under 2 headings"),
        ("a.csv", b'chosen,rejected\n"a,b\nc,d\n', "row 2: not valid CSV"),
        ("a.csv", b'chosen,rejected\n"a\nb",c\n\nd,e,f\n', r"row 4 \(line 5\): 3 cells"),
        ("a.json", b'{"train": [{"chosen": "a"}], "test": [{"chosen": "b"}]}', "train, test each hold"),
        ("a.jsonl", b'{"chosen": "a", "chosen": "b"}', "chosen has two values"),
        ("deep.jsonl", b'{"chosen": ' + b"[" * 500 + b"]" * 500 + b"}", "nested"),
        pytest.param("deep.json", b'{"a":' * 9000 + b"1" + b"}" * 9000, "nested", id="deep"),
        pytest.param("deeper.json", b'{"a":' * 300_000 + b"1" + b"}" * 300_000, "nested", id="deeper"),
        ("a.xlsx", b"", "as a workbook.*CSV UTF-8"),
        ("a.ods", b"", r"must be a \.jsonl.*CSV UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_pairs(PairDataSettings(train=str(tmp_path / name)))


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


def test_beside_a_prompt_completions_and_votes_are_just_columns():
    others = {"response_a": "x", "ranked": True, "rejected": False, "Margin": "slight"}
    row = prompt_row(Record({"prompt": "q"} | others, "here", {}))
    assert (row.prompt, row.columns) == ("q", others | {"margin": "slight"})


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


def test_a_text_file_of_prompts_is_not_taken_for_a_table(tmp_path, shown):
    lines = ["Sort these:\tb\ta", "A question, or an answer?", "question"]
    (tmp_path / "a.txt").write_text(" \n".join(lines))
    assert shown(tmp_path / "a.txt")[0] == [{"prompt": [user(line)]} for line in lines]


CELLS = st.sampled_from(
    [
        "a",
        "b",
        "é c",
        " ",
        "\ud83d",
        '["a"]',
        json.dumps([user("q")]),
        "Human: q\n\nAssistant:",
        [user("q")],
        1,
    ]
)


@given(
    st.fixed_dictionaries(
        dict.fromkeys(["prompt", "chosen", "rejected"], st.just("a") | st.just("b") | CELLS)
    ),
    st.dictionaries(st.sampled_from(["id", "context", "article", "system", "margin"]), CELLS, max_size=1),
)
def test_the_shortcut_for_plain_pairs_agrees_with_the_whole_reader(cells, others):
    if found := plain_pair(Record(cells | others, "here", {})):
        assert (found.prompt, found.completions) == pair(**cells | others) and others.keys() <= {"id"}


def test_without_strict_a_bad_row_is_counted_and_an_ambiguous_column_is_listed(tmp_path, capsys):
    rows = [
        {"prompt": "q", "chosen": "a", "rejected": "b", "article": "some text"},
        {"prompt": "q", "chosen": "a"},
    ]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match="article"):
        read_pairs(PairDataSettings(train=file))
    assert [row.prompt for row in read_pairs(PairDataSettings(train=file, strict=False)).train] == ["q"]
    said = capsys.readouterr().err
    assert "1 of 2 rows that cannot be read" in said and "does not see: article" in said
