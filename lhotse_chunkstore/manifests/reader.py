"""Reads a manifest an item at a time, in any format.

The items of a JSONL file or of a JSON list, with their line numbers, one at a time.

A ``Problem`` stands in for an item that cannot be read, where the rest still can.
"""

import codecs
import contextlib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from ..errors import ManifestError
from ..failures import Failure, Problem
from .formats import (
    DEEPEST_NESTING,
    LARGEST_FILE,
    LONGEST_ITEM,
    MOST_CONTAINERS,
    NO_MEMORY,
    NOT_UTF8,
    TOO_DEEP,
    TOO_LONG,
    TOO_MANY,
    CutOff,
    NotAList,
    bad_line,
    checked_format,
    first_undecoded,
    is_too_deep,
)
from .items import Entry, name_line

#: The most that gzip can shrink a file by.
_GZIP_RATIO = 1032
_NOT_A_CUT = Problem(Failure.NOT_A_CUT, "it is not a cut: no fields")


def read_manifest(path: str) -> Iterator[Entry]:
    """Raises ManifestError where it cannot go on. A bad line of JSONL is an entry with a problem."""
    form, line = checked_format(path), 0
    if form == "yaml":
        from .yaml_items import yaml_items as parse
    else:
        parse = jsonl_items if form == "jsonl" else json_list_items
    try:
        if form in LARGEST_FILE:
            _check_size(path, form)
        with _open_text(path) as text:
            for line, item in parse(text, path):
                if isinstance(item, dict):
                    yield Entry(line, item)
                else:
                    yield Entry(line, {}, item if isinstance(item, Problem) else _NOT_A_CUT)
    except EOFError as error:
        raise CutOff(
            f"{path}: cannot read it{_after(line)}: it is cut off, as when the job that wrote it was killed. Restore "
            "it, or save its whole cuts with `lhotse-chunkstore verify --sound`."
        ) from error
    except MemoryError:
        raise ManifestError(f"{path}{_after(line)}: {NO_MEMORY}.") from None
    except (OSError, zlib.error, UnicodeError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ManifestError(
            f"{path}: cannot read it{_after(line)}: {cause}. Check the path, or restore the file."
        ) from error


def mentions(path: str, word: bytes) -> bool:
    """Whether the file, after gunzip, holds the word in the part that can be read."""
    with contextlib.suppress(OSError, EOFError, zlib.error), _open_bytes(path) as stream:
        text = b""
        while block := stream.read(1 << 20):
            text = text[-len(word) :] + block
            if word in text:
                return True
    return False


def _after(line: int) -> str:
    return f" after line {line}" if line else ""


def _check_size(path: str, form: str) -> None:
    limit, size = LARGEST_FILE[form], os.path.getsize(path)
    if size <= limit < size * _GZIP_RATIO:
        with _open_bytes(path) as stream, contextlib.suppress(EOFError):
            if isinstance(stream, gzip.GzipFile):
                size = stream.seek(limit + 1)  # stops at the end
    if size > limit:
        raise ManifestError(
            f"{path}: it is over the limit of {limit >> 20:,} MiB for {form.upper()}. Convert it to .jsonl.gz, which "
            "has no limit, with `lhotse copy`."
        )


@contextlib.contextmanager
def _open_bytes(path: str) -> Iterator[Any]:
    with open(path, "rb") as file:
        if path.lower().endswith(".gz") and not file.peek(1):
            raise EOFError  # even an empty gzip file has a header
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


@contextlib.contextmanager
def _open_text(path: str) -> Iterator[IO[str]]:
    with _open_bytes(path) as stream:
        wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", "surrogateescape") as text:
            yield text


#: Characters read at a time.
_BLOCK = 1 << 20
_SPACE = re.compile(r"\s*")
#: A value that the end of a block splits is reported this near that end, unless it is a string.
_LONGEST_TOKEN = 16


def jsonl_items(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    for line, content in enumerate(iter(lambda: text.readline(LONGEST_ITEM + 1), ""), 1):
        if len(content) > LONGEST_ITEM and not content.endswith("\n"):
            yield line, bad_line(TOO_LONG)
            while content and not content.endswith("\n"):
                content = text.readline(_BLOCK)
        elif content := content.strip().lstrip("\ufeff"):  # files joined with cat keep their marks
            yield line, _parse_line(content)


def _parse_line(content: str) -> object:
    if first_undecoded(content) is not None:
        return bad_line(NOT_UTF8)
    if (containers := _containers(content)) > MOST_CONTAINERS:
        return bad_line(TOO_MANY)
    try:
        return _within_depth(json.loads(content), containers)
    except ValueError as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return bad_line(f"it is not valid JSON ({cause}). Each line must hold one whole cut")
    except RecursionError:
        return bad_line(TOO_DEEP)
    except MemoryError:
        return bad_line(NO_MEMORY)


def _containers(content: str) -> int:
    """At least as many as its lists and objects."""
    return content.count("{") + content.count("[")


def _within_depth(item: object, containers: int) -> object:
    return bad_line(TOO_DEEP) if containers > DEEPEST_NESTING and is_too_deep(item) else item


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
            if skipped > LONGEST_ITEM:
                raise self._refusal(TOO_LONG)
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
                raise self._refusal(TOO_DEEP) from None
        line, content = self._line, self._held[self._at : end]
        if (bad := first_undecoded(content)) is not None:
            self._move_to(self._at + bad)
            raise self._refusal(NOT_UTF8)
        self._move_to(end)
        containers = _containers(content)
        if containers > MOST_CONTAINERS:
            return line, bad_line(TOO_MANY)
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
        if unfinished >= LONGEST_ITEM:
            raise self._refusal(TOO_LONG)
        block = self._text.read(min(max(_BLOCK, unfinished), LONGEST_ITEM - unfinished))
        if block:
            self._held, self._at = self._held[self._at :] + block, 0
        return bool(block)
