"""Short hashes of a manifest's data, which tell whether two items say the same."""

import json
from typing import Any, NamedTuple

import xxhash

from ..failures import Problem

Item = dict[str, Any]


class Entry(NamedTuple):
    """An item, or with ``problem`` a line that is not one."""

    line: int
    item: Item
    problem: Problem | None = None

    @property
    def label(self) -> str:
        """The cut's id, or the recording's in a feature set."""
        return str(self.item.get("id") or self.item.get("recording_id") or "")


def digest(node: object, ignored: tuple[str, ...] = ()) -> str:
    """The same for the same data, whatever the order of its fields. Journals store it, so it must never change."""
    text = json.dumps(_without_fields(node, ignored), sort_keys=True, default=repr)
    return xxhash.xxh3_64_hexdigest(text.encode())


def _without_fields(node: Any, fields: tuple[str, ...]) -> Any:
    if type(node) is dict:
        return {str(name): _without_fields(value, fields) for name, value in node.items() if name not in fields}
    if type(node) is list:
        return [_without_fields(each, fields) for each in node]
    return int(node) if type(node) is float and node.is_integer() else node  # tools spell 0 and 0.0 as they like


def name_line(path: str, line: int, label: str = "") -> str:
    """How a message starts when it is about one line of a manifest."""
    return f"{path}, line {line}" + (f", cut {label!r}" if label else "")
