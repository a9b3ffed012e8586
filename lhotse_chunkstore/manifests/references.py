"""Finds the stored arrays that a manifest item refers to, at any depth, and what the item says of them."""

import json
import math
from collections.abc import Iterator
from typing import Any

import xxhash

from .. import storage_types
from ..codec.layout import MAX_AXES
from .reading import Item

STORAGE_FIELDS = ("storage_type", "storage_path", "storage_key")


def stored_things(item: Item) -> Iterator[tuple[Item, Item]]:
    """Each dict with storage fields, in order and to be changed in place, with the dict that describes it.

    The two differ for a TemporalArray. In-memory data names no file, and is left out.
    """
    seen: set[int] = set()  # YAML can share a node
    stack: list[tuple[Any, Any]] = [(item, item)]
    while stack:
        node, parent = stack.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        children = node
        if type(node) is dict:
            if ("storage_key" in node or "storage_path" in node) and _names_a_file(node):
                wrapped = type(parent) is dict and parent.get("array") is node and "frame_shift" in parent
                yield node, parent if wrapped else node
            children = node.values()
        stack += [(child, node) for child in reversed(children) if type(child) in (dict, list)]


def _names_a_file(node: Item) -> bool:
    """An array that has lost its storage_type counts, so that it is reported."""
    kind = node.get("storage_type")
    return "memory" not in kind if isinstance(kind, str) else "num_frames" in node or "shape" in node


def references(item: Item) -> list[Item]:
    """The stored things that are arrays."""
    return [thing for thing, _ in stored_things(item) if not is_image(thing)]


def is_image(thing: Item) -> bool:
    return "width" in thing and "height" in thing and "shape" not in thing


def in_shar(reference: Item) -> bool:
    """A placeholder, which names no file, or a pointer, whose file is in its key."""
    return str(reference.get("storage_type")).partition("_ptr")[0] == "shar"


def in_other_backend(reference: Item) -> bool:
    kind = reference.get("storage_type")
    return isinstance(kind, str) and kind not in storage_types.OURS


def unusable(reference: Item) -> str:
    """Why the storage fields cannot be followed or rewritten, if they cannot."""
    if in_shar(reference):
        return (
            f"its storage_type is {reference['storage_type']!r}: the data is in Shar's tar files, which this command "
            "does not handle. Use the manifest that the Shar folder was made from"
        )
    for field in STORAGE_FIELDS:
        value = reference.get(field)
        if not isinstance(value, str) or "\0" in value or value.encode(errors="replace").decode() != value:
            return f"its {field} is {repr(value)[:80]}, which is not usable text. Mend the line"
    return ""


def without_fields(node: Any, fields: tuple[str, ...]) -> Any:
    if type(node) is dict:
        return {str(name): without_fields(value, fields) for name, value in node.items() if name not in fields}
    if type(node) is list:
        return [without_fields(each, fields) for each in node]
    return int(node) if type(node) is float and node.is_integer() else node  # tools spell 0 and 0.0 as they like


def digest(node: Any, ignored: tuple[str, ...] = ()) -> str:
    """The same for the same data, whatever the order of its fields."""
    return xxhash.xxh3_64_hexdigest(json.dumps(without_fields(node, ignored), sort_keys=True, default=repr).encode())


def declared_shape(reference: Item) -> tuple[int, ...] | None:
    shape: Any = (
        reference["shape"] if "shape" in reference else [reference.get("num_frames"), reference.get("num_features")]
    )
    valid = isinstance(shape, list) and len(shape) <= MAX_AXES and all(type(n) is int and n >= 0 for n in shape)
    return tuple(shape) if valid else None


def declared_values(reference: Item) -> int:
    """How many values the manifest says the array has, or 1."""
    return min(math.prod(declared_shape(reference) or ()), 1 << 60)


def fits(reference: Item, shape: tuple[int, ...]) -> bool:
    """Whether an array of this shape is the one declared. Lhotse mends one frame too many or too few in features."""
    declared = declared_shape(reference)
    if declared is None or "shape" in reference:
        return declared in (None, shape)
    # Features with channels declare two of their three axes.
    pairs = [shape[:2], shape[-2:]] if len(shape) in (2, 3) else []
    return any(abs(frames - declared[0]) <= 1 and width == declared[1] for frames, width in pairs)
