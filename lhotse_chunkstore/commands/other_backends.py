"""What ``info`` finds out about arrays in other backends: the size of their files, and what Rice would take."""

import os
import shlex
import sqlite3
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import PurePath

from ..backends.base import SourceArray
from ..backends.file_state import FileState, look_at
from ..backends.table import Finder
from ..codec.layout import CodecId
from ..errors import ChunkStoreError
from ..failures import Problem
from ..features.sources import declared_by
from ..jobs.databases import DiskDict
from ..manifests.corpus import walk
from ..manifests.formats import without_ending
from ..manifests.items import digest
from ..manifests.references import Address, Reference
from .copy_encoding import CopyOptions
from .estimate import ArrayToCopy, SizeEstimator
from .inputs import OTHER_ENDINGS, Input

_RICE = CopyOptions(CodecId.RICE, tick_power=None, fused=None)


@dataclass
class OtherSummary:
    """The arrays in other backends. The fields are public: ``info --json`` prints them."""

    #: The number of arrays of each storage type whose files were found, and what those files and arrays come to.
    arrays: Counter[str] = field(default_factory=Counter)
    files: int = 0
    bytes: int = 0
    frames: int = 0
    values: int = 0
    #: The arrays that have no file to look at: those at URLs, from commands, in Shar, or with no reader.
    unsized_arrays: int = 0
    #: The files that have such a backend's ending, and that no manifest refers to.
    unreferenced_files: int = 0
    unreferenced_bytes: int = 0
    #: About what the manifests' arrays, ours too, would take after ``rice_commands``. None if there is no estimate.
    rice_bytes: int | None = None
    rice_commands: list[str] = field(default_factory=list)
    #: About what the same arrays take now, without whatever else their files hold.
    bytes_before_rice: int | None = None
    #: Whether some files were found elsewhere than the manifests say, so that those commands would miss them.
    has_moved_files: bool = False
    #: What went wrong in reading the sample, if anything did.
    warning: str | None = None


class OtherBackends:
    """Is given each of a survey's references to other backends, and then sums them up."""

    def __init__(self, database: sqlite3.Connection, finder: Finder) -> None:
        self._finder = finder
        self._summary = OtherSummary()
        self._estimator = SizeEstimator()
        #: The identities of the files, and the names of the arrays, that have been counted.
        self._counted: DiskDict[None] = DiskDict(database)
        #: The paths that were given, and have arrays in other backends, each with whether it is a folder.
        self._to_migrate: dict[str, bool] = {}

    @property
    def has_arrays(self) -> bool:
        """Whether any array's file was found, so that there will be an estimate."""
        return bool(self._summary.arrays)

    def take(self, manifest: Input, reference: Reference, address: Address, is_new: bool) -> Problem | None:
        """Counts an array of another backend, which is to be read at ``address``. Returns why it cannot be."""
        try:
            state = self._finder.state(address)
        except ChunkStoreError:  # no reader is registered
            state = FileState()
        if state.problem:
            return state.problem
        summary = self._summary
        if state.identity is None:
            summary.unsized_arrays += is_new
            return None
        self._to_migrate[manifest.folder or manifest.path] = manifest.folder is not None
        if is_new and self.sample(reference, address):
            summary.arrays[address.storage_type] += 1
            summary.frames += reference.declared_rows
            summary.values += reference.declared_values
            summary.has_moved_files |= address not in (reference.address, self._finder.location(reference.address))
            if self._counted.add(state.identity):
                summary.files += 1
                summary.bytes += state.size
        return None

    def take_unsized(self) -> None:
        """Counts an array that names no file."""
        self._summary.unsized_arrays += 1

    def sample(self, reference: Reference, address: Address) -> bool:
        """Adds an array of any backend to the estimate, and returns True, unless it is there in another spelling."""
        address, time_axis = self._finder.canonical(address), reference.time_axis or 0
        if not self._counted.add(digest([*address, time_axis])):
            return False
        backend, path = self._finder.backend(address.storage_type), self._finder.path_to_open(address)
        source = SourceArray(backend, path, address.key, declared_by(reference))
        self._estimator.add(ArrayToCopy(source, time_axis, reference.declared_values))
        return True

    def sum_up(self, folders: Iterable[str], named_files: Iterable[str]) -> OtherSummary:
        """Returns the summary, once all references are taken. It reads the sample if there is any other array."""
        summary = self._summary
        for path in chain(named_files, *map(walk, folders)):
            if path.endswith(OTHER_ENDINGS) and (state := look_at(path)).identity and self._counted.add(state.identity):
                summary.unreferenced_files += 1
                summary.unreferenced_bytes += state.size
        if self.has_arrays:
            estimate = self._estimator.estimate(_RICE)
            summary.rice_bytes, summary.warning = estimate.bytes, estimate.warning
            summary.bytes_before_rice = None if estimate.bytes is None else estimate.source_bytes
            summary.rice_commands = [_rice_command(*each) for each in self._to_migrate.items()]
        return summary


def _rice_command(path: str, is_folder: bool) -> str:
    """Returns the command that stores the arrays of a folder or a manifest in Rice, beside it."""
    if is_folder:
        has_a_name = PurePath(path).name not in ("", "..")
        outputs = [(str(PurePath(path)) if has_a_name else os.path.abspath(path)) + "_rice"]
    else:
        stem = without_ending(path)
        outputs = [f"{stem}_rice{path.removeprefix(stem)}", os.path.join(os.path.dirname(path), "feats_rice")]
    return shlex.join(["lhotse-chunkstore", "migrate", path, *outputs, "--recompress", "--codec", "rice"])
