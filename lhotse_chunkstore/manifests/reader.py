"""Reads a manifest one item at a time, in any format, and within the limits.

The bytes are gunzipped if need be, decoded as UTF-8, and handed to the format's parser. Those for JSONL and JSON are
here, and YAML's is in ``yaml_items``.
"""

import contextlib
import gzip
import io
import json
import os
import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..errors import ManifestError
from ..failures import Failure, Problem
from . import limits
from .formats import CutOff, NotAList, NotUtf8, checked_format
from .items import Entry, name_line

#: The number of characters that are read at a time.
_BLOCK = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
#: The largest factor by which gzip can shrink a file.
_GZIP_RATIO = 1032
#: The distance from the end of a block within which a value that it splits is reported, unless that is a string.
_LONGEST_TOKEN = 16
_SPACE = re.compile(r"\s*")
_NOT_A_CUT = Problem(Failure.NOT_A_CUT, "it is not a cut: no fields")

#: A function from a file's text and its path to its items, each with its line. A ``Problem`` stands in for an item
#: that cannot be read, where the rest still can.
_Parser = Callable[[IO[str], str], Iterator[tuple[int, object]]]
#: An entry in a form that is cheap to send to another process: its line, and its JSON text or else its pickle.
Packed = tuple[int, str | bytes]


def read_manifest(path: str) -> Iterator[Entry]:
    """Yields an entry for each item of a manifest. A bad line of JSONL is an entry with a problem.

    Raises ManifestError where it cannot go on, as for text that is not UTF-8. A byte order mark is allowed.
    """
    for line, item in _read(path, _parser_for(checked_format(path))):
        yield _entry(line, item)


def read_packed(path: str) -> Iterator[Packed]:
    """Does what ``read_manifest`` does, but leaves the parsing of JSONL to ``unpack``."""
    if checked_format(path) != "jsonl":
        yield from map(pack, read_manifest(path))
        return
    for line, content in _read(path, _jsonl_lines):
        yield (line, content) if isinstance(content, str) else pack(_entry(line, content))


def pack(entry: Entry) -> Packed:
    return entry.line, pickle.dumps(entry[1:])


def unpack(packed: Packed) -> Entry:
    line, content = packed
    return _entry(line, _parse_line(content)) if isinstance(content, str) else Entry(line, *pickle.loads(content))


def mentions(path: str, word: bytes) -> bool:
    """Returns whether the file, after gunzip, holds the word in the part that can be read."""
    with contextlib.suppress(OSError, EOFError, zlib.error), _open_bytes(path) as stream:
        text = b""
        while block := stream.read(1 << 20):
            text = text[-len(word) :] + block
            if word in text:
                return True
    return False


def _read(path: str, parse: _Parser) -> Iterator[tuple[int, object]]:
    form, line = checked_format(path), 0
    try:
        if form in limits.LARGEST_FILE:
            _check_size(path, form)
        with _open_bytes(path) as stream, io.TextIOWrapper(stream, "utf-8-sig") as text:
            for line, item in parse(text, path):
                yield line, item
    except MemoryError:
        raise ManifestError(f"{path}{_after(line)}: {limits.NO_MEMORY}.") from None
    except (EOFError, OSError, zlib.error, UnicodeError, RecursionError) as error:
        raise _read_error(path, line, error) from error


def _entry(line: int, item: object) -> Entry:
    if isinstance(item, dict):
        return Entry(line, item)
    return Entry(line, {}, item if isinstance(item, Problem) else _NOT_A_CUT)


def _parser_for(form: str) -> _Parser:
    if form == "yaml":
        from .yaml_items import yaml_items  # only YAML waits for PyYAML to be imported

        return yaml_items
    return _jsonl_items if form == "jsonl" else _json_list_items


def _read_error(path: str, line: int, error: Exception) -> ManifestError:
    """Returns the error for a file that could not be read past ``line``, with the remedy that fits the cause."""
    start = f"{path}: cannot read it{_after(line)}"
    ends_in_a_character = isinstance(error, UnicodeDecodeError) and error.reason == "unexpected end of data"
    if isinstance(error, EOFError) or ends_in_a_character:
        return CutOff(
            f"{start}: it is cut off, as when the job that wrote it was killed. Restore it, or save its whole cuts "
            "with `lhotse-chunkstore verify --sound`."
        )
    if isinstance(error, UnicodeDecodeError):
        return NotUtf8(f"{start}: it is not UTF-8 text. Convert the file, with iconv for example, or restore it.")
    cause = getattr(error, "strerror", None) or error
    return ManifestError(f"{start}: {cause}. Check the path, or restore the file.")


def _after(line: int) -> str:
    return f" after line {line}" if line else ""


