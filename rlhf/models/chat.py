"""The one place where messages become ids, and ids become text, for every model."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from rlhf.data.rows import Completion, Message, Prompt, as_messages
from rlhf.errors import UserError
from rlhf.models.packing import Ids
from rlhf.recipe.paths import is_template_source
from rlhf.recipe.run_date import template_date
from rlhf.recipe.schema import ChatSettings

# A Unicode noncharacter. While the template runs, it brackets control-token text that a message holds.
MARK = "\ufdd0"

Variables = dict[str, Any]
"""A row's own variables for the chat template, such as `tools`."""


class RowRefused(UserError):
    """The chat template cannot express a row. `problem` completes "rows that …"."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem


@dataclass(frozen=True)
class Fitted:
    ids: list[Ids]
    shortened: bool
    """Whether the oldest turns had to go."""
    notes: tuple[str, ...] = ()


class Renderer:
    """A model with a chat template gets prompts through it. A base model gets the bare text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, chat: ChatSettings) -> None:
        self.tokenizer = tokenizer
        self.chat = chat.model_copy(update={"date": chat.date or template_date()})
        if chat.template is not None:
            is_source = is_template_source(chat.template)
            tokenizer.chat_template = (
                chat.template if is_source else Path(chat.template).read_text("utf-8-sig")
            )
        self.has_template = bool(tokenizer.chat_template)
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._controls = sorted(
            added | set(tokenizer.all_special_tokens), key=lambda text: (-len(text), text)
        )
        self._control_pattern = re.compile("(" + ("|".join(map(re.escape, self._controls)) or "(?!)") + ")")
        # A completion that is in many pairs is tokenised once.
        self._render_strings = lru_cache(maxsize=256)(self._render)

    def prompt(self, prompt: Prompt, limit: int, template_kwargs: Variables | None = None) -> Fitted | None:
        """The ids from which a completion is sampled. None if they cannot fit `limit`."""
        return self.completions(prompt, [None], limit, template_kwargs)

    def completions(
        self,
        prompt: Prompt,
        completions: Sequence[Completion | None],
        limit: int,
        template_kwargs: Variables | None = None,
    ) -> Fitted | None:
        """The prompt's ids with each completion or, for None, alone. All keep the same turns, uncut."""
        for kept in _without_old_turns(prompt):
            are_strings = not any(isinstance(text, list) for text in (kept, *completions))
            render: Callable[..., Ids] = (
                self._render_strings
                if are_strings and not template_kwargs
                else partial(self._render, variables=template_kwargs)
            )
            texts = [render(kept, completion) for completion in completions]
            if max(map(len, texts)) <= limit:
                return Fitted(texts, shortened=kept is not prompt)
        return None

    def document(self, text: str) -> Ids:
        """A chat that is rendered already keeps its control tokens. Any other text gets an EOS."""
        if self._opening and text.startswith(self._opening):
            return self._encode_marked(text)
        return self._encode_bare(text) + self.eos

    @property
    def eos(self) -> Ids:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def decode_completion(self, prompt_ids: Ids, completion_ids: Ids) -> str:
        """The text as written, special tokens included."""
        return (
            self.decode(completion_ids)
            if self.has_template
            else self._continuation(prompt_ids[-4:], completion_ids)
        )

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

    def decode(self, ids: Ids) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def stop_ids(self, model: Any) -> list[int]:
        """Every id that ends a completion: the tokenizer's, the model's, and the template's end of turn."""
        stops = set()
        for source in (self.tokenizer, model.config.get_text_config(), model.generation_config):
            given = getattr(source, "eos_token_id", None)
            stops.update(given if isinstance(given, list) else [] if given is None else [given])
        if end_of_turn := self._control_pattern.match(self._closing.lstrip()):
            stops.add(self.tokenizer.convert_tokens_to_ids(end_of_turn[0]))
        return sorted(stops)

    def _render(
        self, prompt: Prompt, completion: Completion | None, variables: Variables | None = None
    ) -> Ids:
        answer = [] if completion is None else as_messages(completion, "assistant")
        if isinstance(prompt, str) and self._opening and prompt.startswith(self._opening):
            completions = (self._mark(turn["content"]) + self._closing for turn in answer)
            return self._encode_marked(prompt + "".join(completions))
        messages = as_messages(prompt)
        if self.chat.system is not None and not any(turn["role"] == "system" for turn in messages):
            messages = [*as_messages(self.chat.system, "system"), *messages]
        if not self.has_template:
            return self._encode_bare(_bare_text(messages, answer))
        marked = [turn | {"content": self._mark(turn["content"])} for turn in messages + answer]
        return self._encode_marked(self._apply_template(marked, completion is None, variables))

    @cached_property
    def _example_chat(self) -> str:
        turns = as_messages("Hi") + as_messages(MARK, "assistant")
        return self._apply_template(turns, False) if self.has_template else ""

    @property
    def _opening(self) -> str | None:
        """The control token that starts a rendered chat. A string that opens with it is not wrapped."""
        found = self._control_pattern.match(self._example_chat)
        return found[0] if found else None

    @property
    def _closing(self) -> str:
        """What the template writes after a completion."""
        return self._example_chat.rpartition(MARK)[2]

    def _apply_template(
        self, messages: list[Message], add_generation_prompt: bool, variables: Variables | None = None
    ) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self.chat.kwargs | (variables or {}),
            )
        except TemplateError as error:
            roles = ", ".join(turn["role"] for turn in messages)
            raise UserError(
                f"The chat template failed on a dialogue with the roles {roles}: {error}"
            ) from error

    def _mark(self, text: str) -> str:
        """Each control token's text, and the mark itself, becomes a number between two marks."""
        text = text.replace(MARK, f"{MARK}{len(self._controls)}{MARK}")
        return self._control_pattern.sub(lambda found: f"{MARK}{self._controls.index(found[0])}{MARK}", text)

    def _encode_marked(self, text: str) -> Ids:
        """The template's control tokens become their ids. Marked ones, from a message, stay text."""
        encode: Callable[..., Ids] = self.tokenizer.encode
        if MARK not in text:
            return encode(text, add_special_tokens=False, verbose=False)
        ids: Ids = []
        for index, part in enumerate(self._control_pattern.split(text)):
            is_text = index % 2 == 0
            part = re.sub(rf"{MARK}(\d+){MARK}", lambda found: [*self._controls, MARK][int(found[1])], part)
            ids += encode(part, add_special_tokens=False, split_special_tokens=is_text, verbose=False)
        return ids

    def _encode_bare(self, text: str) -> Ids:
        ids = self.tokenizer.encode(text, split_special_tokens=True, verbose=False)
        start = self.tokenizer.bos_token_id
        return ids or [self.tokenizer.eos_token_id if start is None else start]


def _bare_text(prompt: list[Message], answer: list[Message]) -> str:
    """A lone user turn is continued as it stands. A dialogue becomes a transcript."""
    if [turn["role"] for turn in prompt if turn["role"] != "system"] == ["user"] and len(answer) <= 1:
        return "\n\n".join(turn["content"] for turn in prompt) + "".join(turn["content"] for turn in answer)
    turns = [f"{turn['role'].capitalize()}: {turn['content'].removeprefix(' ')}" for turn in prompt + answer]
    return "\n\n".join(turns if answer else [*turns, "Assistant:"])


def _without_old_turns(prompt: Prompt) -> Iterator[Prompt]:
    """The prompt, then ever shorter ones. Each keeps the system turn, and opens with a user's."""
    yield prompt
    if not isinstance(prompt, str):
        user_turns = [at for at, turn in enumerate(prompt) if turn["role"] == "user"]
        for start in user_turns[1:]:
            yield [turn for turn in prompt[:start] if turn["role"] == "system"] + prompt[start:]
