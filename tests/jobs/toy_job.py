"""A job that is not a migration: it multiplies some rows of NumPy files by a gain.

A cut names its ``source`` file and its ``rows``, and gets a ``result``. Like an extraction, the job's sources are not
stored arrays. With ``to_files``, like an export, its results are not archives.
"""

import contextlib
import functools
import json
import os
import secrets
from dataclasses import dataclass

import numpy as np

from lhotse_chunkstore import Archive
from lhotse_chunkstore.backends.check import Declared
from lhotse_chunkstore.backends.file_state import look_at
from lhotse_chunkstore.codec.encoding import encode_array, rows_of
from lhotse_chunkstore.jobs.arrays import MadeArray, Need, Span
from lhotse_chunkstore.jobs.job import Editor, FileNames, Job, JobSettings, Maker, Options, SourceError, Wording
from lhotse_chunkstore.jobs.runner import run_job
from lhotse_chunkstore.jobs.worker import RunArchives
from lhotse_chunkstore.manifests.corpus import ManifestPair
from lhotse_chunkstore.manifests.reader import read_manifest, read_packed
from lhotse_chunkstore.manifests.references import Address

from ..support.archives import layout_for
from ..support.data import assert_same_bits, logmel


@dataclass
class ToyEditor(Editor):
    folder: str

    def needs(self, item):
        span = Span(*item["rows"])
        yield Need(Address("toy", item["source"], ""), span.stop - span.start, {"rows": item["rows"]}, span=span)

    def inspect(self, need):
        """The payload is the name of the array's record."""
        return look_at(need.source.path), f"{os.path.basename(need.source.path)} from {need.span.start}"

    def rewrite(self, item, arrays):
        (stored,) = arrays
        path = os.path.join(self.folder, stored.file)
        item["result"] = {"path": path, "key": stored.key, "first_row": stored.span.start}


class Scaling(Job):
    wording = Wording(
        noun="scaling",
        participle="scaled",
        activity="Scaling",
        busy="another scaling is writing here.",
        repaired="array[s] [was|were] scaled again.",
    )
    files = FileNames(journal=".scaling.sqlite", lock=".scaling.lock", mark="scaled-")

    def __init__(self, folder, gain, to_files=False):
        self.settings = JobSettings("scale", f"gain={gain} to_files={to_files}")
        self._folder = str(folder)
        self.editor = ToyEditor(self._folder)
        self._gain = gain
        self._to_files = to_files

    def read(self, manifests):
        return read_packed(manifests.input)

    def record_name(self, item):
        return item.payload()

    def maker(self, items, run_prefix):
        if self._to_files:
            return FileMaker(self._gain, self._folder, run_prefix)
        return ArchiveMaker(self._gain, RunArchives(self._folder, run_prefix))


@dataclass
class ArchiveMaker(Maker):
    gain: float
    archives: RunArchives

    def reusable(self, items):
        return [item for item in items if self.archives.is_intact(item.result, Declared(None))]

    @contextlib.contextmanager
    def open(self, items):
        with self.archives.open() as archive:
            yield functools.partial(self.make, archive)

    def make(self, archive, item):
        array = scaled(item, self.gain)
        layout = layout_for(array, tick_power=None)
        return archive.store(item, item.payload(), layout, encode_array(layout, rows_of(array)))


@dataclass
class FileMaker(Maker):
    gain: float
    folder: str
    run_prefix: str

    def reusable(self, items):
        return [item for item in items if self.loads(item.result)]

    def loads(self, made):
        try:
            np.load(os.path.join(self.folder, made.file))
        except (OSError, ValueError):
            return False
        return True

    def open(self, items):
        return contextlib.nullcontext(self.make)

    def make(self, item):
        array = scaled(item, self.gain)
        file = f"{self.run_prefix}{secrets.token_hex(8)}.npy"
        np.save(os.path.join(self.folder, file), array)
        return MadeArray("numpy_files", file, "", item.span, written_bytes=array.nbytes)


def scaled(item, gain):
    try:
        return np.load(item.source.path)[slice(*item.span)] * gain
    except ValueError as error:
        raise SourceError(f"{item.source.path}: {error}") from error


def load_result(cut):
    """The cut's rows, which may be only a part of the stored array."""
    path, key, first_row = cut["result"].values()
    array = Archive(path).read(key) if key else np.load(path)
    start, stop = cut["rows"]
    return array[start - first_row : stop - first_row]


class ToyCorpus:
    """Two sources of 100 rows, named a and b."""

    def __init__(self, root, to_files):
        self.root = root
        self.folder = root / "store"
        self._to_files = to_files
        for seed, source in enumerate("ab"):
            np.save(root / f"{source}.npy", logmel(100, 8, seed))

    def manifest(self, name, *spans):
        """Each span is a source's name, a start and a stop."""
        cuts = [
            {"id": f"{name}-{i}", "type": "MonoCut", "source": str(self.root / f"{source}.npy"), "rows": rows}
            for i, (source, *rows) in enumerate(spans)
        ]
        (self.root / f"{name}.jsonl").write_text("".join(json.dumps(cut) + "\n" for cut in cuts))
        return ManifestPair(str(self.root / f"{name}.jsonl"), str(self.root / f"{name}-scaled.jsonl"))

    def scale(self, *manifests, gain=2, **options):
        """Runs the job, and checks every cut that it wrote."""
        job = Scaling(self.folder, gain, self._to_files)
        totals = run_job(job, manifests, str(self.folder), Options(progress=False, **options))
        cuts = [cut for each in manifests for cut in outputs(each)]
        assert len(cuts) == totals.cuts - totals.skipped
        for cut in cuts:
            assert_same_bits(load_result(cut), np.load(cut["source"])[slice(*cut["rows"])] * gain)
        return totals


def outputs(manifests):
    return [entry.item for entry in read_manifest(manifests.output)]
