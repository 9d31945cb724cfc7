"""The one place where messages become ids that fit a limit, and ids become text, for every model."""

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from rlhf.data.rows import Completion, Message, Prompt, as_messages
from rlhf.models.chat_template import (
    WRITTEN_TAGS,
    ChatTemplate,
    EndOfTurn,
    RowRefused,
    Turns,
    Variables,
    function_of,
    unread_variable,
    with_inline_reasoning,
)
from rlhf.models.control_tokens import ControlTokens
from rlhf.models.packing import Ids
from rlhf.models.reasoning import THINK, final_answer
from rlhf.recipe.paths import is_template_source
from rlhf.recipe.run_date import template_date
from rlhf.recipe.schema import ChatSettings

__all__ = ["Fitted", "PairIds", "Renderer", "RowRefused", "Variables"]

# A tokenizer takes hundreds of bytes for each character, so a longer text is first measured in parts.
CHUNK_CHARACTERS = 2**15
# More than the tokens that a cut between two such parts can add.
CHUNK_SLACK = 32
# The search for the turns that fit starts from these. They change only its speed.
CHARACTERS_PER_TOKEN, CHARACTERS_AROUND_TURN = 4, 20

ESCAPED = "hold the text of a control token, which stays text"
REASONING_NOT_SCORED = "have reasoning, of which a reward model scores only the answer"


@dataclass(frozen=True)
class Fitted:
    """A row's ids, within a limit."""

    ids: list[Ids]
    shortened: bool
    """Whether the oldest turns had to go."""
    notes: tuple[str, ...] = ()
    """What else to count the row for. Each completes "rows that …"."""


class PairIds(list[int]):
    """The ids of a text pair, with the token type of each."""

    def __init__(self, ids: Ids, token_types: list[int]) -> None:
        super().__init__(ids)
        self.token_types = token_types


class _Rendered(NamedTuple):
    """A row before it is encoded."""

    texts: Sequence[tuple[str, ...]]
    """For each completion, one text, or two that are tokenised apart."""
    encode: Callable[..., Ids]
    check: Callable[[], set[str]]
    """Gives the row's notes, or refuses it."""


