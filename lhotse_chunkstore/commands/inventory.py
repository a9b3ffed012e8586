"""Turns a command's paths into the archives and manifests that they stand for.

Finds a manifest's files inside the folder that holds the manifest, so that checking a copy checks the copy.

Decodes arrays to see whether they are sound. That is the part of ``verify`` that runs on workers.

What one run of a command knows of each array, so that it looks at each once, in whatever order cuts come.
"""

import functools
import math
import os
import pickle
import sqlite3
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from ..archive.contents import LaterRecord, Record, Stretch
from ..archive.format import SUFFIX, Malformed, parse_key
from ..archive.names import archive_path, existing_archive, is_settings_file
from ..archive.reader import bad_record, checked_key, open_bounded
from ..backends.check import Contents
from ..backends.file_state import file_on_disk
from ..backends.table import backend_for
from ..errors import ChunkStoreError, MissingArchiveError
from ..jobs.databases import as_blob, from_blob
from ..manifests.corpus import is_dead_link_to_data, is_named_as_manifest, walk
from ..manifests.formats import format_of
from ..manifests.references import Address
from ..manifests.shar import Shards
from ..storage.locations import locate, open_for_reading
from ..storage.outages import OutageBudget
from .findings import Finding, FindingKind, finding_for


class Input(NamedTuple):
    path: str
    #: The folder that it was found under. None if it was named itself.
    folder: str | None = None


@dataclass
class Inputs:
    """Each file once, however many paths lead to it."""

    archives: list[Input] = field(default_factory=list)
    manifests: list[Input] = field(default_factory=list)
    #: Those that were named.
    folders: list[str] = field(default_factory=list)
    #: Links that lead nowhere, and so may hide either.
    dead_links: list[str] = field(default_factory=list)


def find_inputs(paths: Iterable[str]) -> Inputs:
    """A folder stands for its archives and its manifests, at any depth and through links."""
    inputs, seen = Inputs(), set()

    def add(found: Input) -> None:
        if (real := locate(found.path).canonical()) not in seen:
            seen.add(real)
            group = inputs.manifests if is_named_as_manifest(found.path) else inputs.archives
            group.append(found)

    for path in paths:
        if not os.path.isdir(path):
            add(Input(path if format_of(path) else existing_archive(path)))
            continue
        inputs.folders.append(path)
        files, tars = 0, []
        for file in _walk(path):
            if is_dead_link_to_data(file):
                inputs.dead_links.append(file)
            elif _is_archive(file) or (is_named_as_manifest(file) and not is_settings_file(file)):
                add(Input(file, path))
            else:
                if file.endswith(".tar"):
                    tars.append(file)
                continue
            files += 1
        for lost in Shards().lost_among(tars):
            add(Input(lost, path))
        if not files:
            raise nothing_in(path)
    return inputs


def nothing_in(folder: str) -> MissingArchiveError:
    return MissingArchiveError(
        f"{folder}: there is no {SUFFIX} archive in this folder, nor a manifest of arrays. Check the path."
    )


def _is_archive(file: str) -> bool:
    return file.endswith(SUFFIX) and os.path.isfile(file)


def _walk(top: str) -> Iterator[str]:
    if os.path.isfile(archive_path(top)):
        yield archive_path(top)  # where a writer that is given the folder stores
    yield from walk(top)


_MOST_REMEMBERED = 4096


