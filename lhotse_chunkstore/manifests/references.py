"""Finds the stored arrays that a manifest item refers to, at any depth."""

import math
from typing import Any

from .reading import Item


def references(item: Item) -> list[Item]:
    """The dicts with storage fields, in order, to be changed in place.

    In-memory data and Shar placeholders name no file, and are left out.
    """
    found: dict[int, Item] = {}
    seen: set[int] = set()  # YAML can share a node, or hold one inside itself
    stack: list[Any] = [item]
    while stack:
        node = stack.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if type(node) is dict:
            kind = node.get("storage_type")
            located = "storage_key" in node or "storage_path" in node
            if isinstance(kind, str) and located and "memory" not in kind and kind != "shar":
                found[id(node)] = node
            node = node.values()
        stack += [child for child in reversed(node) if type(child) in (dict, list)]
    return list(found.values())


def incomplete(reference: Item) -> str:
    """What is wrong with the storage fields, if anything."""
    for field in ("storage_path", "storage_key"):
        value = reference.get(field)
        if not isinstance(value, str) or "\0" in value or value.encode(errors="replace").decode() != value:
            return f"its {field} is {repr(value)[:80]}, which is not usable text. Mend the line"
    return ""


def _declared_shape(reference: Item) -> list[int]:
    shape = reference.get("shape") or [reference.get("num_frames"), reference.get("num_features")]
    valid = isinstance(shape, list) and all(isinstance(length, int) and length >= 0 for length in shape)
    return shape if valid else []


def declared_rows(reference: Item) -> int | None:
    """The length of axis 0, if the manifest gives one."""
    return next(iter(_declared_shape(reference)), None)


def declared_values(reference: Item) -> int:
    """How many values the manifest says the array has, or 1."""
    return min(math.prod(_declared_shape(reference)), 1 << 60)
