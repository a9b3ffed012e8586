"""Exports one array, on a worker.

A task writes files of its own, which take their names when it ends. So nothing that a manifest refers to is ever
opened for writing, which an HDF5 file would not survive a kill in.
"""

import contextlib
import functools
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from ..archive.reading import StoredArray
from ..backends import kaldi
from ..backends.base import Values
from ..backends.check import raise_unless_about_the_data
from ..backends.files import OpenFile
from ..backends.formats import BUILT_IN
from ..backends.sources import PlainArray, Role, SourceGroup, SourceReader, StreamedArray
from ..features.roles import ask_cut
from ..jobs.copying import blamed, blaming
from ..jobs.job import MadeArray, Order, Stored
from ..jobs.tidying import PARTIAL
from ..manifests.references import Address
from ..manifests.timing import MOST_FRAMES_MENDED
from ..storage.local_sink import sync_folder
from ..storage.oserrors import restate
from .files import Output, Payload
from .payloads import Unfit, Way, ways_to_store
from .report import Remark
from .scripts import is_kaldi_key
from .targets import TARGETS, Target

#: Characters of a cut's id that go into the name of its array.
_LONGEST_NAME = 48
#: Streams that are read back at a time.
_STREAMS_PER_READ = 256


class Receipt(NamedTuple):
    """What the journal keeps as an exported array's key. Lhotse's files have no checksums, so this has one."""

    digest: str
    #: The most that the export moved a value by.
    error: float
    rows: int
    #: As ``Output.write`` gave it.
    place: str

    def __str__(self) -> str:
        return " ".join(map(str, self))

    @classmethod
    def of(cls, stored: Stored) -> "Receipt":
        digest, error, rows, place = stored.key.split(" ", 3)
        return cls(digest, float(error), int(rows), place)


def address_of(stored: Stored, folder: str) -> Address:
    output = TARGETS[stored.storage_type].output
    return Address(
        stored.storage_type, *output.path_and_key(os.path.join(folder, stored.file), Receipt.of(stored).place)
    )


@dataclass
class Exporter:
    """The ``Maker`` for one task."""

    target: Target
    tick_power: int | None
    folder: str
    prefix: str
    sources: SourceGroup

    def unneeded(self, orders: list[Order]) -> Iterable[Order]:
        return ()

    def reusable(self, orders: list[Order]) -> Iterable[Order]:
        return (order for order in orders if order.reusable and self._is_unchanged(order.reusable))

    def _is_unchanged(self, stored: Stored) -> bool:
        hasher = xxhash.xxh3_64()
        try:
            for part in _read_back(address_of(stored, self.folder)):
                hasher.update(part)
        except Exception as error:  # every backend's library has exceptions of its own
            raise_unless_about_the_data(error)
            return False
        return hasher.hexdigest() == Receipt.of(stored).digest

    @contextlib.contextmanager
    def open(self, orders: list[Order]) -> Iterator[Callable[[Order], MadeArray]]:
        files = _TaskFiles(self.folder, f"{self.prefix}{secrets.token_hex(6)}")
        try:
            with contextlib.closing(files), OpenFile() as open_file:
                yield functools.partial(self._export, SourceReader(self.sources, open_file, ask_cut), files)
            files.publish()
        except OSError as error:
            raise restate(error, "write the exported arrays", self.folder) from error

    def _export(self, reader: SourceReader, files: "_TaskFiles", order: Order) -> MadeArray:
        source, role = self.sources.arrays[order.id], self.sources.roles[order.id]
        with blaming(source):
            array = reader.open(order.id)
            source_bytes = array.size()
        is_doubtful = isinstance(array, StreamedArray) and array.arithmetic.doubtful
        remarks = frozenset([Remark.DOUBTFUL] if is_doubtful else [])
        for way in blamed(source, ways_to_store(array, role.declared.type, self.target, self.tick_power)):
            with contextlib.suppress(Unfit):
                parts = blamed(source, array.checked(way.parts(), role.declared), passing=Unfit)
                stored, size = files.write(_name_in(way.target, role, array.rows, order.id), way, parts)
                return MadeArray(stored, size, source_bytes, array.links, remarks)
        raise AssertionError("the last way is never unfit")


def _name_in(target: Target, role: Role, rows: int, number: int) -> str:
    """Kaldi finds a cut's frames under its id. So that names a matrix only if the cut uses all of it."""
    frames = role.declared.frames or range(rows)
    is_the_cuts = role.declared.type is not None and frames.start == 0 and abs(frames.stop - rows) <= MOST_FRAMES_MENDED
    if target.storage_type == kaldi.STORAGE_TYPE and is_the_cuts and is_kaldi_key(role.cut_id):
        return role.cut_id
    return re.sub(r"[^\w.+-]", "_", role.cut_id, flags=re.ASCII)[:_LONGEST_NAME].lstrip(".") + f"-{number}"


class _TaskFiles:
    """One output for each backend that the task comes to need."""

    def __init__(self, folder: str, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._outputs: dict[str, Output] = {}
        self._used: set[str] = set()

    def write(self, name: str, way: Way, parts: Iterator[bytes]) -> tuple[Stored, int]:
        """Returns where the array will be, and its size."""
        target, array = way.target, way.array
        file = f"{self._stem}-{target.storage_type}{target.output.suffix}"
        if file not in self._outputs:
            self._outputs[file] = target.output(self._partial(file))
        hasher, size = xxhash.xxh3_64(b"" if target.is_lilcom else _described(array.dtype.str, array.shape)), 0

        def counted() -> Iterator[bytes]:
            nonlocal size
            for part in parts:
                hasher.update(part)
                size += len(part)
                yield part

        place = self._outputs[file].write(name, Payload(array.dtype, array.shape, counted()))
        self._used.add(file)
        return Stored(target.storage_type, file, str(Receipt(hasher.hexdigest(), way.error, array.rows, place))), size

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for output in self._outputs.values():
                stack.callback(output.close)

    def publish(self) -> None:
        """One that took no array stays partial, and goes when the run ends."""
        for file in self._used:
            os.rename(self._partial(file), os.path.join(self._folder, file))
        sync_folder(self._partial(""))

    def _partial(self, file: str) -> str:
        return os.path.join(self._folder, f".{file}{PARTIAL}")


def _described(dtype: str, shape: tuple[int, ...]) -> bytes:
    return f"{dtype} {tuple(shape)}".encode()


def _read_back(address: Address) -> Iterator[bytes]:
    """What went into the array's digest."""
    with OpenFile() as open_file:
        opened = BUILT_IN[address.storage_type].open(address.path, address.key, open_file)
        if isinstance(opened, Values):
            yield _described(opened.dtype.str, opened.shape)
            yield from (block.tobytes() for block in PlainArray(opened).blocks())
            return
        assert not isinstance(opened, StoredArray)
        for first in range(0, len(opened), _STREAMS_PER_READ):
            yield from opened.read(first, first + _STREAMS_PER_READ)
