"""The items of a manifest: how they are held, compared, and named in a message."""

import json
from typing import Any, NamedTuple

import xxhash

from ..failures import Problem

#: A cut, a recording or a set of features, as the plain data that its manifest holds.
Item = dict[str, Any]
#: A function that gives one text for plain data, whatever the order of its fields. Journals store hashes of that.
sorted_json = json.JSONEncoder(sort_keys=True, default=repr).encode


class Entry(NamedTuple):
    """An item with its line in the manifest. With a ``problem``, it is a line that holds no usable item."""

    line: int
    item: Item
    problem: Problem | None = None

    @property
    def label(self) -> str:
        """The cut's id, or the recording's in a feature set. It is empty if there is neither."""
        return str(self.item.get("id") or self.item.get("recording_id") or "")


def name_line(path: str, line: int, label: str = "") -> str:
    """Returns the start of a message about one line of a manifest."""
    place = f"{path}, line {line}"
    return f"{place}, cut {label!r}" if label else place


def digest(node: object, ignored: tuple[str, ...] = ()) -> str:
    """Returns a short hash of plain data, without the ``ignored`` fields at any depth.

    It is the same for the same data, whatever the order of its fields. Journals store it, so it must never change.
    """
    return xxhash.xxh3_64_hexdigest(sorted_json(_normalized(node, ignored)).encode())


def _normalized(node: Any, fields: tuple[str, ...]) -> Any:
    """Returns the data without these fields, and with one spelling for each whole number."""
    if type(node) is dict:
        return {str(name): _normalized(value, fields) for name, value in node.items() if name not in fields}
    if type(node) is list:
        return [_normalized(each, fields) for each in node]
    if type(node) is float and node.is_integer():
        return int(node)  # tools spell 0 and 0.0 as they like
    return node
