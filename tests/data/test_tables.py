"""Tables as spreadsheets and pandas save them."""

import csv
import json
from datetime import datetime

import numpy as np
import pytest
from openpyxl import Workbook

from tests.data.test_reading import assistant, user


def save_csv(path, *rows, separator=","):
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return path


def workbook(*rows):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    return book


@pytest.mark.parametrize("printed", [repr, json.dumps, lambda turns: str(np.array(turns))])
def test_messages_that_were_printed_into_cells(tmp_path, shown, printed):
    opening = [user("It's me"), assistant("Hi"), user("q")]
    cells = map(printed, (opening, [assistant("a")], [assistant("b")]))
    path = save_csv(tmp_path / "a.csv", ["", "prompt", "chosen", "rejected"], [0, *cells])
    assert shown(path)[0] == [{"prompt": opening, "chosen": "a", "rejected": "b"}]


def test_lists_of_turns_are_a_dialogue_and_other_brackets_stay_text(tmp_path, shown, refusal):
    header = ["prompt", "response_a", "response_b", "winner"]
    rows = [['["q", "r"]', '["a", "b"]', '["a", "c"]', "b"], ["Sort it", '["a", "b"]', '[{"x": 1}]', "a"]]
    assert shown(save_csv(tmp_path / "a.csv", header, *rows))[0] == [
        {"prompt": [user("q"), assistant("a"), user("r")], "chosen": "c", "rejected": "b"},
        {"prompt": [user("Sort it")], "chosen": '["a", "b"]', "rejected": '[{"x": 1}]'},
    ]
    assert "differ in length" in refusal(save_csv(tmp_path / "b.csv", header, ['["q"]', *rows[0][1:]]))
    assert "saved as text" in refusal(
        save_csv(tmp_path / "c.csv", ["prompt"], ["[{'role': 'user', 'content': 'cu"])
    )


def test_a_semicolon_file_has_decimal_commas(tmp_path, shown):
    rows = [
        ["prompt", "completion", "rating"],
        ["q", "0,875", "0,875"],
        ["q", "b", "1,250"],
        ["Total", "", "2,125"],
    ]
    lines, _ = shown(save_csv(tmp_path / "a.csv", *rows, separator=";"))
    assert [(line["completion"], line["rating"]) for line in lines] == [("0,875", 0.875), ("b", 1.25)]


def test_a_workbooks_cells_are_read_as_they_are_shown(tmp_path, shown):
    book = workbook(
        ["Our ratings"],
        ["Prompt", "Response", "Label"],
        ["q", 7, True],
        [None, datetime(2024, 1, 2), False],
        [],
        ["r", 0.1 + 0.2, True],
        ["s", 0.25, True],
    )
    book.active.merge_cells("A3:A4")
    book.active["B3"].number_format, book.active["B7"].number_format = "000", "0%"
    book.create_sheet("Notes", 0).append(["Collected in May"])
    book.save(tmp_path / "a.xlsx")
    found = [
        (line["prompt"][0]["content"], line["completion"], line["label"])
        for line in shown(tmp_path / "a.xlsx")[0]
    ]
    assert found == [("q", "007", True), ("q", "2024-01-02", False), ("r", "0.3", True), ("s", "25%", True)]


def test_sheets_are_splits(tmp_path, shown, refusal):
    book = workbook(["prompt"], ["one"])
    for row in (["prompt"], ["two"]):
        (book["May"] if "May" in book else book.create_sheet("May")).append(row)
    book.save(tmp_path / "a.xlsx")
    assert "Sheet, May" in refusal(tmp_path / "a.xlsx")
    assert shown(tmp_path / "a.xlsx", "--data.train_split=May")[0] == [{"prompt": [user("two")]}]


@pytest.mark.parametrize(
    ("cell", "message"), [("=1+1", "B2 holds a formula"), ("#NAME?", "B2 holds the error")]
)
def test_a_cell_without_a_value_is_refused(tmp_path, refusal, cell, message):
    workbook(["prompt", "completion"], ["q", cell]).save(tmp_path / "a.xlsx")
    assert message in refusal(tmp_path / "a.xlsx")
