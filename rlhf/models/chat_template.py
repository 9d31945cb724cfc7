"""A chat template as text: what it can express, found by probes, and the target that a model has to write.

Templates drop text without an error, and a rendered dialogue is often no prefix of itself one turn later. So
a dialogue of sentinels is rendered once for each shape of row, and a target extends the generation prompt.
"""

import inspect
import json
import re
from collections.abc import Iterator, Sequence
from datetime import date
from functools import cached_property, lru_cache
from itertools import count, product, takewhile
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from rlhf.data.rows import Message, as_messages
from rlhf.errors import UserError
from rlhf.models.reasoning import TEMPLATE_FORMATS, THINK, ReasoningFormat

Variables = dict[str, Any]
"""A row's own variables for the chat template, such as `tools`."""
Turns = list[Message]

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
# The key under which a turn keeps the tags that stood around its reasoning, as they were written.
WRITTEN_TAGS = "reasoning_tags"
THINKING_ON: Variables = {"enable_thinking": True, "thinking": True}
_HIDDEN = "have reasoning in earlier turns, which the chat template keeps from the model"
_CUT = "have text that the chat template shortens or rewrites"

_ASKED, _SAID, _THOUGHT, _NEXT, _TOOL, _VALUE, _RESULT, _ANCHOR = (f"zq{name}qz" for name in "abcdefgh")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOLS = [{"type": "function", "function": {"name": "zqtqz", "description": "A.", "parameters": _PARAMETERS}}]
_QUESTION, _ANSWER = as_messages(_ASKED), as_messages(_SAID, "assistant")
_CALLS = [{"type": "function", "function": {"name": _TOOL, "arguments": {"key": _VALUE}}}]
_CALL = [{"role": "assistant", "content": "", "tool_calls": _CALLS}]
_TOOL_RESULT = as_messages(_RESULT, "tool")


class RowRefused(UserError):
    """The chat template cannot express a row. `problem` completes "rows that …"."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"Cannot use rows that {self.problem}."


class MessageForm(NamedTuple):
    """Where a template wants messages to differ from the standard form."""

    content_parts: bool = False
    null_content: bool = False
    """Beside tool calls, in place of an empty string."""
    call_ids: bool = False
    """Of nine letters and digits, on every call and result."""
    json_arguments: bool = False


class EndOfTurn(NamedTuple):
    """How an assistant's turn ends."""

    marker: str
    """Sampling stops here. It is a token, or ordinary text."""
    before: str = ""
    """What the template writes between the answer and the marker."""
    missing: str = ""
    """What a target needs to reach the marker, where the template writes it only with the next turn."""
    surplus: str = ""
    """The next generation prompt, where the template writes one unasked."""


class _Shape(NamedTuple):
    """A turn without its text."""

    role: str
    has_content: bool
    has_reasoning: bool
    calls_have_arguments: tuple[bool, ...]


