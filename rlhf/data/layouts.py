"""From a record to a row: a prompt, or a prompt with replies."""

from rlhf.data.judgements import Judgement, find_judgement
from rlhf.data.prompts import completed, given_prompt, is_transcript, optional_prompt, parse_transcript
from rlhf.data.record import Record
from rlhf.data.rows import Message, Prompt, PromptRow, Reply, ReplyRow, as_messages

REPLY_COLUMNS = ("completion", "response", "output", "answer")


def prompt_row(record: Record) -> PromptRow:
    text = given_prompt(record)
    # Whole dialogues hold their own prompt. Beside a given one, replies and votes are just columns.
    if (text is None or _has_dialogues(record)) and (judgement := find_judgement(record)):
        prompt = _judged(record, text, judgement).prompt
    else:
        prompt = completed(text or "", record) if text is not None else ""
    if not prompt and text is None:
        raise record.lacks("prompt")
    if not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]  # The policy writes that turn.
    return PromptRow(prompt, record.where, record.other_columns(), text if isinstance(text, str) else None)


def _has_dialogues(record: Record) -> bool:
    return isinstance(record.cells.get("chosen"), list) and "rejected" in record.cells


def judged_row(record: Record) -> ReplyRow:
    if (judgement := find_judgement(record)) is None:
        raise record.lacks("chosen")
    return _judged(record, given_prompt(record), judgement)


def scored_row(record: Record) -> ReplyRow:
    """Judged replies, or a prompt with one completion."""
    if (judgement := find_judgement(record)) is not None:
        return _judged(record, given_prompt(record), judgement)
    completion = _as_reply(as_messages(record.text_or_messages("completion"), "assistant"))
    return ReplyRow(optional_prompt(record, given_prompt(record)), [completion], record.where)


def example_rows(record: Record) -> list[ReplyRow]:
    """Replies to learn, each with its prompt. A dialogue gives each assistant turn, the last first."""
    given = given_prompt(record)
    if (judgement := find_judgement(record)) is not None:
        row = _judged(record, given, judgement)
        prompt, reply = row.prompt, row.replies[row.ranks.index(min(row.ranks))]
    elif isinstance(given, list) and given[-1]["role"] == "assistant":
        turns = as_messages(completed(given, record))
        return [
            ReplyRow(turns[:at], [_as_reply([turns[at]])], record.where)
            for at in reversed(range(1, len(turns)))
            if turns[at]["role"] == "assistant"
        ]
    elif name := record.first_of(*REPLY_COLUMNS):
        reply = _as_reply(as_messages(record.text_or_messages(name), "assistant"))
        prompt = optional_prompt(record, given)
    elif given is None and record.first_of("text"):
        prompt, reply = "", record.text_or_messages("text")
    else:
        raise record.lacks("completion")
    last = as_messages(reply, "assistant")
    if len(last) > 1:  # The turns between are not all the model's to write.
        prompt, reply = as_messages(prompt) + last[:-1], _as_reply(last[-1:])
    return [ReplyRow(prompt, [reply], record.where)]


def _judged(record: Record, given: Prompt | None, judgement: Judgement) -> ReplyRow:
    sides = judgement.sides
    if given is None and all(map(is_transcript, sides)):
        sides = [parse_transcript(str(side)) for side in sides]
    dialogues = [as_messages(side, "assistant") for side in sides]
    if all(turns[0]["role"] == "assistant" for turns in dialogues):
        prompt, shared = optional_prompt(record, given), 0
    else:
        shared = _shared_turns(dialogues)
        if shared == 0:
            raise record.fault("the dialogues differ from their first turn, so they have no prompt in common")
        prompt = completed(dialogues[0][:shared], record)
    replies = [_as_reply(turns[shared:]) for turns in dialogues]
    return ReplyRow(prompt, replies, record.where, judgement.ranks, judgement.scores)


def _shared_turns(dialogues: list[list[Message]]) -> int:
    """How many opening turns all have in common. Each keeps at least one of its own."""
    first, most = dialogues[0], min(map(len, dialogues)) - 1
    return next((at for at in range(most) if any(turns[at] != first[at] for turns in dialogues)), most)


def _as_reply(turns: list[Message]) -> Reply:
    is_plain = len(turns) == 1 and turns[0]["role"] == "assistant" and len(turns[0]) == 2
    return turns[0]["content"] if is_plain else turns