def _check_size(path: str, form: str) -> None:
    """Raises ManifestError if the file, after gunzip, is over its format's limit."""
    limit, size = limits.LARGEST_FILE[form], os.path.getsize(path)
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
    """Opens a file, and gunzips it if its content is gzip, whatever its name says."""
    with open(path, "rb") as file:
        if path.lower().endswith(".gz") and not file.peek(1):
            raise EOFError  # even an empty gzip file has a header
        is_gzip = file.peek(2).startswith(_GZIP_MAGIC)
        yield gzip.GzipFile(fileobj=file) if is_gzip else file


def _jsonl_items(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    for line, content in _jsonl_lines(text, path):
        yield line, _parse_line(content) if isinstance(content, str) else content


def _jsonl_lines(text: IO[str], path: str) -> Iterator[tuple[int, str | Problem]]:
    lines = iter(lambda: text.readline(limits.LONGEST_ITEM + 1), "")
    for line, content in enumerate(lines, 1):
        if len(content) > limits.LONGEST_ITEM and not content.endswith("\n"):
            yield line, _bad_line(limits.TOO_LONG)
            while content and not content.endswith("\n"):
                content = text.readline(_BLOCK)
        elif content := content.strip().lstrip("\ufeff"):  # files joined with cat keep their byte order marks
            yield line, content


def _parse_line(content: str) -> object:
    """Returns what a line of JSONL holds, or its ``Problem``."""
    containers = _count_containers(content)
    if containers > limits.MOST_CONTAINERS:
        return _bad_line(limits.TOO_MANY_CONTAINERS)
    try:
        return _within_depth(json.loads(content), containers)
    except ValueError as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return _bad_line(f"it is not valid JSON ({cause}). Each line must hold one whole cut")
    except RecursionError:
        return _bad_line(limits.TOO_DEEP)
    except MemoryError:
        return _bad_line(limits.NO_MEMORY)


def _json_list_items(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    cursor = _JsonCursor(text, path)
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


class _JsonCursor:
    """A position in a JSON document, of which only the current item is held."""

    def __init__(self, text: IO[str], path: str) -> None:
        self._text, self._path = text, path
        self._decoder = json.JSONDecoder()
        #: The text that has been read and not yet dropped, and the position in it.
        self._held, self._at = "", 0
        #: The same position in the file.
        self._line, self._column = 1, 1

    def skip_space(self) -> bool:
        """Moves past any white space. Returns False at the end of the file."""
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
        """Moves past this mark if it comes next, and returns whether it did."""
        found = self.skip_space() and self._held[self._at] == mark
        if found:
            self._move_to(self._at + 1)
        return found

    def starts_other_value(self) -> bool:
        """Returns whether a value that is no list comes next, or nothing does. Damage seldom looks like either."""
        return not self.skip_space() or self._held[self._at] in '{"-0123456789tfn'

    def value(self) -> tuple[int, object]:
        """Moves past the next value. Returns its line, and the value or its ``Problem``."""
        self.skip_space()
        while True:
            try:
                item, end = self._decoder.raw_decode(self._held, self._at)
                break
            except json.JSONDecodeError as error:
                is_near_the_end = error.pos > len(self._held) - _LONGEST_TOKEN
                may_be_split = is_near_the_end or error.msg.startswith("Unterminated string")
                if not (may_be_split and self._read_more()):
                    self._move_to(error.pos)
                    raise self.invalid(error.msg) from None
            except ValueError as error:  # a whole number with thousands of digits
                raise self.invalid(str(error)) from None
            except RecursionError:
                raise self._refusal(limits.TOO_DEEP) from None
        line, content = self._line, self._held[self._at : end]
        self._move_to(end)
        containers = _count_containers(content)
        if containers > limits.MOST_CONTAINERS:
            return line, _bad_line(limits.TOO_MANY_CONTAINERS)
        return line, _within_depth(item, containers)

    def invalid(self, cause: str, kind: type[ManifestError] = ManifestError) -> ManifestError:
        """Returns the error for text that is not a JSON list at this position."""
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
        """Reads on, and returns False at the end of the file.

        It doubles what is held, so that a long item is parsed only a few times.
        """
        unfinished = len(self._held) - self._at
        if unfinished >= limits.LONGEST_ITEM:
            raise self._refusal(limits.TOO_LONG)
        block = self._text.read(min(max(_BLOCK, unfinished), limits.LONGEST_ITEM - unfinished))
        if block:
            self._held, self._at = self._held[self._at :] + block, 0
        return bool(block)


def _count_containers(content: str) -> int:
    """Returns a bound on the lists and objects in some JSON. Brackets in strings count too."""
    return content.count("{") + content.count("[")


def _within_depth(item: object, containers: int) -> object:
    """Returns the item, or a ``Problem`` if it is too deep. One with few ``containers`` need not be walked."""
    if containers > limits.DEEPEST_NESTING and limits.is_too_deep(item):
        return _bad_line(limits.TOO_DEEP)
    return item


def _bad_line(text: str) -> Problem:
    return Problem(Failure.BAD_LINE, text)