class ChatTemplate:
    """A tokenizer's template, with a recipe's variables and a fixed date."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, variables: Variables, today: date) -> None:
        self._tokenizer, self._variables = tokenizer, variables
        source = tokenizer.chat_template
        self.source: str = "\n".join(source.values()) if isinstance(source, dict) else source
        self._clock = _fixed_clock(today) if "strftime_now" in self.source else ""
        self._words = set(re.findall(r"\w+", self.source))
        # A row must not reach the options of `apply_chat_template`, such as `chat_template`.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        self._reserved -= {"tools", "documents"}
        self._lost_in_shape = lru_cache(maxsize=1024)(self._find_lost)

    # Rendering

    def render(
        self, prompt: Turns, answers: Sequence[Turns], variables: Variables, whole: bool = False
    ) -> list[tuple[str, str]]:
        """For each of `answers`, the generation prompt and what the model would have to write after it.

        With `whole`, nothing and the template's own text for the dialogue, wherever that loses no part.
        """
        variables, context, texts = self._usable(variables), None, []
        if any(map(_starts_with_reasoning, answers)):
            variables = self._with_thinking(prompt, variables, required=not whole)
        for answer in answers:
            if whole and answer and not self._lost(prompt, answer, variables, whole=True):
                texts.append(("", self._finished(prompt, answer, variables)))
            elif answer and answer[0]["role"] != "assistant":  # Two dialogues that part at another turn.
                texts.append(("", self._ended(self._finished(prompt, answer, variables), answer[-1])))
            else:
                context = self._generation_prompt(prompt, variables) if context is None else context
                texts.append((context, self._target(context, prompt, answer, variables) if answer else ""))
        return texts

    def continued(self, context: str, answer: Turns) -> str:
        """What the model would have to write after a prompt that is rendered already."""
        if any(turn.get("tool_calls") for turn in answer):
            self.check(_QUESTION, [answer], {}, self.render(_QUESTION, [answer], {}))
            head = self._apply(_QUESTION, True, {}).removesuffix(self.reasoning.prefill(self._context))
            return self._target(head + self.reasoning.prefill(context), _QUESTION, answer, {})
        text = "".join(self._ended(with_inline_reasoning(turn) + self._closing, turn) for turn in answer)
        return text and self.reasoning.after_prefill(self.reasoning.prefill(context), text)

    def _generation_prompt(self, prompt: Turns, variables: Variables) -> str:
        if prompt[-1]["role"] == "tool" and self._writes_system_only_in_last_turn:
            # What the model saw when it made the call, followed by the call and its results.
            end = max((at + 1 for at, turn in enumerate(prompt) if turn["role"] == "user"), default=1)
            head = self._apply(prompt[:end], True, variables)
            return head + self._turns_after(head, prompt[:end], prompt[end:], variables)
        return self._apply(prompt, True, variables)

    def _target(self, context: str, prompt: Turns, answer: Turns, variables: Variables) -> str:
        style, first = self.reasoning, answer[0]
        prefill = style.prefill(context)
        head = context.removesuffix(prefill)

        def written(turn: Message) -> str:
            return self._turns_after(head, prompt, [turn, *answer[1:]], variables)

        if "reasoning_content" not in first:
            text = written(first)
        else:
            text = written({key: value for key, value in first.items() if not key.startswith("reasoning")})
            native = written(first) if self._reads_reasoning else text
            if native != text or (self._reads_reasoning and not _starts_with_reasoning(answer)):
                text = native
            else:
                rest = style.without_empty_block(text)
                indent = rest[: len(rest) - len(rest.lstrip())]
                text = indent + _reasoning_block(first, style) + rest.removeprefix(indent)
        return self._ended(style.after_prefill(prefill, text), answer[-1])

    def _turns_after(self, head: str, prompt: Turns, answer: Turns, variables: Variables) -> str:
        """What the template writes for `answer`. `head` is the generation prompt without its prefill."""
        text = self._finished(prompt, answer, variables)
        if not text.startswith(head):  # It rewrites earlier turns, so compare only what follows the last.
            anchored = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + _ANCHOR}]
            head = self._apply(anchored, True, variables).rpartition(_ANCHOR)[2]
            head = head.removesuffix(self.reasoning.prefill(head))
            text = self._finished(anchored, answer, variables).rpartition(_ANCHOR)[2]
            if not text.startswith(head):
                head = _common_start(head, text)
        return text[len(head) :]

    def _finished(self, prompt: Turns, answer: Turns, variables: Variables) -> str:
        try:
            return self._apply(prompt + answer, False, variables)
        except RowRefused:
            if answer[-1]["content"] or answer[-1].get("tool_calls"):
                raise
        # A model can end its turn at once, although some templates reject an empty one.
        filled = [*prompt, *answer[:-1], answer[-1] | {"content": _SAID}]
        return self._apply(filled, False, variables).replace(_SAID, "")

    def _ended(self, text: str, turn: Message) -> str:
        if turn["role"] != "assistant":
            return text
        end = self.end_of_call if turn.get("tool_calls") else self.end_of_turn
        return text.removesuffix(end.surplus) + end.missing

    def _with_thinking(self, prompt: Turns, variables: Variables, required: bool) -> Variables:
        """No reasoning can follow a prompt that has closed it, so a default of no thinking is overruled."""
        for tried in (variables, THINKING_ON | self._variables | variables):
            if not self.reasoning.is_closed_by(self._apply(prompt, True, tried)):
                return tried
        if required:
            raise RowRefused("hold reasoning, although the chat template is told not to think")
        return variables

    def _usable(self, variables: Variables) -> Variables:
        if reserved := self._reserved.intersection(variables):
            raise RowRefused(f"set {min(reserved)}, which is not a variable of the chat template")
        return {name: value for name, value in variables.items() if name != "tools" or value}

    def _apply(
        self, turns: Turns, add_generation_prompt: bool, variables: Variables, form: MessageForm | None = None
    ) -> str:
        if form is None:
            form = self._call_form if any(turn.get("tool_calls") for turn in turns) else self._plain_form
            if any("reasoning_content" in turn for turn in turns) and not self._reads_reasoning:
                turns = [_inlined(turn, self.reasoning) for turn in turns]
        messages = [_in_form(turn, form) for turn in (_with_call_ids(turns) if form.call_ids else turns)]
        given = self._variables | variables
        try:
            source = self._tokenizer.get_chat_template(given.get("chat_template"), given.get("tools"))
            given["chat_template"] = self._clock + source
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **given
            )
        except Exception as error:  # A template is a program, and fails in any way that Python can.
            raise RowRefused(f"the chat template fails on ({str(error)[:200]})") from error

    # Checking

    def check(
        self,
        prompt: Turns,
        answers: Sequence[Turns],
        variables: Variables,
        rendered: Sequence[tuple[str, str]],
        whole: bool = False,
    ) -> set[str]:
        """Refuses a row that lost a part in `render`. Gives notes on what a template drops by design."""
        variables, notes, texts = self._usable(variables), set(), list(map("".join, rendered))
        for answer, text in zip(answers, texts, strict=True):
            is_own = whole and answer and not self._lost(prompt, answer, variables, whole=True)
            if not is_own and (lost := self._lost(prompt, answer, variables, whole=False)):
                raise RowRefused(f"hold {lost}, which the chat template leaves out")
            for index, turn in enumerate(prompt + answer):
                is_target = not whole and answer and index == len(prompt) + len(answer) - 1
                if _HIDDEN not in notes and not is_in(turn.get("reasoning_content", ""), text):
                    notes.add(_HIDDEN)
                if (is_target or _CUT not in notes) and not all(
                    is_in(part, text) for part in _texts_of(turn)
                ):
                    if is_target:
                        raise RowRefused("have a completion that the chat template cuts")
                    notes.add(_CUT)
        for name, value in variables.items():
            if name not in self._words:
                notes.add(unread_variable(name, value, required=not whole))
            elif name in ("tools", "documents") and not all(is_in(part, texts[0]) for part in _leaves(value)):
                notes.add(f"have {name} that the chat template describes only in part")
        return notes

    def _lost(self, prompt: Turns, answer: Turns, variables: Variables, whole: bool) -> str | None:
        """What the template leaves out of any row of this shape."""
        variables = variables | {"tools": _TOOLS} if "tools" in variables else variables
        given = json.dumps(variables, default=str) if variables else "{}"
        return self._lost_in_shape(tuple(map(_shape, prompt)), tuple(map(_shape, answer)), given, whole)

    def _find_lost(
        self, prompt: tuple[_Shape, ...], answer: tuple[_Shape, ...], given: str, whole: bool
    ) -> str | None:
        variables, numbers, wanted = json.loads(given), count(), {}
        if variables.get("tools"):
            wanted["zqtqz"] = "a tool list"

        def sentinel(name: str | None) -> str:
            text = f"zq{next(numbers)}qz"
            wanted.update({text: name} if name else {})
            return text

        def turn(shape: _Shape, is_last: bool) -> Message:
            name = {"tool": "a tool result", "assistant": "an assistant turn"}.get(shape.role)
            name = name or f"a {shape.role} turn"
            if shape.calls_have_arguments:  # Text beside a call may count as reasoning, and go with it.
                name = "text beside a tool call" if is_last or not self._writes_text_beside_calls else None
            found: Message = {"role": shape.role, "content": sentinel(name) if shape.has_content else ""}
            if shape.has_reasoning:
                found["reasoning_content"] = sentinel("reasoning" if is_last else None)
            for index, has_arguments in enumerate(shape.calls_have_arguments):
                name = "several tool calls in one turn" if index else "a tool call"
                function = {
                    "name": sentinel(name),
                    "arguments": {"key": sentinel(name)} if has_arguments else {},
                }
                found.setdefault("tool_calls", []).append({"type": "function", "function": function})
            return found

        before = [turn(shape, False) for shape in prompt]
        after = [turn(shape, index == len(answer)) for index, shape in enumerate(answer, start=1)]
        text = (
            self._finished(before, after, variables)
            if whole
            else "".join(self.render(before, [after], variables)[0])
        )
        found = set(re.findall(r"zq\w+?qz", text.lower()))
        return next((name for sought, name in wanted.items() if sought not in found), None)

    # Probes

    def _probe(
        self, turns: Turns, add_generation_prompt: bool = False, form: MessageForm | None = None, **given: Any
    ) -> str:
        """Empty if the template fails."""
        try:
            return self._apply(turns, add_generation_prompt, given, form)
        except RowRefused:
            return ""

    def _best_form(self, forms: Sequence[MessageForm], turns: Turns, **variables: Any) -> MessageForm:
        def merit(form: MessageForm) -> tuple[int, bool]:
            text = self._probe(turns, form=form, **variables)
            is_python_repr = "{'key'" in text or "'text':" in text
            return sum(part in text for part in (_ASKED, _SAID, _TOOL, _VALUE, _RESULT)), not is_python_repr

        return max(forms, key=merit)

    @cached_property
    def _plain_form(self) -> MessageForm:
        return self._best_form([MessageForm(), MessageForm(content_parts=True)], _QUESTION + _ANSWER)

    @cached_property
    def _call_form(self) -> MessageForm:
        parts = self._plain_form.content_parts
        forms = [MessageForm(parts, *options) for options in product([False, True], repeat=3)]
        return self._best_form(forms, _QUESTION + _CALL + _TOOL_RESULT, tools=_TOOLS)

    @cached_property
    def _writes_text_beside_calls(self) -> bool:
        return _SAID in self._probe([*_QUESTION, _CALL[0] | {"content": _SAID}])

    @cached_property
    def _writes_system_only_in_last_turn(self) -> bool:
        turns = as_messages(_NEXT, "system") + _QUESTION
        later = self._probe(turns + _CALL + _TOOL_RESULT, True)
        return _NEXT in self._probe(turns, True) and _RESULT in later and _NEXT not in later

    @cached_property
    def _context(self) -> str:
        return self._probe(_QUESTION, True)

    @cached_property
    def plain_dialogue(self) -> str:
        """A sample of the template's text for the plain roles. It starts as every rendered chat does."""
        turns = _QUESTION + _ANSWER
        return self._probe(turns) + self._probe(as_messages(_NEXT, "system") + turns) + self._context

    def _reasoned(self, turn: Message, form: MessageForm) -> str:
        return self._probe([*_QUESTION, turn | {"reasoning_content": _THOUGHT}], form=form, **THINKING_ON)

    @cached_property
    def _reads_reasoning(self) -> bool:
        """Whether reasoning has a field of its own."""
        probes = [(_ANSWER[0], self._plain_form), (_CALL[0], self._call_form)]
        return any(_THOUGHT in self._reasoned(turn, form) for turn, form in probes)

    @cached_property
    def own_reasoning(self) -> ReasoningFormat | None:
        """None if the template says nothing of reasoning."""
        for known in TEMPLATE_FORMATS:
            if known.opening in self.source or known.closing in self.source:
                return known
        before, found, after = self._reasoned(_ANSWER[0], self._plain_form).partition(_THOUGHT)
        context = self._probe(_QUESTION, True, **THINKING_ON)
        plain = self._probe(_QUESTION + _ANSWER, **THINKING_ON).partition(_SAID)[0]
        opening = before.removeprefix(context).strip() if before.startswith(context) else ""
        header = plain.removeprefix(context) if opening and opening not in plain[len(context) :] else ""
        opening = opening or "".join(re.findall(TAG, before)[-1:])
        closing = after.partition(_SAID)[0].removesuffix(header).strip()
        if not (found and opening and closing):
            return None
        return ReasoningFormat(opening, closing, answer_header=header.strip())

    @property
    def reasoning(self) -> ReasoningFormat:
        return self.own_reasoning or THINK

    @cached_property
    def _closing(self) -> str:
        """What the template writes after the last answer."""
        return self._probe(_QUESTION + _ANSWER).partition(_SAID)[2]

    @cached_property
    def end_of_turn(self) -> EndOfTurn:
        closing = self._closing
        # A marker that also ends the reasoning does not end the turn.
        if markers := [found for found in self._markers(closing) if found[0] not in self.reasoning.closing]:
            before, rest = closing[: markers[0].start()], closing[markers[0].end() :]
            surplus = rest if rest.strip() and self._context.endswith(rest) else ""
            return EndOfTurn(markers[0][0], before, surplus=surplus)
        later = self._probe(_QUESTION + _ANSWER + as_messages(_NEXT)).partition(_SAID)[2]
        return self._start_of_next_turn(closing, later.partition(_NEXT)[0] if _NEXT in later else "")

    @cached_property
    def end_of_call(self) -> EndOfTurn:
        """The end of a turn with tool calls."""
        end, closing = self.end_of_turn, self._probe(_QUESTION + _CALL).partition(_VALUE)[2]
        if not closing or end.marker in closing:
            return end
        if not end.missing:
            return EndOfTurn(markers[-1][0]) if (markers := self._markers(closing)) else end
        later = self._probe(_QUESTION + _CALL + _TOOL_RESULT).partition(_VALUE)[2].partition(_RESULT)[0]
        return self._start_of_next_turn("", later.removeprefix(closing)) if later.startswith(closing) else end

    def _start_of_next_turn(self, closing: str, gap: str) -> EndOfTurn:
        """`gap` runs from the answer to the next turn's text. Where it is blank, the EOS has to serve."""
        if not (markers := self._markers(gap)):
            eos = self._tokenizer.eos_token or ""
            return EndOfTurn(eos, missing=eos)
        through = gap[: markers[0].end()]
        # A word such as "User:" starts a turn only after its line break.
        marker = (
            markers[0][0] if markers[0][0] in self._added or re.fullmatch(TAG, markers[0][0]) else through
        )
        return EndOfTurn(marker, through.removesuffix(marker), missing=through.removeprefix(closing))

    @cached_property
    def _added(self) -> set[str]:
        return {
            token.content for token in self._tokenizer.added_tokens_decoder.values() if token.content.strip()
        }

    def _markers(self, text: str) -> list[re.Match[str]]:
        """The added tokens in `text` or, if it has none, its tags and lines."""
        tokens = [token for token in self._added if token in text]
        return list(re.finditer(any_of(tokens) if tokens else rf"{TAG}|\S(?:[^\n<]*[^\s<])?", text))


