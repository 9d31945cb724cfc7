"""A row's prompt, from all the columns that belong to it. None of them is dropped in silence."""

import re
from typing import Any

from rlhf.data.cells import parsed
from rlhf.data.conversions import Conversion, converted
from rlhf.data.record import KNOWN_COLUMNS, PROMPT_COLUMNS, SYSTEM_COLUMNS, Record
from rlhf.data.rows import Message, Prompt, as_messages

CONTEXT_COLUMNS = ("context", "passage")
# Text under these names is often part of the prompt, and often meant only for a reward function.
AMBIGUOUS_COLUMNS = (
    *("question", "instruction", "instructions", "input", "query", "contexts", "passages"),
    *("document", "documents", "article", "paragraph", "story", "background", "choices", "options"),
    *("sql_context", "schema", "table", "source_text", "transcript", "dialogue", "text"),
    *(stem + mark for stem in ("", "option_", "choice_") for mark in "abcde"),
    *(stem + mark for stem in ("option", "choice", "option_", "choice_") for mark in "12345"),
    *("opa", "opb", "opc", "opd"),
)
_BESIDE_PROMPT = frozenset(["history", *SYSTEM_COLUMNS, *AMBIGUOUS_COLUMNS])
# Two words, or a script that has no spaces.
_WORDS = re.compile(r"\S +\S|[^\x00-\x7f]{4}")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def given_prompt(record: Record) -> Prompt | None:
    """What the prompt's main column holds."""
    name = record.first_of(*PROMPT_COLUMNS)
    if name is None:
        is_openai = isinstance(record.cells.get("input"), dict)
        return record.text_or_messages("input") if is_openai else None
    prompt = record.text_or_messages(name)
    if name == "instruction" and record.cells.get("input") and isinstance(prompt, str):
        return f"{prompt}\n\n{record['input']}"
    return prompt


def optional_prompt(record: Record, given: Prompt | None) -> Prompt:
    """A row may have no prompt, but one under an unknown name must not be lost."""
    if given is None and record.strict and "prompt" not in record.columns:
        for name in record.unused_columns():
            cell = record.cells.get(name)
            is_text = isinstance(cell, list | dict) or (isinstance(cell, str) and _WORDS.search(cell))
            if is_text and (name == "input" or name not in KNOWN_COLUMNS):
                raise record.fault(
                    f"there is no `prompt`, and `{name}` might be it. "
                    f"Set data.columns to {{prompt: {name}}}, or to {{prompt: null}} if there is none"
                )
    return completed(given or "", record)


def completed(prompt: Prompt, record: Record) -> Prompt:
    """With a transcript as messages, and with the row's context, earlier turns and system turn."""
    prompt = with_context(prompt, record)
    if _BESIDE_PROMPT.isdisjoint(record.cells):
        return prompt
    if record.filled("history"):
        with record.optional("history"):
            if earlier := _history(record):
                converted(Conversion.HISTORY)
                prompt = earlier + as_messages(prompt)
    for name in record.filled(*SYSTEM_COLUMNS):
        with record.optional(name):
            prompt = _with_system(prompt, name, record)
    for name in record.filled(*AMBIGUOUS_COLUMNS) if record.strict else ():
        if name in record.unused_columns():
            _check_left_out(name, prompt, record)
    return prompt


def _with_system(prompt: Prompt, name: str, record: Record) -> Prompt:
    cell = record[name]
    if isinstance(cell, list) and not any(_are_messages([parsed(part, record.where)]) for part in cell):
        cell = {"content": cell}  # Anthropic's blocks of text.
    is_turn = isinstance(cell, dict) and "messages" not in cell
    system = as_messages(
        record.as_text_or_messages(cell | {"role": "system"} if is_turn else cell, name), "system"
    )
    if as_messages(prompt)[0]["role"] != "system":
        if name != "system":
            converted(Conversion.SYSTEM)
        return system + as_messages(prompt)
    if not _holds(prompt, system[0]["content"]):
        raise record.fault(
            f"`{name}` differs from the row's other system turn. "
            f"Set data.columns to {{{name}: null}} to ignore it"
        )
    return prompt


