"""``collate_custom_field`` holds little more than its batch, and leaves none of that unwritten."""

import tracemalloc

import h5py
import numpy as np
import pytest
from lhotse import MonoCut
from lhotse.array import Array, TemporalArray
from lhotse.features.io import MemoryRawWriter

from lhotse_chunkstore import ChunkStoreWriter, collate_custom_field
from lhotse_chunkstore.loader import fields


@pytest.mark.parametrize("in_memory", [False, True])
def test_windows_of_an_array_that_is_read_whole_do_not_each_keep_it(tmp_path, in_memory):
    tokens = np.random.default_rng(0).integers(1024, size=(8, 100_000), dtype=np.int16)
    with MemoryRawWriter() if in_memory else ChunkStoreWriter(tmp_path / "tokens") as writer:
        manifest = TemporalArray(writer.store_array("a", tokens), 1, 0.01, 0)
    cuts = [MonoCut(str(start), start, 1, 0, custom={"x": manifest}) for start in range(1, 41)]
    tracemalloc.start()
    try:
        batch, _ = collate_custom_field(cuts, "x", 0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert np.array_equal(batch[-1], tokens[:, 4000:4100]) and peak < 8 * tokens.nbytes


def test_a_part_of_a_dataset_that_was_never_written_is_zero_as_in_lhotse(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", (100, 8), "f4", chunks=(10, 8), fill_time="never")[:10] = 1
    monkeypatch.setattr(fields, "empty_batch", lambda shape, dtype: np.full(shape, 7, dtype))
    cut = MonoCut("a", 0, 1, 0, custom={"x": Array("numpy_hdf5", str(tmp_path / "a.h5"), "a", [100, 8])})
    assert np.array_equal(collate_custom_field([cut], "x")[0], cut.load_x())