class FolderFiles:
    """A path that leads out of the folder stands for the longest end of it that is there, near its manifest."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._find = functools.lru_cache(_MOST_REMEMBERED)(self._find_path)
        #: For each file that was found lately, the absolute path that it stands for.
        self._stands_for: OrderedDict[str, PurePath] = OrderedDict()

    def resolve(self, manifest: str, address: Address) -> Address | None:
        """Returns where the folder has the array that ``manifest`` refers to, or None if it lacks the file."""
        backend = backend_for(address.storage_type)
        is_folder = not backend.shares_files
        # What follows the file's name, as in Kaldi's "a.ark:12", stays.
        file = address.path if is_folder else backend.file_of(address.path, address.key)
        found = self._find(manifest, file, is_folder)
        return None if found is None else address._replace(path=found + address.path.removeprefix(file))

    def _find_path(self, manifest: str, path: str, is_folder: bool) -> str | None:
        location = locate(path)
        if location.mounted_path is not None and self._is_inside(location.mounted_path):
            return path
        parts = [part for part in PurePath(location.split_query()[0]).parts if part not in ("/", "..")]
        depth = len(PurePath(manifest).relative_to(self.folder).parts)
        # A folder of arrays may itself be the one that was copied, and then no part of its name is left.
        for start in range(len(parts) + is_folder):
            for root in PurePath(manifest).parents[:depth]:
                if os.path.lexists(file_on_disk(candidate := os.path.join(root, *parts[start:]))):
                    belongs_below = start > 0 and os.path.isdir(os.path.join(root, parts[start - 1]))
                    return None if belongs_below or self._is_anothers(candidate, path) else candidate
        return None

    def _is_anothers(self, found: str, path: str) -> bool:
        """Whether it stands for a namesake in a folder above or below, as ``feats.h5`` is of ``aug/feats.h5``."""
        own = PurePath(os.path.abspath(path))
        other = self._stands_for.setdefault(found, own)
        if len(self._stands_for) > _MOST_REMEMBERED:
            self._stands_for.popitem(last=False)
        return own != other and (own.parent in other.parents or other.parent in own.parents)

    def _is_inside(self, path: str) -> bool:
        """By its name or by where that leads. A writer that is given a folder stores beside it, and that counts too."""
        return any(
            PurePath(spell(path)).is_relative_to(spell(self.folder)) or spell(path) == spell(archive_path(self.folder))
            for spell in (os.path.abspath, os.path.realpath)
        )


#: Arrays that a worker is sent at a time: enough that sending them costs little beside decoding them.
TASK_ARRAYS = 128


class Verdict(NamedTuple):
    """On one array: what it holds if it reads, and otherwise why it does not."""

    contents: Contents | None
    finding: Finding | None = None
    #: Nothing shows which of lilcom's arithmetics wrote it, and that matters.
    doubtful: bool = False

    @property
    def is_finite(self) -> bool:
        return self.contents is None or self.contents.peak < math.inf


def check_keys(arrays: list[tuple[str, str]]) -> list[tuple[str, str, Verdict]]:
    """Takes paths and keys, and gives each its verdict."""
    with OutageBudget().shared():
        return [(path, key, _check_array(path, key, footer=False)) for path, key in arrays]


def check_stretches(path: str, stretches: list[Stretch]) -> list[tuple[Stretch, Verdict]]:
    with OutageBudget().shared():
        return [(each, _check_stretch(path, each)) for each in stretches]


def _check_stretch(path: str, stretch: Stretch) -> Verdict:
    if isinstance(stretch, Record):
        return _check_array(path, stretch.key, footer=True)
    if isinstance(stretch, LaterRecord):
        return Verdict(None, finding_for(stretch.error, path, stretch.offset))
    if not stretch.unfinished:
        error = bad_record(path, stretch.offset, Malformed(f"{stretch.size} bytes hold no sound header"))
        return Verdict(None, finding_for(error, path, stretch.offset))
    message = (
        f"{path}: it ends unfinished, {stretch.size} bytes after byte {stretch.offset}. A writer that is running or "
        "was killed leaves this, and mode='a' removes it. So does a copy that stopped early: verify the manifest."
    )
    return Verdict(None, Finding(FindingKind.UNFINISHED, message, path, stretch.offset))


def _check_array(path: str, key: str, footer: bool) -> Verdict:
    offset, verdict = None, Verdict(None)
    try:
        parsed = checked_key(path, key)
        offset = parsed.offset
        with open_for_reading(path) as source:
            stored = open_bounded(source, parsed)
            verdict = Verdict(Contents.of(stored.layout.shape, stored.blocks(range(stored.layout.chunks))))
            if footer and not stored.has_intact_footer():
                raise bad_record(path, offset, Malformed("its footer is wrong, though its values read right"))
    except ChunkStoreError as error:
        return verdict._replace(finding=finding_for(error, path, offset, key))
    return verdict


_SCHEMA = """
CREATE TABLE archives (id INTEGER PRIMARY KEY, real_path BLOB UNIQUE, path BLOB, seen INTEGER DEFAULT 0);
CREATE TABLE verdicts (archive INTEGER, key TEXT, verdict BLOB, PRIMARY KEY (archive, key)) WITHOUT ROWID;
CREATE TABLE queued (archive INTEGER, offset INTEGER, key TEXT, PRIMARY KEY (archive, offset, key)) WITHOUT ROWID;
"""


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        self._db.executescript(_SCHEMA)
        #: The number of an archive, which all its spellings share.
        self.archive_id = functools.lru_cache(4096)(self._archive_id)

    def _archive_id(self, path: str) -> int:
        real = as_blob(locate(path).canonical())
        self._db.execute("INSERT OR IGNORE INTO archives (real_path, path) VALUES (?, ?)", (real, as_blob(path)))
        return int(self._db.execute("SELECT id FROM archives WHERE real_path = ?", (real,)).fetchone()[0])

    def path_of(self, archive: int) -> str:
        """As it was first spelt."""
        return from_blob(self._db.execute("SELECT path FROM archives WHERE id = ?", (archive,)).fetchone()[0])

    def first_sight(self, archive: int) -> bool:
        """True the first time that it is asked about an archive."""
        return self._db.execute("UPDATE archives SET seen = 1 WHERE id = ? AND NOT seen", (archive,)).rowcount == 1

    def begin_manifest(self) -> None:
        self._db.execute("DELETE FROM queued")

    def queue(self, archive: int, key: str) -> None:
        """Marks an array of the current manifest to be checked, unless it has a verdict."""
        if self.verdict(archive, key) is None:
            parsed = parse_key(key)
            self._db.execute(
                "INSERT OR IGNORE INTO queued VALUES (?, ?, ?)", (archive, parsed.offset if parsed else 0, key)
            )

    def queued(self) -> Iterator[tuple[str, str]]:
        """Paths and keys, in the order of the bytes on disk."""
        query = "SELECT path, key FROM queued JOIN archives ON id = archive ORDER BY archive, offset"
        return ((from_blob(path), key) for path, key in self._db.execute(query))

    def add_verdict(self, archive: int, key: str, verdict: Verdict) -> None:
        self._db.execute(
            "INSERT OR REPLACE INTO verdicts VALUES (?, ?, ?)", (archive, key, pickle.dumps(tuple(verdict)))
        )

    def verdict(self, archive: int, key: str) -> Verdict | None:
        row = self._db.execute("SELECT verdict FROM verdicts WHERE archive = ? AND key = ?", (archive, key)).fetchone()
        return Verdict(*pickle.loads(row[0])) if row else None