def with_context(prompt: Prompt, record: Record) -> Prompt:
    """Text follows the first user turn, after a blank line. Messages come before the prompt."""
    if isinstance(prompt, str) and is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:"):
        prompt = parse_transcript(prompt)[:-1]
    for name in record.filled(*CONTEXT_COLUMNS):
        with record.optional(name):
            if (longer := _joined(prompt, name, record)) != prompt:
                converted(Conversion.CONTEXT)
                prompt = longer
    return prompt


def _joined(prompt: Prompt, name: str, record: Record) -> Prompt:
    if isinstance(cell := record.cells[name], int | float):
        return prompt
    if not (isinstance(cell, str) or _are_strings(cell) or _are_messages(cell)):
        raise record.fault(
            f"`{name}` seems to belong to the prompt, but is neither text nor messages. Name the text in "
            f"it, as in data.columns: {{context: {name}.text}}, or ignore it with {{{name}: null}}"
        )
    context = record.as_text_or_messages(
        "\n\n".join(record[name]) if _are_strings(cell) else record[name], name
    )
    if not prompt:
        return context
    if isinstance(context, str):
        return prompt if _holds(prompt, context) else _appended(prompt, context)
    turns = as_messages(prompt)
    is_repeated = turns[: len(context)] == context or context[-len(turns) :] == turns
    return max(turns, context, key=len) if is_repeated else context + turns


def _appended(prompt: Prompt, text: str) -> Prompt:
    if isinstance(prompt, str):
        return f"{prompt}\n\n{text}"
    index = next((index for index, turn in enumerate(prompt) if turn["role"] == "user"), 0)
    turn = prompt[index] | {"content": f"{prompt[index]['content']}\n\n{text}"}
    return [*prompt[:index], turn, *prompt[index + 1 :]]


def _history(record: Record) -> list[Message]:
    """Alpaca's pairs of a user turn and an assistant turn, or messages."""
    if not (history := record.structure("history")):
        return []
    if isinstance(history, list) and all(_are_strings(pair) and len(pair) == 2 for pair in history):
        history = alternating(*zip(*history, strict=True))
    if not _are_messages(history):
        raise record.fault(
            "`history` must hold earlier turns, as messages or as pairs of texts. Add it to the prompt with "
            "data.columns: {context: history}, or ignore it with {history: null}"
        )
    return as_messages(record.as_text_or_messages(history, "history"))


def _check_left_out(name: str, prompt: Prompt, record: Record) -> None:
    """Asks about a column that may belong to the prompt, unless the prompt repeats it."""
    if "prompt" in record.columns or not prompt:
        return
    cell, added = record.cells[name], f"[context, {name}]" if record.has_column("context") else name
    is_letter = len(name) == 1 and not {"a", "b", "c"} <= record.cells.keys()
    # Alpaca's `text` is the whole example again, in a template.
    last = as_messages(prompt)[-1]["content"].split("\n\n")[0]
    if is_letter or (name == "text" and isinstance(cell, str) and _holds(cell, last)):
        return
    if not (_holds(prompt, *_strings(cell)) or _holds(prompt, *_strings(parsed(cell, record.where)))):
        raise record.fault(
            f"`{name}` might belong to the prompt, which does not hold its text. Set data.columns to "
            f"{{context: {added}}} to add it, or to {{{name}: null}} to leave it out"
        )


def _holds(prompt: Prompt, *texts: str) -> bool:
    """Apart from spacing."""
    whole = " ".join(" ".join(turn["content"] for turn in as_messages(prompt)).split())
    return all(" ".join(text.split()) in whole for text in texts)


def _strings(cell: Any) -> list[str]:
    if isinstance(cell, dict | list):
        return [
            text for item in (cell.values() if isinstance(cell, dict) else cell) for text in _strings(item)
        ]
    return [cell] if isinstance(cell, str) else []


def _are_strings(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(item, str) for item in cell)


def _are_messages(cell: Any) -> bool:
    return isinstance(cell, list) and all(
        isinstance(turn, dict) and {"role", "from"} & turn.keys() for turn in cell
    )


def alternating(questions: Any, answers: Any) -> list[Message]:
    """A dialogue from its user turns and its assistant turns."""
    return [
        {"role": role, "content": text or ""}
        for texts in zip(questions, answers, strict=True)
        for role, text in zip(("user", "assistant"), texts, strict=True)
    ]


def is_transcript(text: Prompt) -> bool:
    return isinstance(text, str) and text.lstrip().startswith("Human:") and "\n\nAssistant:" in text


def parse_transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[who], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]
