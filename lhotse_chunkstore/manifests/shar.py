"""Lhotse Shar: ``cuts.N.jsonl.gz`` holds cuts, and each ``FIELD.N.tar`` or ``FIELD.N.jsonl.gz`` one field of them.

A tar file has two members for each cut, in the cuts' order: the data, and its manifest. ``Shards`` reads the cuts with
references to those members, which ``SharMembers`` can open.
"""

import contextlib
import functools
import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any

import numpy as np

from ..codec.lilcom_stream import read_header
from ..errors import ManifestError
from ..failures import Failure, Problem
from ..storage.disk_table import DiskTable
from ..storage_types import SHAR_MEMBER
from . import limits, marks
from .formats import NotUtf8
from .items import Entry, Item, name_line
from .reader import Packed, pack, read_manifest, read_packed
from .references import Address, Reference, audio_sources

#: The name of a file of Shar, such as "features.000001.tar". Its shard is ".000001", and may be empty.
_FILE_NAME = re.compile(r"(?P<field>[^.]+)(?P<shard>(\..*?)?)\.(?P<kind>tar|jsonl)(\.gz|\.bz2|\.xz)?")
#: The fields that a cut has at its top level, and not under ``custom``.
_OWN_FIELDS = ("recording", "features")
#: The bytes that are read for the header of a lilcom stream, which is always shorter.
_HEADER_BYTES = 256
#: The errors that reading a damaged file of a field can raise.
_DAMAGE = (OSError, EOFError, tarfile.TarError, ValueError, LookupError, TypeError, AttributeError, RecursionError)

#: The contents of a field's file: for each cut, its id and the field's value, or None if it has none.
_FieldValues = Generator[tuple[str, Any], None, None]


class BrokenShard(ManifestError):
    """The error for a shard that lacks cuts which its fields have. The cuts read before it are whole."""


