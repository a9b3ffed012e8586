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
from ...manifests.reader import Packed, pack, read_manifest, read_packed, unpack
from ...manifests.references import all_references
from ...manifests.shar import Shards
from ...progress import progress_bar
from ...storage.locations import StrPath
from ...storage_types import SHAR_MEMBER

#: A manifest as a user gives it: the path of a file or of a Shar folder, or one of Lhotse's sets.
Manifest = StrPath | Iterable[Any]

_BROKEN_RECORDING = Problem(Failure.NOT_A_CUT, "it is a recording with no id, duration or channels. Mend the line")
_NO_RECORDINGS = "supervisions go with a manifest of recordings, and this is not a recording. Leave them out"


def name_of(manifest: Manifest) -> str:
    """Returns what messages call a manifest: its path, or the class of its set."""
    return os.fspath(manifest) if isinstance(manifest, (str, os.PathLike)) else f"the {type(manifest).__name__}"


class InputCuts:
    """The cuts of a manifest of cuts, of one of recordings with its supervisions, or of Shar.

    A set is gone through once and saved in ``scratch``, since a lazy one may give other cuts the next time.
    ``keeps_features`` says whether the output may refer to the input's features.
    """

    def __init__(
        self,
        manifest: Manifest,
        supervisions: Manifest | None,
        scratch: sqlite3.Connection,
        progress: bool,
        keeps_features: bool,
    ) -> None:
        self.name = name_of(manifest)
        self._scratch = scratch
        self._is_file = isinstance(manifest, (str, os.PathLike))
        self._has_supervisions = supervisions is not None
        self._keeps_features = keeps_features
        self._supervision_count = self._attached_count = self._sum_of_ids = 0
        self._shards = Shards()
        #: The files of Shar's cuts, if the input is Shar.
        self._shar_manifests = self._find_shar_manifests() if self._is_file else []
        if not self._is_file:
            scratch.execute("CREATE TABLE items (item BLOB)")
            for entry in _read_with_progress(manifest, progress):
                scratch.execute("INSERT INTO items VALUES (?)", pack(entry)[1:])
                self._sum_of_ids += int(digest(entry.label), 16)
        if supervisions is not None:
            self._save_supervisions(supervisions, progress)

    def __iter__(self) -> Iterator[Entry]:
        """Yields the cuts."""
        return (as_cut(unpack(packed), position) for position, packed in enumerate(self.packed()))

    def packed(self) -> Iterator[Packed]:
        """Yields the items, of which ``as_cut`` has yet to make cuts."""
        items: Iterator[Packed]
        if self._shar_manifests:
            items = self._shar_cuts()
        elif self._is_file:
            items = read_packed(self.name)
        else:
            items = self._scratch.execute("SELECT rowid, item FROM items ORDER BY rowid")
        return self._with_supervisions(items) if self._has_supervisions else items

    def files(self) -> Iterator[str]:
        """Yields the files that an input of Shar consists of."""
        for manifest in self._shar_manifests:
            yield manifest
            yield from self._shards.fields_of(manifest).values()

    @property
    def identity(self) -> str:
        """The text that tells this input from others: a file's real path, or a digest of a set's ids in any order."""
        return os.path.realpath(self.name) if self._is_file else f"a set {self._sum_of_ids:x}"

    @property
    def unattached_supervisions(self) -> int:
        """The number of supervisions that name a recording that is not there. It is right after a whole pass."""
        return max(0, self._supervision_count - self._attached_count)

    def _find_shar_manifests(self) -> list[str]:
        """Returns the shards of a folder, or the one that was named if it has its audio beside it."""
        try:
            if not os.path.isdir(self.name):
                return [self.name] if "recording" in self._shards.fields_of(self.name) else []
            manifests = self._shards.in_folder(self.name)
        except OSError as error:
            raise ManifestError(
                f"{error.filename}: cannot list it: {error.strerror}. Check its permissions."
            ) from error
        if not manifests:
            raise ManifestError(f"{self.name}: it is a folder, and not Shar's. Name one manifest at a time.")
        return manifests

    def _shar_cuts(self) -> Iterator[Packed]:
        """Yields the cuts shard by shard. The lines of a folder are counted through all its shards."""
        lines_before = 0
        for manifest in self._shar_manifests:
            line = 0
            for entry in self._shards.read_for_output(manifest):
                line = entry.line
                self._check_stays_readable(manifest, entry)
                yield pack(entry._replace(line=lines_before + line))
            lines_before += line

    def _check_stays_readable(self, manifest: str, entry: Entry) -> None:
        """Raises if the output would refer to an array in Shar's tar files, which Lhotse could not load from there."""
        for reference in all_references(entry.item):
            is_replaced = reference.fields is entry.item.get("features") and not self._keeps_features
            if reference.fields.get("storage_type") == SHAR_MEMBER and not is_replaced:
                raise ManifestError(
                    f"{name_line(manifest, entry.line, entry.label)}: it has an array in {reference.path_text}, which "
                    "the output could not refer to. Run `lhotse-chunkstore migrate` on the shards first, and extract "
                    "from its output."
                )

    def _with_supervisions(self, recordings: Iterator[Packed]) -> Iterator[Packed]:
        self._attached_count = 0
        for position, entry in enumerate(map(unpack, recordings)):
            if not (entry.problem or "sources" in entry.item):
                raise ManifestError(f"{name_line(self.name, entry.line, entry.label)}: {_NO_RECORDINGS}.")
            cut = as_cut(entry, position)
            if not cut.problem:
                cut.item["supervisions"] = self._supervisions_of(entry.item["id"])
            yield pack(cut)
        if self._supervision_count and not self._attached_count:
            raise ManifestError(
                f"{self.name}: none of the supervisions is of one of its recordings. Give the supervisions that go "
                "with them, or leave them out."
            )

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

    def _supervisions_of(self, recording: object) -> list[Item]:
        query = "SELECT item FROM supervisions WHERE recording = ? ORDER BY rowid"
        found = [pickle.loads(item) for (item,) in self._scratch.execute(query, (as_blob(str(recording)),))]
        self._attached_count += len(found)
        return found


def as_cut(entry: Entry, position: int) -> Entry:
    """Returns a recording as the cut that ``CutSet.from_manifests`` makes of it, or its own entry with a problem.

    Any other entry stays as it is.
    """
    recording = entry.item
    if "sources" not in recording:
        return entry
    with contextlib.suppress(KeyError, TypeError):
        in_sources = sorted(channel for source in recording["sources"] for channel in source["channels"])
        channels = list(recording.get("channel_ids") or in_sources)
        cut = {
            "id": f"{recording['id']}-{position}",
            "start": 0,
            "duration": recording["duration"],
            "channel": channels[0] if len(channels) == 1 else channels,
            "supervisions": [],
            "recording": recording,
            "type": "MonoCut" if len(channels) == 1 else "MultiCut",
        }
        return Entry(entry.line, cut)
    return entry._replace(problem=_BROKEN_RECORDING)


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
