"""The custom fields in which a command leaves what a cut would otherwise lose, and the fallback has to know."""

from typing import Any

from .items import Item
from .references import all_references

#: Shar moved the cut to 0 and kept its long recording, so nobody knows which part of that is the cut's.
SHAR_SEGMENT = "chunkstore_shar_segment"
#: Its features are a part of an array, and depend on audio outside the part. It holds that array's start and duration.
TRIMMED = "chunkstore_trimmed"
#: Its features are those of the mean of its channels.
MIXED_DOWN = "chunkstore_mono_mix"
MARKS = (SHAR_SEGMENT, TRIMMED, MIXED_DOWN)

SHAR_SEGMENT_TEXT = (
    "it comes from Shar, which moved it to 0 and kept its long recording, so its audio is not known. Take the cut from "
    "the manifest that the shards were made from"
)
#: Seconds. A recording's duration and that of a cut of all of it can differ by rounding.
_ROUNDING = 1e-3


def has_mark(cut: Item, mark: str) -> bool:
    return bool(mark_of(cut, mark))


def mark_of(cut: Item, mark: str) -> Any:
    custom = cut.get("custom")
    return custom.get(mark) if isinstance(custom, dict) else None


def whole_span(cut: Item) -> list[float]:
    """Returns the start and the duration of the audio from which the cut's features were computed."""
    return list(mark_of(cut, TRIMMED) or (cut["features"]["start"], cut["features"]["duration"]))


def set_mark(cut: Item, mark: str, value: object = True) -> None:
    """A false ``value`` takes the mark away."""
    custom = cut["custom"] if isinstance(cut.get("custom"), dict) else {}
    if value:
        cut["custom"] = custom | {mark: value}
    elif mark in custom:
        cut["custom"] = {name: value for name, value in custom.items() if name != mark}


def is_shar_segment(cut: Item) -> bool:
    """Whether the cut has that mark, or shows that it is straight from Shar and would get it."""
    storage_types = (reference.fields.get("storage_type") for reference in all_references(cut))
    is_from_shar = has_mark(cut, "shard_origin") or "shar" in storage_types
    return has_mark(cut, SHAR_SEGMENT) or (is_from_shar and is_part_of_a_file(cut))


def is_part_of_a_file(cut: Item) -> bool:
    """Whether its recording lies outside Shar, and is longer than its features, or with none than the cut."""
    try:
        recording, seconds = cut["recording"], (cut.get("features") or cut)["duration"]
        is_outside = any(source["type"] not in ("shar", "memory") for source in recording["sources"])
        return is_outside and bool(recording["duration"] > seconds + _ROUNDING)
    except (KeyError, TypeError):  # it has no recording, or a malformed one
        return False
