"""A job that is not a migration: it multiplies some rows of NumPy files by a gain.

A cut names its ``source`` file and its ``rows``, and gets a ``result``. Like an extraction, the job's sources are not
stored arrays. With ``to_files``, like an export, its results are not archives.
"""

import contextlib
import functools
import os
import secrets
from typing import NamedTuple

import numpy as np

from lhotse_chunkstore import Archive
from lhotse_chunkstore.backends.files import look_at
from lhotse_chunkstore.codec.encoding import encode_array, rows_of
from lhotse_chunkstore.jobs.job import (
    ArrayId,
    FileNames,
    Job,
    JobSettings,
    MadeArray,
    Need,
    SourceError,
    Span,
    Stored,
    Wording,
)
from lhotse_chunkstore.jobs.worker import RunArchives
from lhotse_chunkstore.manifests.reader import read_manifest
from lhotse_chunkstore.manifests.references import Address

from ..support.archives import layout_for


class Scaling(Job):
    wording = Wording(noun="scaling", participle="scaled", activity="Scaling", busy="another scaling is writing here.")
    files = FileNames(journal=".scaling.sqlite", lock=".scaling.lock", mark="scaled-")

    def __init__(self, folder, gain, to_files=False):
        self.settings = JobSettings("scale", f"gain={gain} to_files={to_files}")
        self._folder = str(folder)
        self._gain = gain
        self._to_files = to_files

    def read(self, manifests):
        return read_manifest(manifests.input)

    def begin(self, scratch):
        pass

    def needs(self, item):
        span = Span(*item["rows"])
        yield Need(ArrayId(Address("toy", item["source"], ""), span), span.stop - span.start, {"rows": item["rows"]})

    def inspect(self, need):
        return look_at(need.array.source.path)

    def record_name(self, array):
        return record_name(array)

    def maker(self, orders, run_prefix):
        if self._to_files:
            return FileMaker(self._gain, self._folder, run_prefix)
        return ArchiveMaker(self._gain, RunArchives(self._folder, run_prefix))

    def rewrite(self, item, results):
        ((_, stored),) = results
        path = os.path.join(self._folder, stored.file)
        item["result"] = {"path": path, "key": stored.key, "first_row": stored.span.start}


class ArchiveMaker(NamedTuple):
    gain: float
    archives: RunArchives

    def unneeded(self, orders):
        return []

    def reusable(self, orders):
        return [order for order in orders if self.archives.reads_whole(order.reusable)]

    @contextlib.contextmanager
    def open(self, orders):
        with self.archives.open() as archive:
            yield functools.partial(self.make, archive)

    def make(self, archive, order):
        array = scaled(order.array, self.gain)
        layout = layout_for(array, tick_power=None)
        stored, written = archive.store(order, record_name(order.array), layout, encode_array(layout, rows_of(array)))
        return MadeArray(stored, written, array.nbytes, links={})


class FileMaker(NamedTuple):
    gain: float
    folder: str
    run_prefix: str

    def unneeded(self, orders):
        return []

    def reusable(self, orders):
        return [order for order in orders if self.loads(order.reusable)]

    def loads(self, stored):
        try:
            np.load(os.path.join(self.folder, stored.file))
        except (OSError, ValueError):
            return False
        return True

    def open(self, orders):
        return contextlib.nullcontext(self.make)

    def make(self, order):
        array = scaled(order.array, self.gain)
        file = f"{self.run_prefix}{secrets.token_hex(8)}.npy"
        np.save(os.path.join(self.folder, file), array)
        return MadeArray(Stored("numpy_files", file, "", order.array.span), array.nbytes, array.nbytes, links={})


def record_name(array):
    return os.path.basename(array.source.path)


def scaled(array, gain):
    try:
        return np.load(array.source.path)[slice(*array.span)] * gain
    except ValueError as error:
        raise SourceError(f"{array.source.path}: {error}") from error


def load_result(cut):
    """The cut's rows, which may be only a part of the stored array."""
    path, key, first_row = cut["result"].values()
    array = Archive(path).read(key) if key else np.load(path)
    start, stop = cut["rows"]
    return array[start - first_row : stop - first_row]
