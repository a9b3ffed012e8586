"""The items of a JSONL file or of a JSON list, with their line numbers, one at a time.

A ``Problem`` stands in for an item that cannot be read, where the rest still can.
"""

import json
import re
from collections.abc import Iterator
from typing import IO

from ..errors import ManifestError
from . import limits
from .problems import NOT_UTF8, NotAList, bad_line, first_undecoded, name_line

#: Characters read at a time.
_BLOCK = 1 << 20
_SPACE = re.compile(r"\s*")
#: A value that the end of a block splits is reported this near that end, unless it is a string.
_LONGEST_TOKEN = 16


def jsonl_items(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    for line, content in enumerate(iter(lambda: text.readline(limits.LONGEST_ITEM + 1), ""), 1):
        if len(content) > limits.LONGEST_ITEM and not content.endswith("\n"):
            yield line, bad_line(limits.TOO_LONG)
            while content and not content.endswith("\n"):
                content = text.readline(_BLOCK)
        elif content := content.strip().lstrip("\ufeff"):  # files joined with cat keep their marks
            yield line, _parse_line(content)


def _parse_line(content: str) -> object:
    if first_undecoded(content) is not None:
        return bad_line(NOT_UTF8)
    if (containers := _containers(content)) > limits.MOST_CONTAINERS:
        return bad_line(limits.TOO_MANY)
    try:
        return _within_depth(json.loads(content), containers)
    except ValueError as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return bad_line(f"it is not valid JSON ({cause}). Each line must hold one whole cut")
    except RecursionError:
        return bad_line(limits.TOO_DEEP)
    except MemoryError:
        return bad_line(limits.NO_MEMORY)


def _containers(content: str) -> int:
    """At least as many as its lists and objects."""
    return content.count("{") + content.count("[")


def _within_depth(item: object, containers: int) -> object:
    return bad_line(limits.TOO_DEEP) if containers > limits.DEEPEST and limits.is_too_deep(item) else item


def json_list_items(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    cursor = _Cursor(text, path)
    if not cursor.take("["):
        raise cursor.invalid("Expecting '['", NotAList if cursor.starts_other_value() else ManifestError)
    more = not cursor.take("]")
    while more:
        yield cursor.value()
        more = cursor.take(",")
        if not more and not cursor.take("]"):
            raise cursor.invalid("Expecting ','")
    if cursor.skip_space():
        raise cursor.invalid("Extra data")


class _Cursor:
    """A position in a JSON document, of which only the current item is held."""

    def __init__(self, text: IO[str], path: str) -> None:
        self._text, self._path, self._decoder = text, path, json.JSONDecoder()
        self._held, self._at, self._line, self._column = "", 0, 1, 1

    def skip_space(self) -> bool:
        """False at the end of the file."""
        skipped = 0
        while True:
            end = _SPACE.match(self._held, self._at).end()  # type: ignore[union-attr]
            skipped += end - self._at
            self._move_to(end)
            if skipped > limits.LONGEST_ITEM:
                raise self._refusal(limits.TOO_LONG)
            if end < len(self._held) or not self._read_more():
                return self._at < len(self._held)

    def take(self, mark: str) -> bool:
        found = self.skip_space() and self._held[self._at] == mark
        self._move_to(self._at + found)
        return found

    def starts_other_value(self) -> bool:
        """Or the file has nothing more. Damage seldom looks like either."""
        return not self.skip_space() or self._held[self._at] in '{"-0123456789tfn'

    def value(self) -> tuple[int, object]:
        self.skip_space()
        while True:
            try:
                item, end = self._decoder.raw_decode(self._held, self._at)
                break
            except json.JSONDecodeError as error:
                split = error.pos > len(self._held) - _LONGEST_TOKEN or error.msg.startswith("Unterminated string")
                if not (split and self._read_more()):
                    self._move_to(error.pos)
                    raise self.invalid(error.msg) from None
            except ValueError as error:  # a whole number with thousands of digits
                raise self.invalid(str(error)) from None
            except RecursionError:
                raise self._refusal(limits.TOO_DEEP) from None
        line, content = self._line, self._held[self._at : end]
        if (bad := first_undecoded(content)) is not None:
            self._move_to(self._at + bad)
            raise self._refusal(NOT_UTF8)
        self._move_to(end)
        containers = _containers(content)
        if containers > limits.MOST_CONTAINERS:
            return line, bad_line(limits.TOO_MANY)
        return line, _within_depth(item, containers)

    def invalid(self, cause: str, kind: type[ManifestError] = ManifestError) -> ManifestError:
        remedy = "Mend it, or name the file .jsonl if it holds a cut on each line."
        return kind(
            f"{name_line(self._path, self._line)}: it is not a JSON list ({cause}, column {self._column}). {remedy}"
        )

    def _refusal(self, cause: str) -> ManifestError:
        return ManifestError(f"{name_line(self._path, self._line)}: {cause}.")

    def _move_to(self, at: int) -> None:
        self._line += self._held.count("\n", self._at, at)
        line_end = self._held.rfind("\n", self._at, at)
        self._column = at - line_end if line_end >= 0 else self._column + at - self._at
        self._at = at

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long item is parsed only a few times."""
        unfinished = len(self._held) - self._at
        if unfinished >= limits.LONGEST_ITEM:
            raise self._refusal(limits.TOO_LONG)
        block = self._text.read(min(max(_BLOCK, unfinished), limits.LONGEST_ITEM - unfinished))
        if block:
            self._held, self._at = self._held[self._at :] + block, 0
        return bool(block)
