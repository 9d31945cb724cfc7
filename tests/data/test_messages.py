"""Every export's spelling of a dialogue gives the standard form of `transformers`."""

import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.data.formats import example_rows
from rlhf.data.record import Record
from rlhf.data.splits import read_pairs, read_prompts
from rlhf.recipe.data import DataSettings, PairDataSettings
from tests import tiny
from tests.data.test_reading import assistant, user

SCHEMA = {"name": "stock", "parameters": {"type": "object", "properties": {"part": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
FUNCTION = {"name": "stock", "arguments": {"part": "bolt"}}
CALLING = assistant("") | {"tool_calls": [{"type": "function", "function": FUNCTION}]}
DIALOGUE = [user("Any bolts?"), CALLING, {"role": "tool", "content": '{"left": 4}'}, assistant("Four.")]
ENCODED = FUNCTION | {"arguments": json.dumps(FUNCTION["arguments"])}
TWICE = FUNCTION | {"arguments": json.dumps(ENCODED["arguments"])}


def with_turns(call, result):
    return [DIALOGUE[0], call, result, DIALOGUE[3]]


EXPORTS = {
    "standard": {"tools": TOOLS, "messages": DIALOGUE},
    "strings": {"tools": json.dumps(TOOLS), "messages": json.dumps(DIALOGUE)},
    "openai": {
        "tools": TOOLS,
        "messages": with_turns(assistant(None) | {"tool_calls": [{"function": ENCODED}]}, DIALOGUE[2]),
    },
    "functions": {
        "functions": [SCHEMA],
        "messages": with_turns(
            assistant(None) | {"function_call": TWICE}, {"role": "function", "content": {"left": 4}}
        ),
    },
    "sharegpt": {
        "tools": json.dumps([SCHEMA]),
        "conversations": [
            {"from": "Human", "value": "Any bolts?"},
            {"from": "function_call", "value": json.dumps(FUNCTION)},
            {"from": "observation", "value": '{"left": 4}'},
            {"from": "gpt", "value": "Four."},
        ],
    },
    "typed parts": {
        "tools": [json.dumps(SCHEMA)],
        "messages": with_turns(
            assistant([{"type": "tool_call", "value": json.dumps(FUNCTION)}]),
            {"role": "tool", "content": [{"type": "text", "value": '{"left": 4}'}]},
        ),
    },
    "anthropic": {
        "tools": [{"name": "stock", "input_schema": SCHEMA["parameters"]}],
        "messages": with_turns(
            assistant([{"type": "tool_use", "name": "stock", "input": {"part": "bolt"}}]),
            user([{"type": "tool_result", "content": '{"left": 4}'}]),
        ),
    },
    "gemini": {
        "tools": [{"functionDeclarations": [SCHEMA]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Any bolts?"}]},
            {"role": "model", "parts": [{"functionCall": {"name": "stock", "args": {"part": "bolt"}}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": {"left": 4}}}]},
            {"role": "model", "parts": [{"text": "Four."}]},
        ],
    },
    "preference": {"tools": TOOLS, "chosen": DIALOGUE, "rejected": [DIALOGUE[0], assistant("No.")]},
    "completion": {"tools": TOOLS, "prompt": DIALOGUE[:1], "completion": DIALOGUE[1:]},
}
EXAMPLES = [
    {"prompt": DIALOGUE[:1], "completion": [CALLING], "tools": TOOLS},
    {"prompt": DIALOGUE[:3], "completion": "Four.", "tools": TOOLS},
]


@pytest.mark.parametrize("export", EXPORTS)
def test_sft_gets_the_call_the_answer_and_the_tools(export, shown):
    assert shown([EXPORTS[export]], "--sft")[0] == EXAMPLES


def test_arrow_adds_no_arguments_and_json_features_are_decoded(tmp_path, shown):
    import datasets

    other = json.loads(json.dumps(EXPORTS["standard"]).replace('"part"', '"shelf"'))
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([EXPORTS["standard"], other]), tmp_path / "a.parquet"
    )
    features = datasets.Features(messages=datasets.List(datasets.Json()), tools=datasets.Json())
    typed = datasets.Dataset.from_list([EXPORTS["standard"]], features)
    typed.save_to_disk(tmp_path / "saved")
    typed.to_parquet(tmp_path / "json.parquet")
    for name in ("a.parquet", "saved", "json.parquet"):
        assert shown(tmp_path / name, "--sft")[0][:2] == EXAMPLES
    answers = datasets.Features(prompt=datasets.Value("string"), answer=datasets.Json())
    datasets.Dataset.from_list([{"prompt": "q", "answer": {"x": None}}], answers).to_parquet(
        tmp_path / "b.parquet"
    )
    assert shown(tmp_path / "b.parquet")[0][0]["answer"] == {"x": None}


def test_pairs_and_prompts_carry_their_tools_and_template_variables(tmp_path):
    row = {"prompt": "q", "chosen": [CALLING], "rejected": "No.", "tools": TOOLS}
    path = tiny.write_rows(
        tmp_path / "a.jsonl", [row | {"chat_template_kwargs": '{"enable_thinking": false}'}]
    )
    rows = read_pairs(PairDataSettings(train=path)).train + read_prompts(DataSettings(train=path)).train
    assert [row.template_kwargs for row in rows] == [{"enable_thinking": False, "tools": TOOLS}] * 2


@pytest.mark.parametrize(
    "turn",
    [
        *(assistant("Yes.") | {key: "Hm."} for key in ("reasoning_content", "reasoning", "thinking")),
        assistant([{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Yes."}]),
        assistant([{"type": "thinking", "thinking": "Hm.", "signature": "x"}, "Yes."]),
        {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Yes."}]},
    ],
)
def test_reasoning_has_one_key(turn, shown):
    rows, _ = shown([{"messages": [user("q"), turn]}], "--sft")
    assert rows[0]["completion"] == [assistant("Yes.") | {"reasoning_content": "Hm."}]


def test_a_turn_of_weight_0_is_only_context(shown):
    turns = [{"role": "developer", "content": "s"}, user("q"), assistant("a"), user("r"), assistant("b")]
    marked = [turn | {"weight": "1" if turn["content"] == "b" else 0, "mood": "calm"} for turn in turns]
    rows, report = shown([{"messages": marked}], "--sft")
    assert rows == [{"prompt": [{"role": "system", "content": "s"}, *turns[1:4]], "completion": "b"}]
    assert "messages.mood" in report


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role 'narrator'"),
        ({"messages": [user("q"), assistant("a") | {"weight": 0.5}]}, "weight 0.5"),
        (
            {"messages": [user("q"), assistant("") | {"function_call": {"name": "f", "arguments": "{x"}}]},
            "call f",
        ),
        ({"tools": "hammer, saw"}, "{tools: null}"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "sets chat_template"),
    ],
)
def test_what_cannot_be_passed_on_is_refused_by_name(change, message, refusal):
    assert message in refusal([EXPORTS["standard"] | change], "--sft")


def test_a_long_dialogues_rows_take_linear_memory():
    record = Record({"messages": [user("q"), assistant("a")] * 3000}, "here", {})
    tracemalloc.start()
    rows, peak = example_rows(record, None), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [len(row.prompt) for row in rows] == list(range(5999, 0, -2)) and peak < 1000 * 6000


@given(
    st.lists(st.tuples(st.text(), st.text(), st.booleans()), min_size=1, max_size=4),
    st.sampled_from([json.dumps, repr]),
)
def test_messages_saved_as_text_give_the_same_rows(exchanges, printed):
    turns = [turn for q, a, weight in exchanges for turn in (user(q), assistant(a) | {"weight": int(weight)})]
    rows = example_rows(Record({"messages": printed(turns)}, "here", {}), None)
    assert [(row.prompt[-1]["content"], *row.completions) for row in reversed(rows)] == [
        (q, a) for q, a, weight in exchanges if weight
    ]


def test_with_a_model_it_shows_the_very_text_that_sft_trains_on(shown, chat_model):
    rows = [
        {"messages": [user("q"), assistant("a"), user("r"), assistant("b")]},
        {"prompt": "s", "completion": "c" * 99},
    ]
    lines, report = shown(rows, "--sft", f"--model={chat_model}", "--chat.system=Hi", "--data.max_tokens=90")
    system, render = (
        {"role": "system", "content": "Hi"},
        tiny.make_tokenizer(tiny.TEMPLATE).apply_chat_template,
    )
    assert lines == [
        {
            "context": render(
                [system, *rows[0]["messages"][:turns]], tokenize=False, add_generation_prompt=True
            ),
            "target": target,
        }
        for turns, target in ((1, "a<end>"), (3, "b<end>"))
    ]
    assert "do not fit 90 tokens" in report
