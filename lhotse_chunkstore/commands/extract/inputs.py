"""An extraction's input, as cuts in plain data that can be read any number of times."""

import contextlib
import json
import os
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import ManifestError
from ...failures import Failure, Problem
from ...jobs.databases import as_blob
from ...manifests.items import Entry, Item, digest, name_line
from ...manifests.reader import read_manifest
from ...progress import progress_bar
from ...storage.locations import StrPath

#: A manifest as a user gives it: the path of a file, or one of Lhotse's sets.
Manifest = StrPath | Iterable[Any]

_BROKEN_RECORDING = Problem(Failure.NOT_A_CUT, "it is a recording with no id, duration or channels. Mend the line")
_NO_RECORDINGS = "supervisions go with a manifest of recordings, and this is not a recording. Leave them out"


def name_of(manifest: Manifest) -> str:
    """Returns what messages call a manifest: its path, or the class of its set."""
    return os.fspath(manifest) if isinstance(manifest, (str, os.PathLike)) else f"the {type(manifest).__name__}"


class InputCuts:
    """The cuts of a manifest of cuts, or of one of recordings with its supervisions.

    A set is gone through once and saved in ``scratch``, since a lazy one may give other cuts the next time.
    """

    def __init__(
        self, manifest: Manifest, supervisions: Manifest | None, scratch: sqlite3.Connection, progress: bool
    ) -> None:
        self.name = name_of(manifest)
        self._scratch = scratch
        self._is_file = isinstance(manifest, (str, os.PathLike))
        self._has_supervisions = supervisions is not None
        self._supervision_count = self._attached_count = self._sum_of_ids = 0
        if not self._is_file:
            scratch.execute("CREATE TABLE items (item BLOB)")
            for entry in _read_with_progress(manifest, progress):
                scratch.execute("INSERT INTO items VALUES (?)", (pickle.dumps(entry.item),))
                self._sum_of_ids += int(digest(entry.label), 16)
        if supervisions is not None:
            self._save_supervisions(supervisions, progress)

    def __iter__(self) -> Iterator[Entry]:
        """Yields the cuts. Each recording becomes the cut that ``CutSet.from_manifests`` makes of it."""
        self._attached_count = 0
        entries = read_manifest(self.name) if self._is_file else self._saved_entries()
        for position, entry in enumerate(entries):
            if "sources" in entry.item:
                yield self._as_cut(entry, position)
            elif self._has_supervisions and not entry.problem:
                raise ManifestError(f"{name_line(self.name, entry.line, entry.label)}: {_NO_RECORDINGS}.")
            else:
                yield entry

    @property
    def identity(self) -> str:
        """The text that tells this input from others: a file's real path, or a digest of a set's ids in any order."""
        return os.path.realpath(self.name) if self._is_file else f"a set {self._sum_of_ids:x}"

    @property
    def unattached_supervisions(self) -> int:
        """The number of supervisions that name a recording that is not there. It is right after a whole pass."""
        return max(0, self._supervision_count - self._attached_count)

    def _saved_entries(self) -> Iterator[Entry]:
        rows = self._scratch.execute("SELECT rowid, item FROM items ORDER BY rowid")
        return (Entry(line, pickle.loads(item)) for line, item in rows)

    def _save_supervisions(self, supervisions: Manifest, progress: bool) -> None:
        """Saves the supervisions by recording, so that the two manifests need not be in one order."""
        self._scratch.execute("CREATE TABLE supervisions (recording BLOB, item BLOB)")
        for entry in _read_with_progress(supervisions, progress):
            if entry.problem or not entry.item.keys() >= {"recording_id", "id", "start", "duration"}:
                problem = entry.problem or "it is not a supervision. Check the path, or mend the line"
                raise ManifestError(f"{name_line(name_of(supervisions), entry.line)}: {problem}.")
            row = as_blob(str(entry.item["recording_id"])), pickle.dumps(entry.item)
            self._scratch.execute("INSERT INTO supervisions VALUES (?, ?)", row)
            self._supervision_count += 1
        self._scratch.execute("CREATE INDEX by_recording ON supervisions (recording)")

    def _as_cut(self, entry: Entry, position: int) -> Entry:
        """Returns the cut for a whole recording, or the recording's own entry with a problem."""
        recording = entry.item
        with contextlib.suppress(KeyError, TypeError):
            in_sources = sorted(channel for source in recording["sources"] for channel in source["channels"])
            channels = list(recording.get("channel_ids") or in_sources)
            cut = {
                "id": f"{recording['id']}-{position}",
                "start": 0,
                "duration": recording["duration"],
                "channel": channels[0] if len(channels) == 1 else channels,
                "supervisions": self._supervisions_of(recording["id"]),
                "recording": recording,
                "type": "MonoCut" if len(channels) == 1 else "MultiCut",
            }
            return Entry(entry.line, cut)
        return entry._replace(problem=_BROKEN_RECORDING)

    def _supervisions_of(self, recording: object) -> list[Item]:
        if not self._has_supervisions:
            return []
        query = "SELECT item FROM supervisions WHERE recording = ? ORDER BY rowid"
        found = [pickle.loads(item) for (item,) in self._scratch.execute(query, (as_blob(str(recording)),))]
        self._attached_count += len(found)
        return found


def _read_with_progress(manifest: Manifest, progress: bool) -> Iterator[Entry]:
    """Yields the items of a file or a set.

    A set's come as they would from its file, so what no file can hold is refused before any work.
    """
    name = name_of(manifest)
    with progress_bar("Reading", " items", progress) as bar:
        if isinstance(manifest, (str, os.PathLike)):
            entries = read_manifest(name)
        else:
            entries = (_as_entry(name, line, each) for line, each in enumerate(manifest, 1))
        for entry in entries:
            yield entry
            bar.update()


def _as_entry(name: str, line: int, member: Any) -> Entry:
    if not hasattr(member, "to_dict"):
        raise TypeError(f"Give a manifest's path, or a Lhotse set such as a CutSet, not {name} of {member!r:.80}.")
    try:
        text = json.dumps(member.to_dict(), default=_path_as_text)
        return Entry(line, json.loads(text))
    except TypeError as error:
        raise ManifestError(
            f"{name_line(name, line, member.id)}: a manifest cannot hold it ({error}). If its audio or arrays are in "
            "memory, store them first, as with CutSet.save_audios."
        ) from None


def _path_as_text(value: object) -> str:
    """Returns a path as JSON can hold it. ``CutSet.from_shar`` gives each cut the path of its shard."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    raise TypeError(f"it has a value of type {type(value).__name__}")
