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
    given, spelled = given_prompt(record), {name.lower(): name for name in record.cells}
    column = next((spelled[name] for name in REPLY_COLUMNS if name in spelled), None)
    if (judgement := find_judgement(record)) is not None:
        return _best_reply(_judged(record, given, judgement))
    if name := record.first_of("messages", "conversations"):
        turns = as_messages(completed(record.text_or_messages(name), record))
        if column is None or turns[-1]["role"] == "assistant":
            answers = [at for at in range(1, len(turns)) if turns[at]["role"] == "assistant"]
            return [ReplyRow(turns[:at], [_as_reply([turns[at]])], record.where) for at in reversed(answers)]
    if column is not None:
        reply = record.text_or_messages(column)
        return [_last_turn(optional_prompt(record, given), reply, record.where)]
    if given is None and isinstance(text := record.cells.get(spelled.get("text", "text")), str):
        return [ReplyRow("", [text], record.where, is_document=True)]
    raise record.lacks("completion")


def _best_reply(row: ReplyRow) -> list[ReplyRow]:
    """Nothing where all tie, or where the scores contradict the choice: either reply may then be bad."""
    best = row.ranks.index(min(row.ranks))
    if max(row.ranks) == min(row.ranks) or (row.scores and row.scores[best] < max(row.scores)):
        return []
    return [_last_turn(row.prompt, row.replies[best], row.where)]


def _last_turn(prompt: Prompt, reply: Reply, where: str) -> ReplyRow:
    """Turns before the last join the prompt, since they are not all the model's to write."""
    *between, last = as_messages(reply, "assistant")
    return ReplyRow(as_messages(prompt) + between if between else prompt, [_as_reply([last])], where)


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
