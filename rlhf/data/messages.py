"""Messages and tool lists in the standard form of `transformers`, from the forms that exports have."""

import json
import re
from typing import Any

from rlhf.data.cells import is_blank, parsed, plain_name
from rlhf.data.conversions import Conversion, converted
from rlhf.data.rows import Message
from rlhf.errors import UserError
from rlhf.recipe.data import plain_vote

_CALL = "function_call"
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
    _CALL: (_CALL, "tool_call"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_SHAREGPT_ROLES = ("human", "gpt", "bot")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "parts", "text", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_CALL_KEYS = ("tool_calls", "function_call", "function_calls")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss_mask", "loss", "train", "training")
TOOL_KEYS = ("tools", "functions")
_MEDIA_KEYS = ("image", "images", "audio", "video")
_KEYS = {*_ROLE_KEYS, *_CONTENT_KEYS, *_REASONING_KEYS, *_CALL_KEYS, *_WEIGHT_KEYS, *TOOL_KEYS}
_KEYS |= {"name", "tool_call_id"}
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


class MessageReader:
    """Converts the messages of one row, and keeps what they say beside their text."""

    def __init__(self, where: str, strict: bool = True) -> None:
        """Without `strict`, an unknown role is left to the template, and odd weights and media go unused."""
        self.where, self._strict = where, strict
        self.tools: Any = None
        """A tool list that a message carried."""
        self.unused: set[str] = set()
        """Keys of messages that have no meaning here."""
        self._skipped: dict[int, Message] = {}
        self._column = ""

    def is_target(self, message: Message) -> bool:
        """Whether SFT trains on it: an assistant turn that was not given a weight of 0."""
        if id(message) in self._skipped:
            converted(Conversion.ZERO_WEIGHT)
            return False
        return message["role"] == "assistant"

    def messages(self, turns: list[dict[str, Any]], column: str) -> list[Message]:
        self._column = column
        found: list[Message] = []
        for turn in turns:
            # Arrow gives every message the keys of all the others, as nulls.
            self._add({plain_name(key): value for key, value in turn.items() if value is not None}, found)
        return found

    def _fault(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem.replace('COLUMN', f'`{self._column}`', 1)}.")

    def _add(self, turn: dict[str, Any], found: list[Message]) -> None:
        given = _first(turn, *_ROLE_KEYS)
        if not isinstance(given, str):
            raise self._fault("each message in COLUMN must have a role, and text as its content")
        if (role := _ROLES.get(plain_name(given), None if self._strict else given)) is None:
            raise self._fault(
                f"COLUMN has the role {given[:40]!r}, which has no known meaning. "
                "Rename it to system, user, assistant or tool"
            )
        if role != given and not ("from" in turn and given in _SHAREGPT_ROLES):
            converted(Conversion.ROLES)
        if role == "tool" and (texts := _unwrapped_results(_first(turn, *_CONTENT_KEYS))):
            converted(Conversion.TOOL_CALLS)
            for result in texts:
                self._add(
                    {key: turn[key] for key in turn if key not in _CONTENT_KEYS} | {"content": result}, found
                )
            return
        if isinstance(turn.get("label"), bool):  # A thumb on one turn.
            turn = {"weight": turn["label"]} | {key: turn[key] for key in turn if key != "label"}
        if len(turn) == 2 and role != _CALL and isinstance(turn.get("content"), str):
            found.append({"role": role, "content": turn["content"]})
            return
        if self._strict and any(turn.get(key) for key in _MEDIA_KEYS):
            raise self._fault("COLUMN has a part that is not text, and only text can be trained on")
        self.unused.update(f"{self._column}.{key}" for key in turn.keys() - _KEYS if not is_blank(turn[key]))
        self.tools = _first(turn, *TOOL_KEYS) or self.tools

        results, message = self._message(turn, role)
        found += results
        if message is None:
            return
        if role == _CALL and found and found[-1]["role"] == "assistant" and message.keys() == _ONLY_CALLS:
            calls, message = message["tool_calls"], found[-1]  # They were written in that same turn.
            message["tool_calls"] = message.get("tool_calls", []) + calls
        else:
            found.append(message)
        if message["role"] == "assistant" and not is_blank(weight := _first(turn, *_WEIGHT_KEYS)):
            if plain_vote(weight) in ("0", "false"):
                self._skipped[id(message)] = message
            elif plain_vote(weight) not in ("1", "true"):
                if self._strict:
                    raise self._fault(f"a turn in COLUMN has the weight {weight!r}, which must be 0 or 1")
                self.unused.add(f"{self._column}.weight")

    def _message(self, turn: dict[str, Any], role: str) -> tuple[list[Message], Message | None]:
        """The tool results that the turn holds as parts, and the turn itself if it holds anything else."""
        content = _first(turn, *_CONTENT_KEYS)
        parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "call": [], "result": []}
        if (reasoning := _first(turn, *_REASONING_KEYS)) and not isinstance(reasoning, bool):
            parts["reasoning"].append(self._text(reasoning))
        if calls := _first(turn, *_CALL_KEYS):
            parts["call"] += self._calls(calls)
        if role == _CALL and content:
            if isinstance(content, str) and (thought := _THINK_BLOCK.match(content)):
                parts["reasoning"].append(thought[1].strip())
                content = content[thought.end() :]
            parts["call"] += self._calls(content)
        elif role == "tool" and content is not None and not _has_parts(content):
            parts["text"].append(_as_text(content))
        elif isinstance(content, str | list | dict):
            for part in content if isinstance(content, list) else [content]:
                kind, values = self._part(part)
                parts[kind] += values
        elif content is not None or not any(parts.values()):
            raise self._fault("each message in COLUMN must have a role, and text as its content")

        message: Message = {"role": "assistant" if role == _CALL else role, "content": "".join(parts["text"])}
        if reasoning := "\n\n".join(dict.fromkeys(filter(None, parts["reasoning"]))):
            if reasoning != turn.get("reasoning_content"):
                converted(Conversion.REASONING)
            message["reasoning_content"] = reasoning
        if parts["call"]:
            # Some exports give each call both as a part and under `tool_calls`.
            half = len(parts["call"]) // 2
            functions = [call["function"] for call in parts["call"]]
            is_doubled = calls and len(self._calls(calls)) == half and functions[:half] == functions[half:]
            message["tool_calls"] = parts["call"][:half] if is_doubled else parts["call"]
            if message["tool_calls"] != turn.get("tool_calls"):
                converted(Conversion.TOOL_CALLS)
        if len(message) > 2 and message["role"] != "assistant":
            raise self._fault(
                f"a {role} turn in COLUMN has reasoning or tool calls, as only an assistant's can"
            )
        if parts["result"] and len(message) == 2 and not message["content"]:
            return parts["result"], None
        return parts["result"], message | {
            key: str(turn[key]) for key in ("tool_call_id", "name") if turn.get(key)
        }

    def _part(self, part: Any) -> tuple[str, list[Any]]:
        """A part's kind, and what it holds. Gemini's parts have no type, and are told by their keys."""
        if isinstance(part, str):
            return "text", [part]
        part = (
            {key: value for key, value in part.items() if value is not None} if isinstance(part, dict) else {}
        )
        kind = part.get("type", "text")
        if call := _first(part, "functionCall", "function_call"):
            return "call", self._calls(call)
        if isinstance(result := _first(part, "functionResponse", "function_response"), dict):
            return "result", [_result(result.get("response", ""), name=result.get("name"))]
        if kind in ("tool_call", "tool_use", "function_call"):
            return "call", self._calls(_first(part, "value", "tool_call", "text") or part)
        if kind == "tool_result":
            content = part.get("content", "")
            text = self._text(content) if _has_parts(content) else content
            return "result", [_result(text, tool_call_id=_first(part, "tool_use_id", "tool_call_id"))]
        text = _first(part, "text", "value", "content", *_REASONING_KEYS[:3], "refusal")
        if kind in _REASONING_KEYS and text is not None:
            return "reasoning", [self._text(text)]
        if kind in ("text", "input_text", "output_text", "refusal") and isinstance(text, str):
            return "reasoning" if part.get("thought") is True else "text", [text]
        raise self._fault("COLUMN has a part that is not text, and only text can be trained on")

    def _text(self, content: Any) -> str:
        parts = [self._part(part) for part in (content if isinstance(content, list) else [content])]
        if any(kind != "text" for kind, _ in parts):
            raise self._fault("COLUMN has a part that is not text where text is expected")
        return "".join(texts[0] for _, texts in parts)

    def _calls(self, given: Any) -> list[dict[str, Any]]:
        given, calls = parsed(given, self.where), []
        for call in given if isinstance(given, list) else [given]:
            call = parsed(call, self.where)
            function = parsed(call.get("function") or call, self.where) if isinstance(call, dict) else None
            if not (isinstance(function, dict) and isinstance(name := function.get("name"), str)):
                raise self._fault("a tool call in COLUMN must be a JSON object with a name and arguments")
            arguments = _first(function, "arguments", "args", "parameters", "input")
            if isinstance(arguments, str) and arguments.startswith('"'):  # It was encoded twice.
                arguments = parsed(f"[{arguments}]", self.where)[0]
            arguments = {} if is_blank(arguments) else parsed(arguments, self.where)
            if not isinstance(arguments, dict):
                raise self._fault(f"in COLUMN, the arguments of the tool call {name} are not a JSON object")
            identifier = _first(call, "id", "call_id")
            standard = {"type": "function", "function": {"name": name, "arguments": arguments}}
            calls.append(standard | ({"id": str(identifier)} if identifier else {}))
        return calls

    def tool_list(self, given: Any, column: str) -> list[dict[str, Any]]:
        """Each tool as {"type": "function", "function": its JSON schema}."""
        given, tools = parsed(given, self.where), []
        for item in given if isinstance(given, list) else [given]:
            item = parsed(item, self.where)
            declared = isinstance(item, dict) and _first(
                item, "functionDeclarations", "function_declarations"
            )
            for tool in declared if isinstance(declared, list) else [item]:
                function = (
                    parsed(tool.get("function") or tool, self.where) if isinstance(tool, dict) else None
                )
                if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                    raise UserError(
                        f"{self.where}: `{column}` must be a list of tools, each a JSON schema with a name. "
                        f"If it is something else, set data.columns to {{{column}: null}}."
                    )
                schema = {
                    "parameters" if key == "input_schema" else key: value
                    for key, value in function.items()
                    if key != "type" and value is not None
                }
                if "parameters" in schema:
                    schema["parameters"] = _without_nulls(parsed(schema["parameters"], self.where))
                tools.append({"type": "function", "function": schema})
        return tools


