"""How the commands print, and their exit statuses."""

import contextlib
import json
from collections.abc import Callable, Iterator
from enum import IntEnum

import click

from ..redaction import redact


class ExitStatus(IntEnum):
    """The exit statuses other than 0. Scripts depend on these numbers, and the main help says what each means."""

    FOUND_PROBLEMS = 1
    FAILED = 2
    ONLY_UNFINISHED = 3
    #: The status that a shell gives for SIGINT.
    INTERRUPTED = 130


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, and without the secrets of its URLs.

    Names come from files, and must not be able to steer a terminal or fake a line.
    """
    text = redact(text)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def say(text: str) -> None:
    """Prints a line on standard output."""
    click.echo(printable(text))


def complain(text: str) -> None:
    """Prints a line on standard error."""
    click.echo(printable(text), err=True)


def json_text(data: object, indent: int | None = None) -> str:
    """Returns the data as JSON, without the secrets of its URLs."""
    return json.dumps(_redacted(data), indent=indent)


def size_text(size: float) -> str:
    """Returns a number of bytes as text, such as "1.25 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.2f} TB"


def saving_text(before: int, after: int) -> str:
    """Returns the end of a sentence on a new size, such as ", which saves 2 MB (20%)". No ``before`` gives none."""
    if not before:
        return ""
    if after >= before:
        return ", which saves nothing"
    return f", which saves {size_text(before - after)} ({1 - after / before:.0%})"


@contextlib.contextmanager
def json_list() -> Iterator[Callable[[object], None]]:
    """Gives a function that prints a JSON list as it grows, an item to a line. No newline follows the list."""
    separator = ""

    def add(item: object) -> None:
        nonlocal separator
        click.echo(f"{separator}\n{json_text(item)}", nl=False)
        separator = ","

    click.echo("[", nl=False)
    yield add
    click.echo("\n]" if separator else "]", nl=False)


def _redacted(data: object) -> object:
    if isinstance(data, dict):
        return {name: _redacted(value) for name, value in data.items()}
    if isinstance(data, list):
        return list(map(_redacted, data))
    return redact(data) if isinstance(data, str) else data
