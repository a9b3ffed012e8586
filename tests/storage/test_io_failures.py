"""Fail the first I/O call, then the second, and so on, and check the promise each time."""

import contextlib
import errno
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from lhotse_chunkstore import ArchiveIOError, ChunkStoreReader, ChunkStoreWriter, close_handles
from lhotse_chunkstore.archive.contents import Record, records_and_gaps

from ..support.data import assert_within_half_tick, logmel
from ..support.processes import python

CALLS = ["open", "stat", "fstat", "pread", "pwrite", "ftruncate", "fsync"]
ARRAYS = [logmel(40, seed=i) for i in range(4)]


class Faults:
    """From the Nth call on: fail it, fail it and all later ones, or transfer half of what is asked."""

    def __init__(self, patch, nth, kind):
        self.left, self.kind, self.failed = nth, kind, []
        for name in CALLS:
            patch.setattr(os, name, self.wrap(name, getattr(os, name)))

    def wrap(self, name, real):
        def call(*arguments, **options):
            self.left -= 1
            if self.left >= 0 or (self.kind == "once" and self.left < -1):
                return real(*arguments, **options)
            if self.kind != "short" and not (self.kind == "full" and name != "pwrite"):
                if self.kind == "full" and not self.failed:
                    self.failed.append("half")
                    return real(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
                self.failed.append(name)
                number = errno.ENOSPC if self.kind == "full" else errno.EIO
                raise OSError(number, os.strerror(number))
            if self.kind == "short" and name in ("pread", "pwrite"):
                descriptor, what, offset = arguments
                return real(descriptor, (what + 1) // 2 if name == "pread" else what[: (len(what) + 1) // 2], offset)
            return real(*arguments, **options)

        return call


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["once", "always", "full", "short"])
@pytest.mark.parametrize("staged_on_disk", [False, True])
def test_the_nth_call_of_a_resumed_writer_fails(tmp_path, monkeypatch, tune, kind, staged_on_disk):
    if staged_on_disk:
        tune(staging_memory=0, write_size=1)
    path, descriptors = str(tmp_path / "a.lcs"), psutil.Process().num_fds()
    for nth in itertools.count():
        with ChunkStoreWriter(path, mode="w") as writer:
            stored = {writer.write("first", ARRAYS[0]): ARRAYS[0]}
            writer.write("torn", logmel(9))
        os.truncate(path, os.path.getsize(path) - 5)

        surfaced = None
        with monkeypatch.context() as patch:
            faults = Faults(patch, nth, kind)
            try:
                with ChunkStoreWriter(path, mode="a") as writer:
                    for array in ARRAYS[1:]:
                        with contextlib.suppress(ArchiveIOError):  # as Lhotse did before 1.33
                            stored[writer.write("name", array)] = array
            except ArchiveIOError as error:
                surfaced = error
        if surfaced:
            assert str(tmp_path) in str(surfaced) and surfaced.errno in (errno.EIO, errno.ENOSPC)
        else:
            assert len(stored) == 4 and not {"pwrite", "fsync", "ftruncate"} & set(faults.failed)
        assert not (surfaced and kind == "short")

        with ChunkStoreWriter(path, mode="a") as writer:
            stored[writer.write("last", logmel(5))] = logmel(5)
        assert [item.key if isinstance(item, Record) else item for item in records_and_gaps(path)] == list(stored)
        for key, array in stored.items():
            assert_within_half_tick(ChunkStoreReader(path).read(key), array)
        if faults.left >= 0:
            break
    close_handles()
    assert nth > 15 and psutil.Process().num_fds() <= descriptors


@pytest.mark.parametrize("kind", ["once", "always", "short"])
@pytest.mark.parametrize("window", [(0, None), (7000, 7100)])
def test_the_nth_call_of_a_reader_fails(tmp_path, monkeypatch, kind, window):
    array = logmel(8000)
    with ChunkStoreWriter(tmp_path / "a") as writer:
        key, reader = writer.write("name", array), ChunkStoreReader(writer.storage_path)
    descriptors = psutil.Process().num_fds()
    for nth in itertools.count():
        close_handles()
        assert psutil.Process().num_fds() <= descriptors
        with monkeypatch.context() as patch:
            faults = Faults(patch, nth, kind)
            try:
                result = reader.read(key, *window)
            except ArchiveIOError as error:
                result = error
        if faults.failed:
            assert result.errno == errno.EIO and "a.lcs: cannot" in str(result)
            result = reader.read(key, *window)
        assert_within_half_tick(result, array[slice(*window)])
        if faults.left >= 0:
            break
    assert nth >= 4


@pytest.mark.slow
def test_a_real_limit_on_file_size(tmp_path):
    code = """
import resource, sys
from lhotse_chunkstore import Archive
from tests.support.archives import store
from tests.support.data import logmel
sys.dont_write_bytecode = True  # the limit would cut a .pyc file off
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
try:
    store(sys.argv[1], [logmel(150, seed=i) for i in range(9)])
except OSError as error:
    print(type(error).__name__, [record.read().shape for record in Archive(sys.argv[1])])
"""
    assert python(code, tmp_path / "a.lcs").stdout == "ArchiveIOError [(150, 80), (150, 80)]\n"


def test_bad_input_on_a_writing_thread_surfaces_at_exit(tmp_path):
    with (
        pytest.raises(TypeError, match="dtype"),
        ChunkStoreWriter(tmp_path / "a") as writer,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(writer.write, "name", np.array(["text"]))
