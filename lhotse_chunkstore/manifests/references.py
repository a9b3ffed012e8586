"""The references to stored arrays in a manifest's item, at any depth, and what the item says of those arrays."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import storage_types
from ..codec.layout import MAX_AXES
from ..failures import Failure, Problem
from .items import Item

#: The fields by which a manifest names a stored array, in the order of ``Address``.
STORAGE_FIELDS = ("storage_type", "storage_path", "storage_key")
#: The number to which a declared size is cut, which SQLite can still store, and add to.
_MOST_VALUES = 1 << 60
#: The types besides int in which a length can come.
_LENGTHS = float, np.integer


class Address(NamedTuple):
    """The values of the three storage fields, which together name an array in any backend."""

    storage_type: str
    path: str
    key: str

    def variant(self, *numbers: int) -> "Address":
        """Returns a job's name for one of several forms in which it copies the array. No stored key holds a NUL."""
        return self._replace(key=f"{'_'.join(map(str, numbers))}\0{self.key}")

    @property
    def variant_numbers(self) -> tuple[int, ...]:
        """The numbers that ``variant`` was given, if it made this address."""
        numbers = self.key.rpartition("\0")[0]
        return tuple(map(int, numbers.split("_"))) if numbers else ()

    @property
    def stored(self) -> "Address":
        """The address without its variant."""
        return Address(self.storage_type, self.path, self.key.rpartition("\0")[2])


class Reference:
    """A dict with storage fields, in an item. Changing the reference changes the item."""

    __slots__ = ("cut", "description", "fields")

    def __init__(self, fields: Item, description: Item, cut: Item | None = None) -> None:
        self.fields = fields
        #: The dict that says what the array is. It is ``fields`` itself, or for a TemporalArray the dict around them.
        self.description = description
        #: The cut or track whose features these are, if they are any's.
        self.cut = cut

    @property
    def address(self) -> Address:
        """The array that it names. Only a reference with no ``problem`` has one."""
        return Address(*(self.fields[name] for name in STORAGE_FIELDS))

    def point_at(self, address: Address) -> None:
        """Makes the item name this array instead."""
        self.fields.update(zip(STORAGE_FIELDS, address, strict=True))

    @property
    def path_text(self) -> str:
        """The storage path as text, even if it is not usable."""
        return str(self.fields.get("storage_path"))

    @property
    def problem(self) -> Problem | None:
        """The reason why the storage fields cannot be followed or rewritten, or None if they can."""
        if self.is_in_shar:
            return Problem(
                Failure.BAD_REFERENCE,
                f"its storage_type is {self.fields['storage_type']!r}: the data is in Shar's tar files. They must "
                "lie beside their cuts, and only `migrate`, `export` and `verify` read them",
            )
        for name in STORAGE_FIELDS:
            value = self.fields.get(name)
            if not _is_usable_text(value):
                text = f"its {name} is {repr(value)[:80]}, which is not usable text. Mend the line"
                return Problem(Failure.BAD_REFERENCE, text)
        return None

    @property
    def is_image(self) -> bool:
        """Whether it names an attached image, and not an array."""
        return "width" in self.fields and "height" in self.fields and "shape" not in self.fields

    @property
    def is_features(self) -> bool:
        """Whether it names features. They declare frames and a width, and other arrays declare a shape."""
        return "shape" not in self.fields

    @property
    def is_in_shar(self) -> bool:
        """Whether it is Shar's placeholder, which names no file, or its pointer, whose file is in its key."""
        return str(self.fields.get("storage_type")).partition("_ptr")[0] == "shar"

    @property
    def is_in_other_backend(self) -> bool:
        """Whether it has a storage type, and that is not one of ours."""
        storage_type = self.fields.get("storage_type")
        return isinstance(storage_type, str) and storage_type not in storage_types.OURS

    @property
    def declared_shape(self) -> tuple[int, ...] | None:
        """The shape that the manifest gives the array, or None if it gives none that could be a shape."""
        fields = self.fields
        shape = [fields.get("num_frames"), fields.get("num_features")] if self.is_features else fields["shape"]
        return as_shape(shape)

    @property
    def time_axis(self) -> int | None:
        """The axis that the manifest gives to time, counted from the front, or None if it names none of the array's."""
        if self.is_features:
            return 0
        axis, axes = self.description.get("temporal_dim"), len(self.declared_shape or ())
        return axis % axes if type(axis) is int and -axes <= axis < axes else None

    @property
    def declared_rows(self) -> int:
        """The length that the manifest gives the array's time axis, or else its first. It is 0 with no shape."""
        shape = self.declared_shape
        return min(shape[self.time_axis or 0], _MOST_VALUES) if shape else 0

    @property
    def declared_values(self) -> int:
        """The number of values that the manifest gives the array, or 1 if it gives no shape."""
        return min(math.prod(self.declared_shape or ()), _MOST_VALUES)


def as_shape(declared: object) -> tuple[int, ...] | None:
    """Returns the shape that a manifest spells, perhaps in floats as pandas writes it, or None if it could be none."""
    if not isinstance(declared, (list, tuple)) or len(declared) > MAX_AXES:
        return None
    lengths = [int(each) for each in declared if type(each) is int or (isinstance(each, _LENGTHS) and each % 1 == 0)]
    return tuple(lengths) if len(lengths) == len(declared) and min(lengths, default=0) >= 0 else None


def array_references(item: Item) -> list[Reference]:
    """Returns an item's references to arrays, in order."""
    return [reference for reference in all_references(item) if not reference.is_image]


def all_references(item: Item) -> Iterator[Reference]:
    """Yields the references to arrays and to images, in order. In-memory data names no file, and is left out."""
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
                is_temporal = type(parent) is dict and parent.get("array") is node and "frame_shift" in parent
                is_features = type(parent) is dict and parent.get("features") is node
                yield Reference(node, parent if is_temporal else node, parent if is_features else None)
            children = node.values()
        stack += [(child, node) for child in reversed(children) if type(child) in (dict, list)]


def audio_sources(node: object, types: tuple[str, ...] = ("file",)) -> Iterator[Item]:
    """Yields the audio sources of these types, at any depth, since a transform can hold a recording too."""
    if type(node) is dict:
        if node.get("type") in types and "source" in node:
            yield node
            return
        node = list(node.values())
    if type(node) is list:
        for child in node:
            if type(child) in (dict, list):
                yield from audio_sources(child, types)


def _names_a_file(node: Item) -> bool:
    """Returns whether a dict with storage fields names a file.

    An array that has lost its storage_type counts, so that it is reported.
    """
    storage_type = node.get("storage_type")
    if isinstance(storage_type, str):
        return "memory" not in storage_type
    return "num_frames" in node or "shape" in node


def _is_usable_text(value: object) -> bool:
    """Returns whether a value is text with no NUL, which no file's name holds, and no half of a surrogate pair.

    SQLite would not take such a half.
    """
    return isinstance(value, str) and "\0" not in value and value.encode(errors="replace").decode() == value