class Renderer:
    """A model with a chat template gets prompts through it. A base model gets the bare text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat: ChatSettings, scoring: bool = False) -> None:
        """With `scoring`, it makes a reward model's input, and not targets for a model to write."""
        self.tokenizer, self._scoring = tokenizer, scoring
        today = chat.date or template_date()
        self.chat = chat.model_copy(update={"date": today})
        if chat.template is not None:
            is_source = is_template_source(chat.template)
            tokenizer.chat_template = (
                chat.template if is_source else Path(chat.template).read_text("utf-8-sig")
            )
        self.has_template = bool(tokenizer.chat_template)
        self._template = ChatTemplate(tokenizer, chat.kwargs, today) if self.has_template else None
        self._reasoning = self._template.reasoning if self._template else THINK
        self._template_reasons = bool(self._template and self._template.own_reasoning)
        self._controls = ControlTokens(tokenizer, self._template)
        self._encoders = [partial(self._encode_chat, is_escaped=flag) for flag in (False, True)]
        # A completion that is in many pairs is tokenised once.
        self._cached = lru_cache(maxsize=256)(lambda encode, parts: encode(*parts))

    def prompt(self, prompt: Prompt, limit: int, template_kwargs: Variables | None = None) -> Fitted | None:
        """The ids from which a completion is sampled. None if they cannot fit `limit`."""
        return self.completions(prompt, [None], limit, template_kwargs)

    def completions(
        self,
        prompt: Prompt,
        completions: Sequence[Completion | None],
        limit: int,
        template_kwargs: Variables | None = None,
        keep_reasoning: bool = False,
    ) -> Fitted | None:
        """The prompt's ids with each completion or, for None, alone. All keep the same turns, whole.

        A reward model gets no completion's reasoning, unless `keep_reasoning`. Raises `RowRefused`.
        """
        answers = [[] if text is None else self._answer(text) for text in completions]
        notes = set[str]()
        if self._scoring and not keep_reasoning:
            given, answers = answers, [list(map(self._without_reasoning, turns)) for turns in answers]
            notes = {REASONING_NOT_SCORED} if answers != given else notes

        # A prompt is no longer than it is with a completion.
        measured = [index for index, turns in enumerate(answers) if turns] or [0]

        def attempt(kept: Prompt) -> tuple[tuple[_Rendered, dict[int, Ids]] | None, float]:
            rendered, ids = self._render(kept, answers, template_kwargs or {}), {}
            for index in measured:
                found = self._encode_within(rendered.encode, rendered.texts[index], limit)
                if found is None or len(found) > limit:
                    return None, math.inf if found is None else len(found)
                ids[index] = found
            return (rendered, ids), max(map(len, ids.values()))

        found, shortened = _with_most_turns(prompt, attempt, limit)
        if found is None:
            return None
        rendered, known = found
        ids = [known.get(index) or rendered.encode(*parts) for index, parts in enumerate(rendered.texts)]
        return Fitted(ids, shortened, tuple(sorted(notes | rendered.check())))

    def document(self, text: str, limit: int) -> Fitted | None:
        """A chat that is rendered already keeps its control tokens. Any other text gets an EOS."""
        is_chat = self._is_rendered(text)
        ids = self._encode_within(self._encoders[0] if is_chat else self._encode_bare, (text,), limit)
        if ids is None or len(ids := ids if is_chat else ids + self.eos) > limit:
            return None
        return Fitted([ids], False, (ESCAPED,) if not is_chat and self._controls.pattern.search(text) else ())

    @property
    def eos(self) -> Ids:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    # From ids to text

    def decode(self, ids: Ids) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def decode_completion(self, prompt_ids: Ids, completion_ids: Ids) -> str:
        """The text as written, special tokens included."""
        return (
            self.decode(completion_ids)
            if self.has_template
            else self._continuation(prompt_ids[-4:], completion_ids)
        )

    def answer(self, prompt_ids: Ids, text: str) -> str | None:
        """What follows a completion's reasoning: all of it if there is none, None if that is unfinished."""
        style = self._reasoning
        prompt_end = self.decode(prompt_ids[-len(style.opening) - 8 :])
        text = style.opening + text if style.is_opened_by(prompt_end) else text
        found = final_answer(text, style, may_be_open=False)
        return found and found.removesuffix(self._ends[0].before if self._ends else "")

    def pieces(self, prompt_ids: Ids, completion_ids: Ids) -> list[str]:
        """Each token's text. A character that takes several tokens goes to the last of them."""
        ids, start, found = prompt_ids + completion_ids, len(prompt_ids), []
        for end in range(start + 1, len(ids) + 1):
            text = self._continuation(ids[max(start - 4, 0) : start], ids[start:end])
            is_whole = not text.endswith("\ufffd") or end - start >= 4 or end == len(ids)
            found.append(text if is_whole else "")
            start = end if is_whole else start
        return found

    def _continuation(self, context: Ids, ids: Ids) -> str:
        """Decoded alone, `ids` would lose a leading space under many tokenizers."""
        before, whole = self.decode(context), self.decode(context + ids)
        return whole[len(before) :] if whole.startswith(before) else self.decode(ids)

    # Where a completion ends

    def eos_ids(self, model: Any) -> set[int]:
        """The tokenizer's and the model's."""
        stops = set()
        for source in (self.tokenizer, model.config.get_text_config(), model.generation_config):
            given = getattr(source, "eos_token_id", None)
            stops.update(given if isinstance(given, list) else [] if given is None else [given])
        return stops

    def stop_ids(self, model: Any) -> list[int]:
        """Every id that ends a completion: an EOS, or the template's end of turn."""
        added = self.tokenizer.get_added_vocab()
        return sorted(self.eos_ids(model) | {added[end.marker] for end in self._ends if end.marker in added})

    @cached_property
    def stop_strings(self) -> list[str]:
        """The template's ends of turn that are ordinary text."""
        return sorted(
            {end.marker for end in self._ends if end.marker} - self.tokenizer.get_added_vocab().keys()
        )

    @property
    def _ends(self) -> list[EndOfTurn]:
        return [self._template.end_of_turn, self._template.end_of_call] if self._template else []

    # From messages to text

    def _answer(self, completion: Completion) -> Turns:
        turns = [self._standard(turn) for turn in as_messages(completion, "assistant")]
        is_unfinished = turns and turns[-1]["content"].lstrip().startswith(self._reasoning.opening)
        if is_unfinished and self._template_reasons and not self._scoring:
            raise RowRefused("end in unfinished reasoning, which the chat template cannot express")
        return turns

    def _standard(self, turn: Message) -> Message:
        """Without empty fields, and with reasoning that stood in the content as `reasoning_content`."""
        turn = {key: value for key, value in turn.items() if value or key == "role"}
        content, given = turn.setdefault("content", ""), turn.get("reasoning_content", "")
        for style in dict.fromkeys([self._reasoning, THINK]) if turn["role"] == "assistant" else ():
            # A model whose generation prompt opens the reasoning writes only the closing tag.
            found = style.split(content, self._template_reasons and not given and style.is_closed_in(content))
            if found is None or not found.closing:
                continue
            turn["content"] = found.answer
            if not given:
                turn |= {"reasoning_content": found.reasoning, WRITTEN_TAGS: (found.opening, found.closing)}
            elif found.reasoning.strip() not in given:
                turn["reasoning_content"] = f"{given}\n\n{found.reasoning.strip()}"
            break
        return turn

    def _without_reasoning(self, turn: Message) -> Message:
        if turn["role"] != "assistant":
            return turn
        others = {key: value for key, value in turn.items() if not key.startswith("reasoning")}
        return others | {"content": final_answer(turn["content"], self._reasoning) or ""}

    def _render(self, prompt: Prompt, answers: list[Turns], variables: Variables) -> _Rendered:
        template, controls = self._template, self._controls
        turns = list(map(self._standard, as_messages(prompt)))
        if self.chat.system is not None and not any(turn["role"] == "system" for turn in turns):
            turns = [*as_messages(self.chat.system, "system"), *turns]
        if template is None:
            return self._render_bare(turns, answers, variables)

        is_rendered = isinstance(prompt, str) and self._is_rendered(prompt)
        dialogues = [[] if is_rendered else turns, *answers]
        escaped = [list(map(controls.escape_turn, dialogue)) for dialogue in dialogues]
        given, variables = variables, controls.escape(variables)
        is_escaped = escaped != dialogues or variables != given
        (turns, *answers), notes = escaped, {ESCAPED} if is_escaped else set()
        if is_rendered:
            texts = [(str(prompt), template.continued(str(prompt), answer)) for answer in answers]
            notes |= {"are rendered already, so their template variables go unused"} if variables else set()
        else:
            texts = template.render(turns, answers, variables, self._scoring)

        def check() -> set[str]:
            if is_rendered:
                return notes
            return notes | template.check(turns, answers, variables, texts, self._scoring)

        # A model that continues an opened block has seen its line break as a token, which must stay one.
        parts = [pair if self._reasoning.is_opened_by(pair[0][-64:]) else ("".join(pair),) for pair in texts]
        return _Rendered(parts, self._encoders[is_escaped], check)

    def _render_bare(self, prompt: Turns, answers: list[Turns], variables: Variables) -> _Rendered:
        if tools := variables.get("tools"):
            prompt = [*as_messages(f"Tools: {json.dumps(tools, ensure_ascii=False)}", "system"), *prompt]
        is_pair = self._scoring and self.chat.text_pair
        texts = [(_text_pair if is_pair else _bare_text)(prompt, answer) for answer in answers]

        def check() -> set[str]:
            unread = (item for item in variables.items() if item[0] != "tools")
            notes = {unread_variable(*item, required=not self._scoring) for item in unread}
            is_escaped = any(self._controls.pattern.search(part) for parts in texts for part in parts)
            return notes | {ESCAPED} if is_escaped else notes

        return _Rendered(texts, self._encode_bare, check)

    def _is_rendered(self, text: str) -> bool:
        """Whether it starts with the control token that starts a rendered chat."""
        return self._opening is not None and text.startswith(self._opening)

    @cached_property
    def _opening(self) -> str | None:
        found = self._controls.pattern.match(self._template.plain_dialogue) if self._template else None
        return found[0] if found else None

    # From text to ids

    def _encode_within(self, encode: Callable[..., Ids], parts: tuple[str, ...], limit: int) -> Ids | None:
        """None for a long text that is certain not to fit."""
        if sum(map(len, parts)) <= CHUNK_CHARACTERS:
            return self._cached(encode, parts)
        chunks = (
            text[at : at + CHUNK_CHARACTERS] for text in parts for at in range(0, len(text), CHUNK_CHARACTERS)
        )
        totals = accumulate(len(encode(chunk)) - CHUNK_SLACK for chunk in chunks)
        return None if any(total > limit for total in totals) else encode(*parts)

    def _encode_bare(self, text: str, second: str | None = None) -> Ids:
        found = self.tokenizer(text, second, split_special_tokens=True, verbose=False)
        if second is not None and "token_type_ids" in found:
            return PairIds(found["input_ids"], found["token_type_ids"])
        start = self.tokenizer.bos_token_id
        return found["input_ids"] or [self.tokenizer.eos_token_id if start is None else start]

    def _encode_chat(self, text: str, target: str = "", *, is_escaped: bool) -> Ids:
        """No token joins the end of `text` to the start of `target`."""
        encode = partial(self._controls.encode, is_escaped=is_escaped)
        if not target:
            return encode(text)
        context, whole = encode(text), encode(text + target)
        return whole if whole[: len(context)] == context else context + encode(target)


