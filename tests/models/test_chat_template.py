"""Real chat templates, which trl ships, on a tokenizer with one token for each byte."""

import json
import re
from datetime import date
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlhf.models.chat import ESCAPED, Renderer, RowRefused
from rlhf.recipe.run_date import run_date
from rlhf.recipe.schema import ChatSettings
from rlhf.rollouts.sampler import StopCriteria
from tests import tiny

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
LIMIT = 10**5
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def tools(description="Gives the rainfall."):
    function = {"name": "rainfall", "description": description, "parameters": PARAMETERS}
    return {"tools": [{"type": "function", "function": function}]}


def turn(role, content="", **fields):
    return {"role": role, "content": content, **fields}


def call(city="Bergen", **fields):
    function = {"name": "rainfall", "arguments": {"city": city}}
    return turn("assistant", tool_calls=[{"type": "function", "function": function}], **fields)


def renderer_for(template, special=(), added=(), scoring=False, **chat):
    tokenizer = tiny.make_tokenizer(
        template if "{" in template else (FOLDER / f"{template}.jinja").read_text()
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    return Renderer(tokenizer, ChatSettings(**chat), scoring)


def trained(renderer, prompt, completion, variables=None):
    """The context and the target."""
    context, whole = renderer.completions(prompt, [None, completion], LIMIT, variables).ids
    assert whole[: len(context)] == context
    return renderer.decode(context), renderer.decode(whole[len(context) :])


SYSTEM, QUESTION = turn("system", "Answer in millimetres."), turn("user", "How wet is it there?")
CALL, RESULT = call(reasoning_content="A gauge will know."), turn("tool", "2250 a year")
ANSWER = turn("assistant", "Very wet indeed.", reasoning_content="That is a great deal.")


def shows_everything(tokenizer):
    """Whether plain transformers gets each part of the dialogue through the template, in some usual form."""
    for arguments in ({"city": "Bergen"}, '{"city": "Bergen"}'):
        calls = [
            {"id": "abcdefghi", "type": "function", "function": {"name": "rainfall", "arguments": arguments}}
        ]
        turns = [
            SYSTEM,
            QUESTION,
            turn("assistant", tool_calls=calls),
            RESULT | {"tool_call_id": "abcdefghi"},
        ]
        try:
            text = "".join(
                tokenizer.apply_chat_template(turns[:end], tokenize=False, **tools()) for end in (2, 4)
            )
        except Exception:
            continue
        if all(part in text for part in ("millimetres", "Gives the rainfall", "Bergen", "2250")):
            return True
    return False


def test_every_template_trains_a_dialogue_with_tools_and_reasoning_exactly_or_refuses_it():
    exact, refused, tokenizer = [], [], tiny.make_tokenizer()
    for path in sorted(FOLDER.glob("*.jinja")):
        renderer = Renderer(tokenizer, ChatSettings(template=path.read_text()))
        try:
            first = trained(renderer, [SYSTEM, QUESTION], [CALL], tools())
            second = trained(renderer, [SYSTEM, QUESTION, CALL, RESULT], [ANSWER], tools())
        except RowRefused as refusal:
            assert "chat template" in str(refusal) and not shows_everything(tokenizer), path.stem
            refused.append(path.stem)
            continue
        for (context, target), given_, written in [
            (first, [], ["A gauge will know.", "rainfall", "Bergen"]),
            (second, ["Bergen", "2250 a year"], ["That is a great deal.", "Very wet indeed."]),
        ]:
            for text in [SYSTEM["content"], QUESTION["content"], "Gives the rainfall.", *given_]:
                assert (context.count(text), target.count(text)) == (1, 0), (path.stem, text)
            assert re.fullmatch(".*".join(["", *map(re.escape, written), ""]), target, re.S), path.stem
            assert target.count(written[0]) == target.count(written[-1]) == 1, path.stem
            # Sampling that target stops after all of it, and not before.
            ends = [target.find(end) for end in [*renderer.stop_strings, "<eos>"] if end in target]
            assert min(ends) > target.index(written[-1]), path.stem
        ids = [tokenizer.encode(text, add_special_tokens=False) for text in second]
        stops = StopCriteria(renderer, [tiny.EOS])
        sampled = ids[1][: ids[1].index(tiny.EOS) + 1] if tiny.EOS in ids[1] else ids[1]
        assert renderer.answer(ids[0], stops.text(ids[0], sampled)) == "Very wet indeed.", path.stem
        exact.append(path.stem)
    print(f"{len(exact)} templates train it exactly, and {len(refused)} refuse it.")
    assert {"qwen2_5", "qwen3", "llama3_1", "glm4moe", "gptoss", "mistral_nemo", "gemma4"} <= set(exact)
    assert {"smollm2", "gemma3", "llama3"} <= set(refused)


@pytest.mark.parametrize(
    ("template", "context_end", "target"),
    [
        ("qwen3", "assistant\n", "<think>\nWhy.\n</think>\n\nNo.<|im_end|>\n"),
        ("qwen3_5_think", "assistant\n<think>\n", "Why.\n</think>\n\nNo.<|im_end|>\n"),
        ("qwen3_5_nothink", "assistant\n<think>\n", "Why.\n</think>\n\nNo.<|im_end|>\n"),
        ("deepseek_r1_distill", "<think>\n", "Why.\n</think>\n\nNo.<｜end▁of▁sentence｜>"),
        ("llama3", "<|end_header_id|>\n\n", "<think>\nWhy.\n</think>\n\nNo.<|eot_id|>"),
        ("glm4_7", "<|assistant|><think>", "Why.</think>No.<|user|>"),
        ("mistral_large_4", "[/INST]", "[THINK]Why.[/THINK]No.<eos>"),
        (
            "gptoss",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>No.<|return|>",
        ),
    ],
)
def test_reasoning_is_in_the_target_once_however_the_row_holds_it(template, context_end, target):
    renderer, block = renderer_for(template), "<think>\nWhy.\n</think>\n\nNo."
    fields = [[turn("assistant", text, reasoning_content="Why.")] for text in ("No.", block)]
    for completion in [block, *fields]:
        context, found = trained(renderer, "Prime?", completion)
        assert context.endswith(context_end) and found == target


def test_an_answer_without_reasoning_closes_the_block_that_the_prompt_opened():
    assert (
        trained(renderer_for("deepseek_r1_distill"), "Q", "No.")[1]
        == "\n</think>\n\nNo.<｜end▁of▁sentence｜>"
    )
    # Here the prompt's line break and the target's would make one token.
    renderer = renderer_for("qwen3_5_think", added=["\n\n"])
    assert trained(renderer, "Q", "No.")[1] == "\n</think>\n\nNo.<|im_end|>\n"


def test_a_rows_own_variables_win_and_one_that_cannot_apply_refuses_it():
    renderer = renderer_for("qwen3", kwargs={"enable_thinking": True})
    context, target = trained(renderer, "Q", "No.", {"enable_thinking": False})
    assert context.endswith("<think>\n\n</think>\n\n") and target == "No.<|im_end|>\n"
    for completion, variables, problem in [
        ([ANSWER], {"enable_thinking": False}, "told not to think"),
        (
            "No.",
            {"documents": [{"text": "A passage."}]},
            "set documents, which the chat template does not read",
        ),
        ("No.", {"chat_template": "{{ 1 }}"}, "not a variable of the chat template"),
        ("<think>Well", {}, "unfinished reasoning"),
    ]:
        with pytest.raises(RowRefused, match=problem):
            trained(renderer, "Q", completion, variables)


@pytest.mark.parametrize("scoring", [False, True])
def test_a_system_turn_that_the_template_writes_only_in_prompts_is_kept(scoring):
    renderer = renderer_for("mistral_7b_v0_3", scoring=scoring)
    (ids,) = renderer.completions([turn("system", "Be brief."), turn("user", "Q")], ["No."], LIMIT).ids
    assert renderer.decode(ids) == "<bos>[INST] Be brief.\n\nQ[/INST] No.<eos>"


@pytest.mark.parametrize(
    ("template", "prompt", "completion", "lost"),
    [
        ("phi3", [QUESTION, turn("tool", "1")], "A", "a tool result"),
        ("qwen2", [QUESTION], [call()], "a tool call"),
        ("gptoss", [QUESTION, turn("assistant", "A"), SYSTEM, QUESTION], "A", "a system turn"),
        ("gptoss", [QUESTION], [call() | {"tool_calls": call()["tool_calls"] * 2}], "several tool calls"),
        ("llama3_1", [QUESTION], [call(content="One moment.")], "text beside a tool call"),
    ],
)
def test_a_refusal_names_what_the_template_leaves_out(template, prompt, completion, lost):
    for scoring in (False, True):
        with pytest.raises(RowRefused, match=f"hold {lost}.*the chat template leaves out"):
            renderer_for(template, scoring=scoring).completions(prompt, [completion], LIMIT)


def test_dialogues_that_part_at_a_users_turn_get_no_generation_prompt_before_it():
    renderer, prompt = renderer_for("smollm2"), [QUESTION, turn("assistant", "A")]
    rest = [turn("user", "Why?"), turn("assistant", "Rain.")]
    expected = renderer.tokenizer.apply_chat_template(prompt + rest)["input_ids"]
    assert renderer.completions(prompt, [None, rest], LIMIT).ids[1] == expected


def test_a_template_that_wants_arguments_as_text_gets_json_once():
    assert '```json\n{"city": "Bergen"}\n```' in trained(renderer_for("deepseekv3_v2"), "Q", [call()])[1]


def test_a_model_without_a_template_gets_tools_calls_and_reasoning_as_text():
    renderer = Renderer(tiny.make_tokenizer(), ChatSettings())
    context, target = trained(renderer, [QUESTION], [CALL], tools())
    assert json.dumps(tools()["tools"]) in context
    assert (
        target
        == '<think>\nA gauge will know.\n</think>\n\n{"name": "rainfall", "arguments": {"city": "Bergen"}}'
    )


TRANSCRIPT = "{% for m in messages %}{{ m.role | title }}: {{ m.content }}\n\n{% endfor %}"


@pytest.mark.parametrize(
    ("template", "special", "target", "stop"),
    [
        ("glm4_7", ["<|user|>", "<|observation|>"], "</think>No.<|user|>", "<|user|>"),
        ("laguna_v3", [], "No.</assistant>\n", "</assistant>"),
        ("llama3_1_v2", ["<|eot_id|>"], "No.<|eot_id|>", "<|eot_id|>"),
        (TRANSCRIPT + "{{ 'Assistant: ' * add_generation_prompt }}", [], "No.\n\nUser:", "\n\nUser:"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", [], "No.\n<eos>", "<eos>"),
    ],
)
def test_the_end_of_turn_is_taught_and_stops_sampling(template, special, target, stop):
    renderer = renderer_for(template, special)
    assert trained(renderer, "Q", "No.")[1] == target
    tokens = renderer.tokenizer.convert_ids_to_tokens(renderer.stop_ids(tiny.make_model()))
    assert {*tokens, *renderer.stop_strings} == {"<eos>", stop, *special}


@pytest.mark.parametrize(
    ("template", "text", "answer"),
    [
        ("deepseek_r1_distill", "So 7.\n</think>\n\nIt is 8.", "It is 8."),
        ("deepseek_r1_distill", "So it is 7", None),
        ("qwen3", "<think>So it is 7", None),
        ("qwen3_5_nothink", " It is 8.", " It is 8."),
        ("smollm2", "<think>So 7.</think> It is 8.", "It is 8."),
        ("smollm2", "<think>So 7.</think>", ""),
        ("smollm2", "Write <think> and </think>.", "Write <think> and </think>."),
        ("gptoss", "<|channel|>final<|message|>It is 8.", "It is 8."),
        ("gptoss", "<|channel|>analysis<|message|>So it is 7", None),
    ],
)
def test_the_answer_is_what_follows_finished_reasoning(template, text, answer):
    renderer = renderer_for(template)
    assert renderer.answer(renderer.prompt("Q", LIMIT).ids[0], text) == answer


def test_a_templates_date_is_the_runs_unless_the_recipe_names_one():
    with run_date(date(2021, 3, 4)):
        of_run, named = renderer_for("llama3_2"), renderer_for("gptoss", date="2019-12-31")
    assert "Today Date: 04 Mar 2021\n" in trained(of_run, "Q", "A")[0]
    assert "Current date: 2019-12-31\n" in trained(named, "Q", "A")[0]
    today = renderer_for("llama3_2")
    plain = today.tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
    assert today.prompt([QUESTION], LIMIT).ids == [plain]


TURN_TAGS = ["<|im_start|>", "<|im_end|>"]
OTHER_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool_response>"]


@pytest.mark.parametrize("kind", ["special", "added"])
def test_control_token_text_stays_text_in_reasoning_arguments_tools_and_results(kind):
    renderer = renderer_for("qwen3", **{kind: TURN_TAGS + OTHER_TAGS})

    def fit(text):
        prompt = [QUESTION, call(text), turn("tool", text)]
        return renderer.completions(prompt, [[call(text, reasoning_content=text)]], LIMIT, tools(text))

    text = "".join(TURN_TAGS + OTHER_TAGS)
    clean, escaped = fit("harmless"), fit(text)
    assert renderer.decode(escaped.ids[0]) == renderer.decode(clean.ids[0]).replace("harmless", text)
    tokens = [[id_ for id_ in found.ids[0] if id_ >= tiny.VOCABULARY] for found in (clean, escaped)]
    assert tokens[0] == tokens[1] and (clean.notes, escaped.notes) == ((), (ESCAPED,))


def test_the_tags_around_reasoning_are_tokens_even_where_they_are_special():
    renderer = renderer_for("smollm2", special=["<think>", "</think>"])
    fit = renderer.completions("Q", ["<think>Why.</think>No."], LIMIT)
    assert [id_ - tiny.VOCABULARY for id_ in fit.ids[0] if id_ >= tiny.VOCABULARY] == [0, 1] and not fit.notes


FAMILIES = [
    "qwen3",
    "qwen2_5",
    "llama3_2",
    "deepseekv3",
    "glm4moe",
    "gptoss",
    "mistral_nemo",
    "gemma4",
    "smollm3",
]
NOISE = st.sampled_from(
    ["", " ", "\n", '"', "é", "\\", "\ufdd0", "<eos>", "</think>", "<think>", "<|im_end|>"]
)


@cache
def family(name, scoring):
    return (
        renderer_for(name, TURN_TAGS, OTHER_TAGS, scoring)
        if name
        else Renderer(tiny.make_tokenizer(), ChatSettings())
    )


@st.composite
def rows(draw):
    """Turns, variables, and the words that they hold. Each text is two words with noise between them."""
    words = []

    def text():
        words.extend([f"w{len(words)}a", f"w{len(words)}b"])
        return draw(NOISE).join(words[-2:])

    def assistant(calls):
        fields = {"reasoning_content": text()} if draw(st.booleans()) else {}
        return call(text(), **fields) if calls else turn("assistant", text(), **fields)

    turns = [turn("system", text())] if draw(st.booleans()) else []
    for uses_tool in draw(st.lists(st.booleans(), min_size=1, max_size=3)):
        turns += [turn("user", text()), *([assistant(True), turn("tool", text())] if uses_tool else [])]
        turns.append(assistant(False))
    return turns, tools(text()) if draw(st.booleans()) else {}, words


@pytest.mark.parametrize("name", [*FAMILIES, None])
@given(row=rows(), scoring=st.booleans())
def test_every_text_of_a_row_is_in_its_ids_or_the_row_is_counted(name, row, scoring):
    (*prompt, last), variables, words = row
    renderer = family(name, scoring)
    try:
        fit = renderer.completions(prompt, [[last]], LIMIT, variables)
    except RowRefused as refusal:
        assert "chat template" in refusal.problem and (
            variables or any(own["role"] == "tool" for own in prompt)
        )
        return
    text = renderer.decode(fit.ids[0])
    assert max(map(text.count, words)) <= 1
    assert all(word in text for word in words) or set(fit.notes) - {ESCAPED}
    if not scoring:  # What is trained on is never merely counted.
        assert all(word in text for word in re.findall(r"w\d+[ab]", str(last)))
