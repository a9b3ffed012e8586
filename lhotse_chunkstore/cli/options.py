"""Arguments and options that several commands share."""

import os
from collections.abc import Iterable, Iterator

import click

from ..archive.format import SUFFIX
from ..archive.listing import existing_archive
from ..errors import MissingArchiveError
from ..manifests.formats import format_of

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
jobs = click.option("-j", "--jobs", type=click.IntRange(1), default=1, show_default=True, help="Local processes.")
quiet = click.option("-q", "--quiet", is_flag=True, help="Show no progress bar.")


def expand(paths: Iterable[str]) -> Iterator[str]:
    """A folder stands for the archives in it, at any depth."""
    for path in paths:
        if not os.path.isdir(path):
            yield path if format_of(path) else existing_archive(path)
            continue
        found = False
        for folder, folders, names in os.walk(path, onerror=_reraise):
            folders.sort()
            for name in sorted(names):
                if name.endswith(SUFFIX):
                    found = True
                    yield os.path.join(folder, name)
        if not found:
            raise MissingArchiveError(f"{path}: there is no {SUFFIX} archive in this folder. Check the path.")


def _reraise(error: OSError) -> None:
    raise error
