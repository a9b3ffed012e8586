"""Reads a manifest an item at a time. JSONL is streamed; JSON and YAML are one document, read whole."""

import codecs
import contextlib
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from ..errors import ManifestError
from .formats import checked_format

Item = dict[str, Any]

_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "it is not UTF-8 text. Convert the file, with iconv for example"
_SPACE = re.compile(r"\s*")


class Entry(NamedTuple):
    """An item, or with ``problem`` a line that is not one."""

    line: int
    item: Item
    problem: str = ""

    @property
    def label(self) -> str:
        """The cut's id, or the recording's in a feature set."""
        return str(self.item.get("id") or self.item.get("recording_id") or "")


def place(path: str, line: int, label: str) -> str:
    return f"{path}, line {line}" + (f", cut {label!r}" if label else "")


def read_manifest(path: str) -> Iterator[Entry]:
    """Raises ManifestError where it cannot go on. A bad line of JSONL is an entry with a problem."""
    parse = {"jsonl": _jsonl, "json": _json, "yaml": _yaml}[checked_format(path)]
    line = 0
    try:
        with _open_text(path) as text:
            for line, item in parse(text, path):
                if isinstance(item, dict):
                    yield Entry(line, item)
                else:
                    yield Entry(line, {}, str(item) if isinstance(item, ValueError) else "it is not a cut: no fields")
    except (OSError, EOFError, zlib.error, UnicodeError, RecursionError) as error:
        where = f" after line {line}" if line else ""
        cause = getattr(error, "strerror", None) or error
        raise ManifestError(f"{path}: cannot read it{where}: {cause}. Check the path, or restore the file.") from error


@contextlib.contextmanager
def _open_text(path: str) -> Iterator[IO[str]]:
    with open(path, "rb") as file:
        stream: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", "surrogateescape") as text:
            yield text


def _jsonl(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    for line, content in enumerate(text, 1):
        content = content.strip().lstrip("\ufeff")  # files joined with cat keep their marks
        if not content.isascii() and _UNDECODED.search(content):
            yield line, ValueError(_NOT_UTF8)
        elif content:
            try:
                yield line, json.loads(content)
            except ValueError as error:
                cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                yield line, ValueError(f"it is not valid JSON ({cause}). Each line must hold one whole cut")


def _whole(text: IO[str], path: str) -> str:
    content = text.read()
    if bad := _UNDECODED.search(content):
        raise ManifestError(f"{place(path, content.count(chr(10), 0, bad.start()) + 1, '')}: {_NOT_UTF8}.")
    return content


def _json(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    content, decoder = _whole(text, path), json.JSONDecoder()

    def skip(at: int) -> int:
        return _SPACE.match(content, at).end()  # type: ignore[union-attr]

    def after(token: str, at: int) -> int:
        if not content.startswith(token, at):
            raise json.JSONDecodeError(f"Expecting {token!r}", content, at)
        return skip(at + 1)

    try:
        at = first = after("[", skip(0))
        line, counted = 1, 0
        while not content.startswith("]", at):
            at = at if at == first else after(",", at)
            line, counted = line + content.count("\n", counted, at), at
            item, at = decoder.raw_decode(content, at)
            yield line, item
            at = skip(at)
        if skip(at + 1) != len(content):
            raise json.JSONDecodeError("Extra data", content, skip(at + 1))
    except json.JSONDecodeError as error:
        raise ManifestError(
            f"{place(path, error.lineno, '')}: it is not a JSON list ({error.msg}, column {error.colno}). "
            "Mend it, or name the file .jsonl if it holds a cut on each line."
        ) from None


def _yaml(text: IO[str], path: str) -> Iterator[tuple[int, object]]:
    import yaml

    try:
        loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(_whole(text, path))
        root = loader.get_single_node()
        if root is not None and not isinstance(root, yaml.SequenceNode):
            raise ManifestError(f"{path}: it is not a list of cuts or features. Check the path.")
        for node in root.value if root else ():
            # Built one by one, so that items that share an anchor do not share objects.
            yield node.start_mark.line + 1, loader.construct_document(node)
    except ManifestError:
        raise
    except (yaml.YAMLError, ValueError) as error:  # an impossible date is a ValueError
        raise ManifestError(f"{path}: it is not valid YAML ({' '.join(str(error).split())}). Mend it.") from None