def _fixed_clock(today: date) -> str:
    """A macro that hides the `strftime_now` of transformers, which lets no function through to a template."""
    codes = [f"%{flag}{letter}" for letter in "aAbBcCdDeFhHIjmMpRSTuwxXyYzZ" for flag in ("", "-")]
    filters = "".join(f" | replace('{code}', {json.dumps(today.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _common_start(first: str, second: str) -> str:
    """It never ends inside a tag."""
    pairs = zip(*(re.findall(rf"{TAG}|.", text, re.S) for text in (first, second)), strict=False)
    return "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def any_of(texts: Sequence[str] | set[str]) -> str:
    """A pattern that prefers the longest."""
    return "|".join(map(re.escape, sorted(texts, key=lambda text: (-len(text), text)))) or "(?!)"


def is_in(part: str, text: str) -> bool:
    """Whether `text` holds `part`, as it stands or as JSON, apart from white space and punctuation."""
    if part.strip() in text:
        return True
    letters = re.sub(r"\W+", "", text).lower()
    forms = (part, json.dumps(part, ensure_ascii=False), json.dumps(part))
    return any(re.sub(r"\W+", "", form).lower() in letters for form in forms)


def unread_variable(name: str, value: Any, required: bool) -> str:
    """The remark on a row's variable that no template reads. If it is more than a switch, a refusal."""
    problem = f"set {name}, which the chat template does not read"
    if required and not isinstance(value, bool | None):
        raise RowRefused(problem)
    return problem


def with_inline_reasoning(turn: Message, style: ReasoningFormat = THINK) -> str:
    """The turn's content, after its reasoning in tags."""
    return (_reasoning_block(turn, style) if "reasoning_content" in turn else "") + turn["content"]


def _reasoning_block(turn: Message, style: ReasoningFormat) -> str:
    if WRITTEN_TAGS in turn and turn[WRITTEN_TAGS][0] == style.opening:
        return turn["reasoning_content"].join(turn[WRITTEN_TAGS])
    return style.block(turn["reasoning_content"].strip("\n"))


def _inlined(turn: Message, style: ReasoningFormat) -> Message:
    others = {key: value for key, value in turn.items() if not key.startswith("reasoning")}
    return others | {"content": with_inline_reasoning(turn, style)}


def _starts_with_reasoning(turns: Turns) -> bool:
    return bool(turns and turns[0].get("reasoning_content", "").strip())


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    return call.get("function", call)


def _shape(turn: Message) -> _Shape:
    if len(turn) == 2:
        return _Shape(turn["role"], bool(turn["content"].strip()), False, ())
    calls = tuple(bool(function_of(call).get("arguments")) for call in turn.get("tool_calls", ()))
    return _Shape(turn["role"], bool(turn["content"].strip()), _starts_with_reasoning([turn]), calls)


def _texts_of(turn: Message) -> Iterator[str]:
    yield turn["content"]
    if turn["role"] != "tool":
        yield turn.get("name") or ""
    for call in turn.get("tool_calls", ()):
        yield from _leaves(function_of(call))


def _leaves(value: Any) -> Iterator[str]:
    """The strings in nested data, without the names of types, which templates spell in their own way."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _leaves([item for key, item in value.items() if key != "type"])
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item)


def _in_form(turn: Message, form: MessageForm) -> Message:
    turn = dict(turn)
    if turn.pop(WRITTEN_TAGS, None):
        turn["reasoning_content"] = turn["reasoning_content"].strip("\n")
    if turn.get("reasoning_content"):  # Templates know it by three names.
        turn["thinking"] = turn["reasoning"] = turn["reasoning_content"]
    else:
        turn.pop("reasoning_content", None)
    if form.json_arguments and turn.get("tool_calls"):
        turn["tool_calls"] = [
            call
            | {"function": function_of(call) | {"arguments": _as_json(function_of(call).get("arguments"))}}
            for call in turn["tool_calls"]
        ]
    if form.null_content and turn.get("tool_calls") and not turn["content"]:
        turn["content"] = None
    elif form.content_parts:
        turn["content"] = [{"type": "text", "text": turn["content"]}]
    return turn


def _as_json(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def _with_call_ids(turns: Turns) -> Iterator[Message]:
    """A result that names no call answers the first that is still waiting."""
    numbers, waiting = count(1), list[tuple[Any, str]]()
    for turn in turns:
        if calls := turn.get("tool_calls"):
            given = [call.get("id") for call in calls]
            waiting = [
                (id_, id_ if re.fullmatch("[A-Za-z0-9]{9}", str(id_)) else f"call{next(numbers):05}")
                for id_ in given
            ]
            yield turn | {
                "tool_calls": [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            }
        elif turn["role"] == "tool" and waiting:
            at = next((at for at, (id_, _) in enumerate(waiting) if id_ == turn.get("tool_call_id")), 0)
            yield turn | {"tool_call_id": waiting.pop(at)[1]}
        else:
            yield turn