class Shards:
    """The finder and reader of Shar's shards. It serves one run, in which it lists a folder once for all its shards."""

    def __init__(self) -> None:
        self._files_by_shard = functools.lru_cache(4)(_files_by_shard)
        self._common_fields = functools.lru_cache(4)(self._find_common_fields)

    def in_folder(self, folder: str) -> list[str]:
        """Returns the files of cuts that have fields, including any that is missing beside its fields."""
        manifests = []
        for shard, files in self._files_by_shard(folder).items():
            manifest = files.get("cuts") or os.path.join(folder, f"cuts{shard}.jsonl.gz")
            if self.fields_of(manifest):
                manifests.append(manifest)
        return sorted(manifests)

    def lost_among(self, files: Iterable[str]) -> list[str]:
        """Returns the files of cuts that are missing beside the tar files among these."""
        folders = dict.fromkeys(os.path.dirname(path) for path in files if _is_tar(path))
        return [path for folder in folders for path in self.in_folder(folder) if not os.path.lexists(path)]

    def fields_of(self, manifest: str) -> dict[str, str]:
        """Returns the file of each field of a shard, which may be missing. Any other manifest has none."""
        folder = os.path.dirname(manifest)
        name = _FILE_NAME.fullmatch(os.path.basename(manifest))
        if not name or (name["field"], name["kind"]) != ("cuts", "jsonl") or not os.path.isdir(folder or "."):
            return {}
        shard = name["shard"]
        files = self._files_by_shard(folder).get(shard, {})
        if not _is_numbered(shard):
            return {field: path for field, path in files.items() if field != "cuts" and _starts_with(path, manifest)}
        common = self._common_fields(folder).items()
        return {field: files.get(field) or os.path.join(folder, field + shard + ending) for field, ending in common}

    def read(self, manifest: str) -> Iterator[Entry]:
        """Yields the entries of any manifest. A shard's cuts get their fields, as from ``CutSet.from_shar``.

        Raises BrokenShard for a shard whose fields have cuts that it lacks.
        """
        files = self.fields_of(manifest)
        if not files:
            yield from read_manifest(manifest)
            return
        if not os.path.exists(manifest):
            raise BrokenShard(f"{manifest}: it is missing, and {min(files.values())} is there. Restore the shard.")
        with contextlib.ExitStack() as stack:
            fields = [stack.enter_context(contextlib.closing(_FieldFile(name, path))) for name, path in files.items()]
            for entry in read_manifest(manifest):
                problems = [field.fill(entry) for field in fields]
                if "recording" not in files and marks.has_longer_recording(entry.item):
                    marks.set_mark(entry.item, marks.SHAR_SEGMENT)
                first_problem = next(filter(None, [entry.problem, *problems]), None)
                yield entry._replace(problem=first_problem)
            for field in fields:
                field.check_ended(manifest)

    def read_for_output(self, manifest: str) -> Iterator[Entry]:
        """Does the same for cuts that go into a new manifest, which names their audio by its member of a tar file.

        Raises ManifestError if two members have one name, since Lhotse would load the later for both cuts.
        """
        in_tars = tuple(f"{path}/" for path in self.fields_of(manifest).values() if _is_tar(path))
        with contextlib.closing(DiskTable()) as seen:
            for entry in self.read(manifest):
                paths = {str(source["source"]) for source in audio_sources(entry.item)}
                for member in (os.fsencode(path) for path in paths if path.startswith(in_tars)):
                    if seen.values(member):
                        raise ManifestError(
                            f"{name_line(manifest, entry.line, entry.label)}: an earlier cut of the shard has this "
                            "id, so a manifest could not tell their audio apart. Write the shards with distinct ids."
                        )
                    seen.add(member, b"")
                yield entry

    def read_packed(self, manifest: str) -> Iterator[Packed]:
        """Yields the entries of ``read_for_output``, packed."""
        return map(pack, self.read_for_output(manifest)) if self.fields_of(manifest) else read_packed(manifest)

    def _find_common_fields(self, folder: str) -> dict[str, str]:
        """Returns the fields that any numbered shard has, and so all must, with the endings of their files' names."""
        endings: dict[str, str | None] = {"cuts": None}
        for shard, files in self._files_by_shard(folder).items():
            if not (_is_numbered(shard) and "cuts" in files):
                continue
            for field, path in files.items():
                if field not in endings:
                    is_field = _is_tar(path) or _starts_with(path, files["cuts"])
                    endings[field] = os.path.basename(path).removeprefix(field + shard) if is_field else None
        return {field: ending for field, ending in endings.items() if ending}


class _FieldFile:
    """One field's file, read in step with the cuts."""

    def __init__(self, name: str, path: str) -> None:
        self._name, self._path = name, path
        self._values = _values_in(path, name)
        #: The cause that is given for each cut once the values have run out.
        self._cause_at_end = "it ends before this cut"

    def close(self) -> None:
        self._values.close()

    def fill(self, entry: Entry) -> Problem | None:
        """Puts the field's next value into the entry's cut, and returns the problem if it cannot.

        Call it for each line, intact or not, so that the two files stay in step.
        """
        try:
            cut_id, value = next(self._values)
        except StopIteration:
            return self._problem(self._cause_at_end)
        except NotUtf8:
            raise  # the cuts can be saved by converting the file, so they are not to be skipped
        except _DAMAGE as error:
            self._cause_at_end = f"it cannot be read as far as this cut ({error})"
            return self._problem(self._cause_at_end)
        if cut_id != entry.label and not entry.problem:
            return self._problem(f"it has cut {str(cut_id)[:80]!r} in this one's place")
        if value is None or entry.problem:
            return None
        if self._name in _OWN_FIELDS:
            entry.item[self._name] = value
        else:
            custom = entry.item.get("custom")
            entry.item["custom"] = {**(custom if isinstance(custom, dict) else {}), self._name: value}
        return None

    def check_ended(self, manifest: str) -> None:
        """Raises BrokenShard if the field has more cuts. Call it after the manifest's last line."""
        extra = None
        with contextlib.suppress(*_DAMAGE):  # no cut needs what is damaged there
            extra = next(self._values, None)
        if extra:
            raise BrokenShard(
                f"{manifest}: it ends before cut {str(extra[0])[:80]!r}, which {self._path} has. Restore the shard."
            )

    def _problem(self, cause: str) -> Problem:
        remedy = "Restore the shard" if self._path.endswith((".tar", ".jsonl", ".jsonl.gz")) else "Decompress it"
        return Problem(Failure.CORRUPT, f"{self._path}: {cause}. {remedy}")


