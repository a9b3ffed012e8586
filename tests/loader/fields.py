"""Cuts with a custom field ``x``, in any backend."""

import numpy as np
import torch
from lhotse import MonoCut
from lhotse.dataset.collation import collate_custom_field as lhotses
from lhotse.features import io as lhotse_io
from lhotse.testing.dummies import dummy_recording

from lhotse_chunkstore import collate_custom_field

SHIFT = 0.02
OURS = ["chunkstore", "chunkstore_rice", "chunkstore_lossless"]
HDF5 = ["numpy_hdf5", "lilcom_hdf5", "chunked_lilcom_hdf5"]
#: The backends that hold any dtype, and those that hold floats of any shape.
EXACT = [*OURS, "numpy_hdf5", "numpy_files", "memory_raw"]
BACKENDS = [*EXACT, "lilcom_chunky", "lilcom_files", "lilcom_hdf5", "chunked_lilcom_hdf5", "memory_lilcom"]


def values(shape, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    kind = np.dtype(dtype).kind
    return np.asarray(
        rng.normal(size=shape) if kind in "fc" else rng.integers(0, 2 if kind == "b" else 100, shape), dtype
    )


def field_cuts(path, backend, arrays, axis=0, shift=SHIFT):
    """A cut for each array, which is an ``Array`` if ``axis`` is None. The ids are "c0", "c1" and so on."""
    cuts = []
    with lhotse_io.get_writer(backend)(path) as writer:
        for number, array in enumerate(arrays):
            seconds = 1.0 if axis is None else round(array.shape[axis] * shift, 8)
            timing = () if axis is None else (shift, axis)
            manifest = writer.store_array(f"c{number}-x", array.copy(), *timing)  # lilcom overwrites what it is given
            recording = dummy_recording(number, duration=seconds + 10)
            cuts.append(MonoCut(f"c{number}", 0, seconds, 0, recording=recording, custom={"x": manifest}))
    return cuts


def assert_same(actual, expected):
    """Compares two tensors, or two pairs of a batch and its lengths."""
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert (actual[0] if isinstance(actual, tuple) else actual).is_contiguous()


def assert_as_lhotse(cuts, *arguments):
    """Also checks that ours has left Lhotse's cache of HDF5 files empty."""
    lhotse_io.close_cached_file_handles()
    actual = collate_custom_field(cuts, "x", *arguments)
    assert lhotse_io.lookup_cache_or_open.cache_info().currsize == 0
    try:
        assert_same(actual, lhotses(cuts, "x", *arguments))
    finally:
        lhotse_io.close_cached_file_handles()