def _plain(turn: Message) -> str:
    """A turn without a template: reasoning in `<think>` tags, and each tool call as a line of JSON."""
    calls = [json.dumps(function_of(call), ensure_ascii=False) for call in turn.get("tool_calls", ())]
    return with_inline_reasoning(turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))})


def _is_one_exchange(prompt: Turns, answer: Turns) -> bool:
    return [turn["role"] for turn in prompt if turn["role"] != "system"] == ["user"] and len(answer) <= 1


def _transcript(turns: Turns) -> str:
    return "\n\n".join(f"{turn['role'].capitalize()}: {_plain(turn).removeprefix(' ')}" for turn in turns)


def _bare_text(prompt: Turns, answer: Turns) -> tuple[str, ...]:
    """A lone user turn is continued as it stands. A dialogue becomes a transcript."""
    if _is_one_exchange(prompt, answer):
        return ("\n\n".join(map(_plain, prompt)) + "".join(map(_plain, answer)),)
    return (_transcript(prompt + answer) + ("" if answer else "\n\nAssistant:"),)


def _text_pair(prompt: Turns, answer: Turns) -> tuple[str, ...]:
    """A row without a prompt is a single text."""
    first = "\n\n".join(map(_plain, prompt)) if _is_one_exchange(prompt, []) else _transcript(prompt)
    second = "".join(map(_plain, answer)) if len(answer) <= 1 else _transcript(answer)
    return (first, second) if first else (second,)


