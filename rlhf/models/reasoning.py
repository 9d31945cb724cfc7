"""How a model marks its reasoning in text, and how the answer is told from it. Nothing here imports torch."""

import re
from dataclasses import dataclass
from typing import NamedTuple

# Under a few templates the model writes this itself, before its reasoning.
_TURN_HEADER = re.compile(r"<\|\w+\|?>(?:model|assistant)\s*")


class Split(NamedTuple):
    """A text that starts with reasoning. Its four parts join to the text, apart from leading white space."""

    opening: str
    reasoning: str
    closing: str
    """With the white space that follows it. Empty if the reasoning is unfinished."""
    answer: str


@dataclass(frozen=True)
class ReasoningFormat:
    """The tags around reasoning."""

    opening: str
    closing: str
    padding: str = ""
    """What the model writes on the inner side of each tag."""
    gap: str = ""
    """What it writes between the closing tag and the answer."""
    answer_header: str = ""
    """What starts every answer, in formats that make the reasoning a message of its own."""

    def block(self, reasoning: str) -> str:
        return f"{self.opening}{self.padding}{reasoning}{self.padding}{self.closing}{self.gap}"

    def split(self, text: str, is_open: bool = False) -> Split | None:
        """None if `text` does not start with reasoning. With `is_open`, the opening tag came before it."""
        if (stripped := text.lstrip()).startswith(self.opening):
            text = stripped[len(self.opening) :]
        elif not is_open:
            return None
        reasoning, closing, rest = text.partition(self.closing)
        answer = rest.lstrip()
        return Split(self.opening, reasoning, closing + rest[: len(rest) - len(answer)], answer)

    def prefill(self, prompt: str) -> str:
        """The end of a generation prompt, where that opens the reasoning or closes it while it is empty."""
        rest = prompt
        # A format with an answer header closes its reasoning with the plain generation prompt.
        for tag in () if self.answer_header else (self.closing, self.opening):
            if (stripped := rest.rstrip()).endswith(tag):
                rest = stripped[: -len(tag)]
        return prompt[len(rest) :]

    def is_closed_in(self, text: str) -> bool:
        """Whether it ends reasoning that it did not open. A tag within a sentence is only mentioned."""
        before, closing, after = text.partition(self.closing)
        is_mention = before.endswith(tuple(" `'\"“(")) and re.match(r" *[^\s<\\]", after)
        return bool(closing) and self.opening not in before and not is_mention

    def without_blocks(self, text: str) -> str | None:
        """None if one is unfinished."""
        if self.opening not in text:
            return text
        kept, opening = "", re.compile(rf"^[ \t]*{re.escape(self.opening)}", re.MULTILINE)
        while found := opening.search(text):
            _, closing, after = text[found.end() :].partition(self.closing)
            if not closing:
                return None
            kept, text = (kept + text[: found.start()]).lstrip(), after.lstrip()
        return text if _TURN_HEADER.fullmatch(kept) else kept + text

    def is_opened_by(self, prompt: str) -> bool:
        return self.prefill(prompt).rstrip() == self.opening

    def is_closed_by(self, prompt: str) -> bool:
        return self.closing in self.prefill(prompt)

    def without_empty_block(self, text: str) -> str:
        found = self.split(text, is_open=True)
        return found.answer if found and found.closing and not found.reasoning.strip() else text

    def after_prefill(self, prefill: str, turn: str) -> str:
        """What is left to write of a whole `turn`, once the generation prompt has written `prefill`."""
        if turn.startswith(prefill):
            return turn[len(prefill) :]
        if self.closing in prefill:
            return self.without_empty_block(turn)
        found = self.split(turn, is_open=turn.lstrip().startswith(self.closing))
        if found is None:
            return self.padding + self.closing + self.gap + turn
        return found.reasoning.lstrip() + found.closing + found.answer


THINK = ReasoningFormat("<think>", "</think>", padding="\n", gap="\n\n")
"""The usual format. It also serves models whose template says nothing of reasoning."""
TEMPLATE_FORMATS = [THINK, ReasoningFormat("<|channel>thought", "<channel|>", padding="\n")]
"""Templates may cut these from a turn and never write them, so that no probe would find them."""
KNOWN_FORMATS = [
    *TEMPLATE_FORMATS,
    ReasoningFormat("<thinking>", "</thinking>"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningFormat("<|channel|>analysis", "<|channel|>final<|message|>"),
]


def final_answer(text: str, style: ReasoningFormat = THINK, may_be_open: bool = True) -> str | None:
    """The text outside the reasoning: all of a text that has none, and None if the reasoning is unfinished.

    With `may_be_open`, an unseen prompt may hold the opening tag. One in the middle of a line opens nothing.
    """
    for known in dict.fromkeys([style, *KNOWN_FORMATS]):
        if may_be_open and known.is_closed_in(text):
            text = known.opening + text
        if (rest := known.without_blocks(text)) is None:
            return None
        text = rest
    if style.answer_header and (stripped := text.lstrip()).startswith(style.answer_header):
        return stripped[len(style.answer_header) :]
    return text
