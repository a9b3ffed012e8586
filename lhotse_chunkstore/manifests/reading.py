"""Reads a manifest an item at a time, in any format."""

import codecs
import contextlib
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from ..errors import ManifestError
from . import limits
from .formats import checked_format
from .json_items import json_list_items, jsonl_items
from .problems import CutOff, Fault, Problem

Item = dict[str, Any]

#: The most that gzip can shrink a file by.
_GZIP_RATIO = 1032
_NOT_A_CUT = Problem(Fault.NOT_A_CUT, "it is not a cut: no fields")


class Entry(NamedTuple):
    """An item, or with ``problem`` a line that is not one."""

    line: int
    item: Item
    problem: Problem | None = None

    @property
    def label(self) -> str:
        """The cut's id, or the recording's in a feature set."""
        return str(self.item.get("id") or self.item.get("recording_id") or "")


def read_manifest(path: str) -> Iterator[Entry]:
    """Raises ManifestError where it cannot go on. A bad line of JSONL is an entry with a problem."""
    form, line = checked_format(path), 0
    if form == "yaml":
        from .yaml_items import yaml_items as parse
    else:
        parse = jsonl_items if form == "jsonl" else json_list_items
    try:
        if form in limits.LARGEST_FILE:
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
        raise ManifestError(f"{path}{_after(line)}: {limits.NO_MEMORY}.") from None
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
