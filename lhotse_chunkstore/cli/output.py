"""How the commands print, and their exit statuses."""

import contextlib
import json
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Protocol

import click

from ..redaction import redact


class ExitStatus(IntEnum):
    """Scripts depend on these numbers. The main help says what each means."""

    FOUND_PROBLEMS = 1
    FAILED = 2
    ONLY_UNFINISHED = 3
    #: What a shell gives for SIGINT.
    INTERRUPTED = 130


def printable(text: str) -> str:
    """Names come from files, and must not be able to steer a terminal or fake a line. URLs lose their secrets."""
    text = redact(text)
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def say(text: str) -> None:
    click.echo(printable(text))


def complain(text: str) -> None:
    click.echo(printable(text), err=True)


class _JobReport(Protocol):
    skipped: int
    problems: list[str]
    skipped_list: str | None


def finish_job(report: _JobReport, summary: list[str], output: str | None) -> None:
    """Prints what a job did, and exits with 1 if it left cuts out. A dry run has no ``output``."""
    for problem in report.problems:
        complain(problem)
    for line in summary:
        say(line)
    if output is not None:
        if report.skipped:
            say(f"{report.skipped:,} cuts were left out, and are listed in {report.skipped_list}.")
        say(f"Wrote {output}.")
    if report.skipped:
        raise SystemExit(ExitStatus.FOUND_PROBLEMS)


def json_text(data: object, indent: int | None = None) -> str:
    """Returns the data as JSON, without the secrets of its URLs."""
    return json.dumps(_redacted(data), indent=indent)


def _redacted(data: object) -> object:
    if isinstance(data, dict):
        return {name: _redacted(value) for name, value in data.items()}
    if isinstance(data, list):
        return list(map(_redacted, data))
    return redact(data) if isinstance(data, str) else data


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 999.5 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.2f} TB"


@contextlib.contextmanager
def json_list() -> Iterator[Callable[[object], None]]:
    """Prints a JSON list as it grows, an item to a line, with no newline after it."""
    separator = ""

    def add(item: object) -> None:
        nonlocal separator
        click.echo(f"{separator}\n{json_text(item)}", nl=False)
        separator = ","

    click.echo("[", nl=False)
    yield add
    click.echo("\n]" if separator else "]", nl=False)
