"""Rewriting a manifest in place, so that running the same command again does not change it twice.

Most changes leave nothing to change again. One that would, such as a move from ``data`` to ``data/v2``, leaves a hidden
*receipt* beside the manifest. It holds a digest of the change and of the new content, and is written first. So after a
kill it either matches the manifest, or the manifest is still the old one.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..manifests.corpus import RECEIPT_ENDING
from ..manifests.items import digest
from ..manifests.writer import OutputGuard, digest_of_file, remove_index, remove_partial_files, replacing


class Manifest(NamedTuple):
    """One file, with the other names by which links lead to it."""

    path: str
    links: list[str]


def distinct_manifests(paths: Iterable[str]) -> list[Manifest]:
    """Returns each file once, however many of the paths lead to it, and removes what a killed run left beside it."""
    names = defaultdict(list)
    for path in paths:
        names[os.path.realpath(path)].append(path)
    remove_partial_files([*names, *map(_receipt_of, names)])
    return [Manifest(path, links) for path, *links in names.values()]


class InPlaceGuard(OutputGuard):
    """The guard of a manifest that the user has allowed to be rewritten. ``change`` is plain data that says how."""

    def __init__(self, manifest: Manifest, change: object) -> None:
        super().__init__(manifest.path, None, overwrite=True)
        #: Whether the change would alter the new content again. Set it before the manifest is finished.
        self.needs_a_receipt = False
        self._links, self._change = manifest.links, change
        self._receipt = _receipt_of(os.path.realpath(manifest.path))

    def is_done(self) -> bool:
        """Returns whether a receipt shows that the manifest is the result of this change."""
        with contextlib.suppress(FileNotFoundError), open(self._receipt, "rb") as receipt:
            return receipt.read(100) == self._receipt_text(digest_of_file(self.path))
        return False

    def accept(self, new_file: str) -> None:
        super().accept(new_file)
        if self.needs_a_receipt:
            with replacing(self._receipt) as write:
                write(self._receipt_text(self.content))
        for link in self._links:
            remove_index(link)

    def _receipt_text(self, content: str) -> bytes:
        return digest([self._change, content]).encode()


def _receipt_of(real_path: str) -> str:
    """Returns the path of a manifest's receipt. Its name stays short, however long the manifest's is."""
    folder, name = os.path.split(real_path)
    return os.path.join(folder, f".{name[:40]}.{digest(name)[:8]}{RECEIPT_ENDING}")