def _from_turn(prompt: Turns, start: int) -> Turns:
    return [turn for turn in prompt[:start] if turn["role"] == "system"] + prompt[start:]


def _with_most_turns[Found](
    prompt: Prompt, attempt: Callable[[Prompt], tuple[Found | None, float]], limit: int
) -> tuple[Found | None, bool]:
    """What `attempt` gives for the longest end of `prompt` that fits, and whether any turn had to go.

    Each end keeps the system turns, and opens with a user's. `attempt` also gives its tokens, from which the
    next end to try is estimated, so a long dialogue is rendered only a few times and only near the limit.
    """
    if isinstance(prompt, str):
        return attempt(prompt)[0], False
    if len(prompt) > 2 * limit:  # Far too many turns, since each takes a token.
        start = next((at for at in range(len(prompt) - limit, -1, -1) if prompt[at]["role"] == "user"), 0)
        if len(recent := _from_turn(prompt, start)) < len(prompt):
            return _with_most_turns(recent, attempt, limit)[0], True
    starts = [0, *[at for at, turn in enumerate(prompt) if turn["role"] == "user"][1:]]
    if len(starts) == 1:
        return attempt(prompt)[0], False
    before = [0, *accumulate(len(turn["content"] or "") + CHARACTERS_AROUND_TURN for turn in prompt)]
    too_long, fits, best = -1, len(starts), None
    characters: float = CHARACTERS_PER_TOKEN * limit
    for tries in count():
        if fits - too_long == 1:
            break
        # Past the first few tries the steps double, so that bad estimates end in a bisection.
        stride = min(2 ** max(tries - 2, 0), (fits - too_long) // 2)
        guess = bisect_left(starts, before[-1] - characters, key=before.__getitem__)
        start = starts[at := min(max(guess, too_long + stride), fits - stride)]
        found, tokens = attempt(_from_turn(prompt, start))
        too_long, fits, best = (at, fits, best) if found is None else (too_long, at, found)
        characters = (before[-1] - before[start]) * limit / max(tokens, 1)
    return best, fits > 0
