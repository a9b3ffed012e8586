import os
import tempfile
import traceback

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from lhotse_chunkstore import (
    Archive,
    ChunkStoreError,
    ChunkStoreReader,
    ChunkStoreWriter,
    RiceChunkStoreWriter,
    close_handles,
    set_max_open_files,
)

from ..support.data import assert_within_half_tick

FILES = st.sampled_from(["a.lcs", "b.lcs", "c.lcs"])
WRITERS = st.sampled_from([ChunkStoreWriter, RiceChunkStoreWriter])


class StoreAgainstDict(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.writers = {}
        self.live, self.overwritten = {}, {}  # (path, key) -> array

    def teardown(self):
        for writer in self.writers.values():
            writer.close()
        self.folder.cleanup()

    def reopen(self, file, mode, kind):
        if file in self.writers:
            self.writers[file].close()
        self.writers[file] = kind(f"{self.folder.name}/{file}", mode=mode)
        return self.writers[file]

    @rule(
        file=FILES,
        seed=st.integers(0, 5),
        rows=st.sampled_from([0, 1, 40, 300]),
        dtype=st.sampled_from(["f4", "i2"]),
        kind=WRITERS,
    )
    def write(self, file, seed, rows, dtype, kind):
        writer = self.writers.get(file) or self.reopen(file, "a", kind)
        array = (np.random.default_rng(seed).normal(size=(rows, 20)) * 9).astype(dtype)
        self.live[writer.storage_path, writer.write("name", array)] = array

    @rule(file=FILES, kind=WRITERS)
    def append(self, file, kind):
        self.reopen(file, "a", kind)

    @rule(file=FILES, seed=st.integers(0, 5), kind=WRITERS)
    def overwrite(self, file, seed, kind):
        path = self.reopen(file, "w", kind).storage_path
        self.overwritten.update({place: self.live.pop(place) for place in list(self.live) if place[0] == path})
        self.write(file, seed, 40, "f4", kind)

    @rule(limit=st.none() | st.integers(0, 3))
    def evict(self, limit):
        close_handles() if limit is None else set_max_open_files(limit)

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0), start=st.integers(0, 310), stop=st.none() | st.integers(0, 310))
    def read(self, choice, start, stop):
        (path, key), array = list(self.live.items())[choice % len(self.live)]
        assert_within_half_tick(ChunkStoreReader(path).read(key, start, stop), array[start:stop])

    @precondition(lambda self: self.writers)
    @rule()
    def fork(self):
        if (child := os.fork()) == 0:
            status = 1
            try:
                self.agrees()
                for writer in self.writers.values():
                    key = writer.write("child", np.arange(3))
                    assert ChunkStoreReader(writer.storage_path).read(key).tolist() == [0, 1, 2]
                    writer.close()
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0

    @invariant()
    def agrees(self):
        for (path, key), array in self.live.items():
            assert_within_half_tick(ChunkStoreReader(path).read(key), array)
        for path, key in self.overwritten.keys() - self.live.keys():
            with pytest.raises(ChunkStoreError):
                ChunkStoreReader(path).read(key)
        paths = [f"{self.folder.name}/{file}" for file in self.writers]
        assert {(path, record.key) for path in paths for record in Archive(path)} == set(self.live)


TestStoreAgainstDict = pytest.mark.slow(StoreAgainstDict.TestCase)
