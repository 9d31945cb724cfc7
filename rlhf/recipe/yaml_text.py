"""YAML as people type it: `5e-5` is a number, and a repeated key or an endless value is an error."""

import re
from typing import Any

import yaml

MAX_DEPTH = 40
MAX_VALUES_BY_ALIAS = 100_000


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._depth, self._values_by_alias = 0, 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}
        """For each finished node, its number of values and its height, with every alias written out."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        if self._depth > MAX_DEPTH:
            raise _fault(f"it is nested more than {MAX_DEPTH} levels deep", event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            items = node.value if isinstance(node, yaml.CollectionNode) else []
            children = (
                [part for pair in items for part in pair] if isinstance(node, yaml.MappingNode) else items
            )
            inner = [self._extents[child] for child in children]
            values = 1 + len(node.value) // 100 + sum(values for values, _ in inner)  # Long text counts too.
            self._extents[node] = values, 1 + max((height for _, height in inner), default=0)
            return node
        if node not in self._extents:
            raise _fault(f"the alias *{event.anchor} is inside what it stands for", event.start_mark)
        values, height = self._extents[node]
        self._values_by_alias += values
        if self._values_by_alias > MAX_VALUES_BY_ALIAS or self._depth + height > MAX_DEPTH:
            raise _fault(f"with the alias *{event.anchor} it grows too large", event.start_mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, OverflowError) as error:  # As for 2026-02-30.
            problem = f"this value cannot be read ({error}). Quote it if it is text"
            raise _fault(problem, node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _fault(f"{key.value} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _fault(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where)


class _Dumper(yaml.SafeDumper):
    pass


# PyYAML follows YAML 1.1, where an exponent needs a dot before it and a sign.
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )


def parse_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