def _files_by_shard(folder: str) -> dict[str, dict[str, str]]:
    """Returns the paths in a folder that are named as Shar's, by their shard and then by their field."""
    files: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(os.listdir(folder or ".")):
        parts = _FILE_NAME.fullmatch(name)
        if parts and os.path.isfile(path := os.path.join(folder, name)):
            files[parts["shard"]][parts["field"]] = path
    return dict(files)


def _is_tar(path: str) -> bool:
    return ".tar" in os.path.basename(path)[-len(".tar.bz2") :]


def _is_numbered(shard: str) -> bool:
    return shard[1:].isdigit()


def _starts_with(path: str, manifest: str) -> bool:
    """Returns whether a file that is named as a field starts with the same cut as the manifest.

    Other files have such names too, as ``backup.tar`` and ``recordings.1.jsonl.gz`` do. One that cannot be decoded
    counts as a field, so that reading it fails and the cuts do not lose it unnoticed.
    """
    try:
        with contextlib.closing(_values_in(path, "")) as values:
            cut_id, _ = next(values)
        return cut_id == next(read_manifest(manifest)).label
    except NotUtf8:
        return True
    except (*_DAMAGE, StopIteration):
        return False


def _values_in(path: str, field: str) -> _FieldValues:
    return _values_in_tar(path) if _is_tar(path) else _values_in_jsonl(path, field)


def _values_in_jsonl(path: str, field: str) -> _FieldValues:
    for entry in read_manifest(path):
        if entry.problem:
            raise ManifestError(f"line {entry.line}: {entry.problem}")
        yield entry.item["cut_id"], entry.item.get(field)


def _values_in_tar(path: str) -> _FieldValues:
    with open(path, "rb") as file, tarfile.open(fileobj=file, mode="r:") as tar:
        while data := tar.next():
            described = tar.next()
            tar.members.clear()  # type: ignore[attr-defined]  # it would keep them all
            if described is None:
                return
            value = None if data.name.endswith(".nodata") else _manifest_of(path, file, data, described)
            yield os.path.splitext(data.name)[0], value


def _manifest_of(path: str, file: IO[bytes], data: tarfile.TarInfo, described: tarfile.TarInfo) -> Item:
    """Returns the manifest in the member ``described``, changed to point at the member ``data``.

    Audio gets the member's path, given which Lhotse reads it from inside the tar file.
    """
    file.seek(described.offset_data)
    manifest: Item = json.loads(file.read(min(described.size, limits.LONGEST_ITEM)))
    if "sources" in manifest:
        manifest["sources"][0].update(type="file", source=f"{path}/{data.name}")
        return manifest
    reference = Reference(manifest.get("array", manifest), manifest)
    reference.point_at(Address(SHAR_MEMBER, path, f"{data.offset_data},{data.size},{data.name}"))
    file.seek(data.offset_data)
    with contextlib.suppress(*_DAMAGE):  # reported when the array is read
        # Shar stores only a cut's own rows, and declares those of the array that it took them from.
        shape = read_header(file.read(_HEADER_BYTES)).shape if data.name.endswith(".llc") else _npy_shape(file)
        if reference.is_features:
            if len(shape) == 2:
                reference.fields["num_frames"] = shape[0]
        elif (axis := reference.time_axis) is not None and axis < len(shape):
            reference.fields["shape"][axis] = shape[axis]
    return manifest


def _npy_shape(file: IO[bytes]) -> tuple[int, ...]:
    npy: Any = np.lib.format
    npy.read_magic(file)
    return tuple(npy.read_array_header_1_0(file)[0])