_ONLY_CALLS = {"role", "content", "tool_calls"}


def _first(mapping: dict[str, Any], *keys: str) -> Any:
    """The first value that is not empty, or else an empty one, or else None."""
    values = [mapping[key] for key in keys if mapping.get(key) is not None]
    return next(filter(None, values), values[0] if values else None)


def _has_parts(content: Any) -> bool:
    """Whether a tool's result is a list of typed parts, rather than data that it returned."""
    kinds = ("text", "input_text", "output_text", "tool_result", "image", "image_url")
    return (
        isinstance(content, list)
        and bool(content)
        and all(
            isinstance(part, dict)
            and (part.get("type") in kinds or part.get("functionResponse") or part.get("function_response"))
            for part in content
        )
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _result(content: Any, **keys: Any) -> Message:
    return {"role": "tool", "content": _as_text(content)} | {
        key: str(value) for key, value in keys.items() if value
    }


def _without_nulls(schema: Any) -> Any:
    """A file that has been through Arrow gives every tool the parameters of all the others, as nulls."""
    if isinstance(schema, list):
        return list(map(_without_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_nulls(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }


def _unwrapped_results(content: Any) -> list[str]:
    """Hermes' files hold results in tags that the chat template adds again. Empty for anything else."""
    if not isinstance(content, str):
        return []
    *blocks, rest = (block.strip() for block in content.split("</tool_response>"))
    if rest or not all(block.startswith("<tool_response>") for block in blocks):
        return []
    return [block.removeprefix("<tool_response>").strip() for block in blocks]
