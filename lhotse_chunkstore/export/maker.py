"""Exports one array, on a worker.

A task writes files of its own, which take their names when it ends. So nothing that a manifest refers to is ever
opened for writing, which an HDF5 file would not survive a kill in.
"""

import contextlib
import functools
import os
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from ..archive.reading import StoredArray
from ..foreign.base import Values
from ..foreign.files import OpenFile
from ..foreign.formats import BUILT_IN
from ..foreign.sources import PlainArray, SourceGroup, SourceReader, StreamedArray
from ..jobs.copying import blamed, blaming
from ..jobs.job import MadeArray, Order, Stored
from ..jobs.tidying import PARTIAL
from ..manifests.references import Address
from ..storage.local_sink import sync_folder
from ..storage.oserrors import restate
from .files import Output, Payload
from .payloads import Unfit, Way, ways_to_store
from .report import Remark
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


class Role(NamedTuple):
    """What the first cut that needs an array says of it."""

    cut_id: str
    is_features: bool


@dataclass
class Exporter:
    """The ``Maker`` for one task."""

    target: Target
    tick_power: int | None
    folder: str
    prefix: str
    sources: SourceGroup
    #: By the ids of the orders.
    roles: dict[int, Role]

    def is_needed(self, order: Order) -> bool:
        return True

    def is_sound(self, stored: Stored) -> bool:
        hasher = xxhash.xxh3_64()
        try:
            for part in _read_back(address_of(stored, self.folder)):
                hasher.update(part)
        except (MemoryError, ImportError):
            raise
        except Exception:  # every backend's library has exceptions of its own
            return False
        return hasher.hexdigest() == Receipt.of(stored).digest

    @contextlib.contextmanager
    def open(self, orders: list[Order]) -> Iterator[Callable[[Order], MadeArray]]:
        files = _TaskFiles(self.folder, f"{self.prefix}{secrets.token_hex(4)}")
        try:
            with contextlib.closing(files), OpenFile() as open_file:
                yield functools.partial(self._export, SourceReader(self.sources, open_file), files)
            files.publish()
        except OSError as error:
            raise restate(error, "write the exported arrays", self.folder) from error

    def _export(self, reader: SourceReader, files: "_TaskFiles", order: Order) -> MadeArray:
        source, (cut_id, is_features) = self.sources.arrays[order.id], self.roles[order.id]
        with blaming(source):
            array = reader.open(order.id)
            source_bytes = array.size()
        name = re.sub(r"[^\w.+-]", "_", cut_id, flags=re.ASCII)[:_LONGEST_NAME].lstrip(".") + f"-{order.id}"
        is_doubtful = isinstance(array, StreamedArray) and array.arithmetic.doubtful
        remarks = frozenset([Remark.DOUBTFUL] if is_doubtful else [])
        for way in ways_to_store(array, is_features, self.target, self.tick_power):
            with contextlib.suppress(Unfit):
                stored, size = files.write(name, way, blamed(source, way.parts(), passing=Unfit))
                return MadeArray(stored, size, source_bytes, array.links, remarks)
        raise AssertionError("the last way is never unfit")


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
