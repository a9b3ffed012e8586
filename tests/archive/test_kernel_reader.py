"""A C kernel reads a sound lossy record alone. If it gave up, Python would hide that, and only speed would suffer."""

import os

import numpy as np
import pytest

from lhotse_chunkstore.archive import reader
from lhotse_chunkstore.codec.engine import ENGINE, FALLBACK
from lhotse_chunkstore.codec.table import LILCOM, RICE

from ..support.archives import reads_for, store
from ..support.data import assert_same_bits, logmel

WINDOWS = [(None, None), (0, -1), (5, 6), (np.int64(-70), 2**70), (300, 500)]


@pytest.fixture
def in_python(kernel, monkeypatch):
    """Calls a function with every read left to Python."""
    if kernel == FALLBACK:
        pytest.skip("with no compiler, Python reads every record")

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(ENGINE.kernel, "read_step", lambda *_: None)
            return function(*arguments)

    return call


@pytest.mark.parametrize(("codec", "dtype"), [(LILCOM, "f4"), (RICE, "f4"), (RICE, "f8")])
@pytest.mark.parametrize("shape", [(900, 80), (900, 2, 3), (7000,), (8000, 520)])
def test_it_gives_pythons_values_from_pythons_reads(tmp_path, monkeypatch, in_python, codec, dtype, shape):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [np.resize(logmel(99), shape).astype(dtype)], codec=codec)
    windows = WINDOWS if shape[0] < 8000 else [(7900, 7950)]  # which takes three reads
    expected = [
        (in_python(reader.read_array, path, key, *each), in_python(reads_for, path, key, each)) for each in windows
    ]
    monkeypatch.delattr(reader, "StoredArray")
    for window, (values, reads) in zip(windows, expected, strict=True):
        assert_same_bits(reader.read_array(path, key, *window), values)
        assert reads_for(path, key, window) == reads


@pytest.mark.parametrize("codec", [LILCOM, RICE], ids=["lilcom", "rice"])
def test_nothing_is_read_twice_when_it_hands_over(tmp_path, in_python, codec):
    path, array = str(tmp_path / "a.lcs"), logmel(900)
    array[400] = np.nan
    for key in store(path, [array, array.astype("f2"), logmel(900).astype(">f4")], codec=codec):
        for window in WINDOWS:
            assert reads_for(path, key, window) == in_python(reads_for, path, key, window)


def test_errors_of_the_caller_come_through(tmp_path, kernel):
    path = str(tmp_path / "a.lcs")
    (key,) = store(path, [logmel(20)], codec=RICE)
    with pytest.raises(TypeError, match="slice indices must be integers"):
        reader.read_array(path, key, 1.5)
    with pytest.raises(ZeroDivisionError):
        reader.read_array(path, key, allocate=lambda *_: 1 / 0)
    os.remove(path)
    for malformed in (key + "\0", key + "\n", key.upper(), key[:-1]):
        with pytest.raises(KeyError, match="is not a chunkstore key"):
            reader.read_array(path, malformed)
