"""Keeps a row's text from becoming control tokens, by escaping it while the chat template runs."""

import copy
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any

from transformers import AddedToken, PreTrainedTokenizerBase

from rlhf.data.rows import Message
from rlhf.models.chat_template import TAG, WRITTEN_TAGS, ChatTemplate, any_of
from rlhf.models.packing import Ids

# A Unicode noncharacter. While the template runs, two of them bracket the number of an escaped text.
MARK = "\ufdd0"
# A template that writes JSON or a Python dict may spell the mark out.
_ESCAPED = re.compile(rf"(?:{MARK}|\\ufdd0)(\d+)(?:{MARK}|\\ufdd0)")


class ControlTokens:
    """Special tokens, and the other added tokens that the template writes.

    Those that mark turns are escaped everywhere. One such as `<tool_call>`, if it is not special, stays a
    token in a system, user or assistant turn, where data sets write it on purpose.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: ChatTemplate | None) -> None:
        self._tokenizer, added = tokenizer, tokenizer.added_tokens_decoder.values()
        self.special = {token.content for token in added if token.special} | set(tokenizer.all_special_tokens)
        tags = {token.content for token in added if re.fullmatch(TAG, token.content)} - self.special
        written, of_turns, reasoning, cut_at = set[str](), set[str](), set[str](), set[str]()
        if template is not None:
            style = template.reasoning
            reasoning = {tag for tag in (style.opening, style.closing) if re.fullmatch(TAG, tag)}
            cut_at = reasoning & {style.closing} if template.own_reasoning else cut_at
            written = {tag for tag in tags if tag in template.source or tag in template.plain_dialogue}
            of_turns = {tag for tag in written if tag in template.plain_dialogue} - reasoning
        self._not_special = written | (reasoning & tags)
        self._texts = [*sorted(self.special | written | reasoning), MARK]
        self._numbers = {text: number for number, text in enumerate(self._texts)}
        self.pattern = re.compile(f"({any_of(self.special | self._not_special)})")
        self._in_prompt = re.compile(any_of(self.special | of_turns | {MARK}))
        self._in_answer = re.compile(any_of(self.special | of_turns | cut_at | {MARK}))
        self._in_data = re.compile(any_of(self._texts))

    def escape_turn(self, turn: Message) -> Message:
        role = turn["role"]
        pattern = {"assistant": self._in_answer, "tool": self._in_data}.get(role, self._in_prompt)
        return {
            key: value
            if key in ("role", WRITTEN_TAGS)
            else self.escape(value, pattern if key == "content" else None)
            for key, value in turn.items()
        }

    def escape(self, value: Any, pattern: re.Pattern[str] | None = None) -> Any:
        """In a string or in nested data, each control token's text becomes a number between two marks."""
        if isinstance(value, str):
            return (pattern or self._in_data).sub(
                lambda found: f"{MARK}{self._numbers[found[0]]}{MARK}", value
            )
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def encode(self, text: str, is_escaped: bool) -> Ids:
        """The template's control tokens become their ids. Escaped ones, from a row, stay text."""
        encode: Callable[..., Ids] = self._tokenizer.encode
        if not is_escaped:
            return encode(text, add_special_tokens=False, verbose=False)
        ids: Ids = []
        for index, part in enumerate(self.pattern.split(text)):
            if index % 2:
                ids.append(self._tokenizer.convert_tokens_to_ids(part))
                continue
            part = _ESCAPED.sub(self._unescaped, part)
            tokenizer = (
                self._all_special if any(tag in part for tag in self._not_special) else self._tokenizer
            )
            ids += tokenizer.encode(part, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return ids

    def _unescaped(self, found: re.Match[str]) -> str:
        return (
            self._texts[int(found[1])] if len(found[1]) < 9 and int(found[1]) < len(self._texts) else found[0]
        )

    @cached_property
    def _all_special(self) -> PreTrainedTokenizerBase:
        """A copy in which every control token is special, since a tokenizer can split only those."""
        tokenizer = copy.deepcopy(self._tokenizer)
        tokens = [AddedToken(text, special=True, normalized=False) for text in sorted(self._not_special)]
        tokenizer.add_tokens(tokens, special_tokens=True)
        return tokenizer
