import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlhf import UserError
from rlhf.models.chat import Renderer
from rlhf.recipe.schema import ChatSettings
from tests.tiny import BOS, CONTROLS, END, EOS, TEMPLATE, TURN, make_model, make_tokenizer

TOKENIZER = make_tokenizer(TEMPLATE)
CHAT = Renderer(TOKENIZER, ChatSettings())


def turns(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def text_of(renderer, prompt, limit=999):
    return renderer.tokenizer.decode(renderer.prompt(prompt, limit).ids[0])


@given(st.text(max_size=12), st.text(max_size=12))
def test_ids_equal_the_templates_own(question, completion):
    own = TOKENIZER.apply_chat_template(turns(question), add_generation_prompt=True)["input_ids"]
    assert CHAT.prompt(question, 999).ids == CHAT.prompt(turns(question), 999).ids == [own]
    assert own.count(BOS) == 1
    whole = TOKENIZER.apply_chat_template(turns(question, completion))["input_ids"]
    assert CHAT.completions(question, [completion], 999).ids == [whole]


def test_a_base_model_gets_the_bare_text_with_its_own_bos():
    base = Renderer(make_tokenizer(), ChatSettings())
    assert base.completions("It was", [" good"], 99).ids == [base.tokenizer("It was good").input_ids]
    assert text_of(base, turns("It was")) == "<bos>It was"
    assert text_of(base, turns("a", "b", "c")) == "<bos>User: a\n\nAssistant: b\n\nUser: c\n\nAssistant:"


def test_a_rendered_string_is_not_wrapped_again():
    assert CHAT.prompt(text_of(CHAT, "Hi"), 99).ids == CHAT.prompt("Hi", 99).ids
    assert CHAT.completions(text_of(CHAT, "Hi"), ["Yes"], 99).ids == CHAT.completions("Hi", ["Yes"], 99).ids


@given(st.lists(st.sampled_from([*CONTROLS, "a", "<", "end>", "\ufdd0", "1"]), max_size=6).map("".join))
def test_control_token_text_in_a_message_stays_text(text):
    (ids,) = CHAT.completions("x" + text, [text], 999).ids
    assert [id_ for id_ in ids if id_ < len(CONTROLS)] == [BOS, TURN, END, TURN, END]
    assert TOKENIZER.decode(ids) == f"<bos><turn>user\nx{text}<end><turn>assistant\n{text}<end>"


def test_control_token_text_stays_text_for_a_base_model():
    assert EOS not in Renderer(make_tokenizer(), ChatSettings()).prompt("a<eos>b", 99).ids[0]


def test_the_recipes_system_prompt_template_and_variables_apply(tmp_path):
    (tmp_path / "t.jinja").write_text("{{ tone }}{% for m in messages %}[{{ m.content }}]{% endfor %}")
    chat = ChatSettings(system="Be brief.", template=str(tmp_path / "t.jinja"), kwargs={"tone": "dry"})
    renderer = Renderer(make_tokenizer(TEMPLATE), chat)
    assert text_of(renderer, "Hi") == "dry[Be brief.][Hi]"
    assert text_of(renderer, turns("Hi", system="Mine.")) == "dry[Mine.][Hi]"


def test_a_template_that_fails_names_the_cause():
    with pytest.raises(UserError, match="No system turns"):
        Renderer(make_tokenizer("{{ raise_exception('No system turns') }}"), ChatSettings()).prompt("Hi", 99)


def test_the_oldest_turns_go_first_and_never_the_system_turn():
    dialogue = turns("first", "one", "second", "two", "third", system="rules")
    shorter = CHAT.prompt(turns("second", "two", "third", system="rules"), 999).ids
    fitted = CHAT.prompt(dialogue, len(shorter[0]))
    assert fitted.ids == shorter and fitted.shortened
    shortest = CHAT.prompt(turns("third", system="rules"), 999).ids[0]
    assert CHAT.prompt(dialogue, len(shortest) - 1) is None


def test_both_sides_of_a_pair_keep_the_same_turns_and_their_whole_completions():
    completions = ["no", "a much longer completion than the other"]
    expected = CHAT.completions("last", completions, 999).ids
    assert CHAT.completions(turns("a", "b", "last"), completions, len(expected[1])).ids == expected
    assert CHAT.completions(turns("a", "b", "last"), completions, len(expected[1]) - 1) is None


@given(st.lists(st.integers(0, 60), max_size=40), st.integers(1, 400), st.booleans())
def test_a_dialogue_keeps_the_most_turns_that_fit(lengths, limit, has_system):
    texts = ["x" * length for length in lengths[: len(lengths) // 2 * 2]] + ["last"]
    ends = [turns(*texts[at:], "ok", system="rules" * has_system) for at in range(0, len(texts), 2)]
    whole = [TOKENIZER.apply_chat_template(end)["input_ids"] for end in ends]
    fitted = CHAT.completions(ends[0][:-1], ["ok"], limit)
    expected = next((ids for ids in whole if len(ids) <= limit), None)
    assert (fitted and (fitted.ids, fitted.shortened)) == (expected and ([expected], expected != whole[0]))


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_the_text_that_is_tokenised_follows_the_limit_and_not_the_row(template, monkeypatch):
    renderer, sizes = Renderer(make_tokenizer(template), ChatSettings()), []
    encode = renderer.tokenizer._encode_plus

    def counted(text, **options):
        sizes.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(renderer.tokenizer, "_encode_plus", counted)
    for count in (201, 20001):
        assert renderer.completions(turns(*map(str, range(count))), [None, "ok"], 300).shortened
    assert 0 < sum(sizes) < 30 * 300
    huge = "word " * 10**6
    assert renderer.prompt(huge, 300) is renderer.document(huge, 300) is None
    assert sum(sizes) < len(huge) / 50
    assert len(renderer.document(huge[:70000], 70002).ids[0]) == 70002


def test_the_models_stop_ids_and_the_templates_end_of_turn_all_count():
    model = make_model()
    model.generation_config.eos_token_id = [40, 41]
    assert CHAT.stop_ids(model) == [EOS, END, 40, 41]


def test_a_completion_is_decoded_as_written():
    written = "<turn>a , b</think> "
    assert CHAT.decode_completion([BOS], TOKENIZER.encode(written, add_special_tokens=False)) == written


def test_a_continuation_keeps_its_leading_space():
    core = Tokenizer(models.WordLevel({"▁It": 0, "▁was": 1}, unk_token="▁It"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=core), ChatSettings())
    assert renderer.decode_completion([0], [1]) == " was"


@pytest.mark.parametrize(
    "text",
    [
        "You fool. </think> Good day.",
        "You fool.\n</think>\nGood day.",
        "You fool.\n<think>a</think>Good day.",
    ],
)
def test_a_policy_cannot_hide_text_from_its_rewards_behind_a_closing_tag(text):
    renderer = Renderer(make_tokenizer(TEMPLATE), ChatSettings())
    assert renderer.answer(renderer.prompt("Hi", 99).ids[0], text).startswith("You fool.")


def test_a_reward_model_sees_all_of_an_answer_that_mentions_a_closing_tag():
    renderer = Renderer(make_tokenizer(TEMPLATE), ChatSettings(), scoring=True)
    mention, closing = renderer.completions(
        "Hi", ["End with </think> always.", "Hm.\n</think>\nYes."], 99
    ).ids
    assert "End with </think> always." in renderer.decode(mention) and "Hm." not in renderer.decode(closing)
