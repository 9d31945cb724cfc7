"""Where a record keeps its prompt."""

import re

from rlhf.data.record import KNOWN_COLUMNS, Record
from rlhf.data.rows import Message, Prompt, as_messages

PROMPT_COLUMNS = ("prompt", "messages", "question", "instruction", "conversations")
# Two words, or a script that has no spaces.
_WORDS = re.compile(r"\S +\S|[^\x00-\x7f]{4}")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def given_prompt(record: Record) -> Prompt | None:
    name = record.first_of(*PROMPT_COLUMNS)
    if name is None:
        is_openai = isinstance(record.cells.get("input"), dict)
        return record.text_or_messages("input") if is_openai else None
    prompt = record.text_or_messages(name)
    if name == "instruction" and record.cells.get("input"):
        return f"{prompt}\n\n{record['input']}"
    return prompt


def optional_prompt(record: Record, given: Prompt | None) -> Prompt:
    """A row may have no prompt, but one under an unknown name must not be lost in silence."""
    if given is None and not record.prompt_is_settled:
        for name, cell in record.cells.items():
            is_text = isinstance(cell, list | dict) or (isinstance(cell, str) and _WORDS.search(cell))
            if is_text and (name == "input" or name not in KNOWN_COLUMNS):
                raise record.fault(
                    f"there is no `prompt`, and `{name}` might be it. "
                    f"Set data.columns to {{prompt: {name}}}, or to {{prompt: null}} if there is none"
                )
    return completed(given or "", record)


def completed(prompt: Prompt, record: Record) -> Prompt:
    """With a transcript turned into messages, and the row's system turn in front."""
    if isinstance(prompt, str) and is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:"):
        prompt = parse_transcript(prompt)[:-1]
    if record.cells.get("system") and as_messages(prompt)[0]["role"] != "system":
        prompt = as_messages(record.text_or_messages("system"), "system") + as_messages(prompt)
    return prompt


def is_transcript(text: Prompt) -> bool:
    return isinstance(text, str) and text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def parse_transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[who], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]
