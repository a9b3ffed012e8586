"""Marks: the custom fields in which a command leaves what a cut would otherwise lose, and the fallback has to know."""

from typing import Any

from .items import Item
from .references import all_references

#: The mark of a cut that Shar moved to 0 while it kept its long recording, so that nobody knows which part of that is
#: the cut's.
SHAR_SEGMENT = "chunkstore_shar_segment"
#: The mark of a cut whose features are a part of an array, and depend on audio outside the part. It holds that array's
#: start and duration.
TRIMMED = "chunkstore_trimmed"
#: The mark of a cut whose features are those of the mean of its channels.
MIXED_DOWN = "chunkstore_mono_mix"
MARKS = (SHAR_SEGMENT, TRIMMED, MIXED_DOWN)

#: The cause and the remedy in a message that refuses to compute a Shar segment's features.
SHAR_SEGMENT_TEXT = (
    "it comes from Shar, which moved it to 0 and kept its long recording, so its audio is not known. Take the cut from "
    "the manifest that the shards were made from"
)
#: The seconds by which rounding can make a recording's duration differ from that of a cut of all of it.
_ROUNDING = 1e-3


def has_mark(cut: Item, mark: str) -> bool:
    return bool(mark_of(cut, mark))


def mark_of(cut: Item, mark: str) -> Any:
    """Returns what a mark holds, or None if the cut does not have it."""
    custom = cut.get("custom")
    return custom.get(mark) if isinstance(custom, dict) else None


def set_mark(cut: Item, mark: str, value: object = True) -> None:
    """Gives the cut a mark that holds ``value``. A false ``value`` takes the mark away."""
    custom = cut["custom"] if isinstance(cut.get("custom"), dict) else {}
    if value:
        cut["custom"] = custom | {mark: value}
    elif mark in custom:
        cut["custom"] = {name: value for name, value in custom.items() if name != mark}


def whole_span(cut: Item) -> list[float]:
    """Returns the start and the duration of the audio from which the cut's features were computed."""
    if span := mark_of(cut, TRIMMED):
        return list(span)
    return [cut["features"]["start"], cut["features"]["duration"]]


def is_shar_segment(cut: Item) -> bool:
    """Returns whether the cut has the mark ``SHAR_SEGMENT``, or is straight from Shar and would get it."""
    shar_fields = {name: cut[name] for name in ("features", "custom") if cut.get(name)}
    if not shar_fields:
        return False
    storage_types = (reference.fields.get("storage_type") for reference in all_references(shar_fields))
    is_from_shar = has_mark(cut, "shard_origin") or "shar" in storage_types
    return has_mark(cut, SHAR_SEGMENT) or (is_from_shar and has_longer_recording(cut))


def has_longer_recording(cut: Item) -> bool:
    """Returns whether the cut's recording lies outside Shar, and is longer than its features.

    A cut with no features is measured by its own duration.
    """
    try:
        recording = cut["recording"]
        seconds = (cut.get("features") or cut)["duration"]
        is_outside = any(source["type"] not in ("shar", "memory") for source in recording["sources"])
        return is_outside and bool(recording["duration"] > seconds + _ROUNDING)
    except (KeyError, TypeError):  # it has no recording, or a malformed one
        return False
