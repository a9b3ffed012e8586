"""Streams from many arrays in one call, with the lilcom package as the oracle."""

import math

import lilcom
import numpy as np
import pytest

from lhotse_chunkstore.codec import lilcom_stream
from lhotse_chunkstore.codec.engine import ENGINE, available_kernels
from lhotse_chunkstore.codec.lilcom_stream import LooseStream

from ..support.data import ROUNDS, assert_same_bits, logmel
from ..support.lilcom_files import lilcom_files

needs_c = pytest.mark.skipif(available_kernels() == ["lilcom"], reason="the C codec is not built")


def loose(data, rows, cols, window=None):
    start, stop = window or (0, rows)
    return LooseStream(data, rows, start, stop, np.full((stop - start, cols), 77, np.float32))


def decode(streams, cols):
    return ENGINE.kernel.decode_streams(streams, cols, lilcom_stream.machine_is_fused())


@pytest.mark.parametrize("seed", range(6 * ROUNDS))
def test_any_lengths_and_windows_give_lilcoms_bits_and_each_whole_streams_peak(kernel, seed):
    rng = np.random.default_rng(seed)
    cols, streams = int(rng.choice([1, 3, 23, 80])), []
    for number in range(rng.integers(40)):
        array = logmel(int(rng.choice([1, 7, 50, rng.integers(1, 120)])), cols, number)
        array[rng.integers(100) :][:20] = rng.choice([0, -23.03, 1e5])
        window = sorted(rng.integers(len(array) + 1, size=2).tolist())
        streams.append(loose(lilcom.compress(array, int(rng.integers(-8, 0))), len(array), cols, window))
    for stream, peak in zip(streams, decode(streams, cols), strict=True):
        expected = lilcom.decompress(stream.data)
        assert_same_bits(stream.out, expected[stream.start : stream.stop])
        assert peak == np.abs(expected).max()


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data + b"more", lambda data: b"?" + data[1:]])
def test_an_invalid_stream_spoils_no_other_even_after_its_window(kernel, spoil):
    data = [lilcom.compress(logmel(30, seed=seed), -5) for seed in range(9)]
    streams = [loose(spoil(each) if i == 4 else each, 30, 80, (1, 3)) for i, each in enumerate(data)]
    assert [peak is None for peak in decode(streams, 80)] == [i == 4 for i in range(9)]
    for stream in streams[:4] + streams[5:]:
        assert_same_bits(stream.out, lilcom.decompress(stream.data)[1:3])


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_each_arithmetic_reads_its_own_machines_stream_and_blows_up_on_the_other(kernel, fused):
    folder, machines = lilcom_files(), ["arm", "x86"] if fused else ["x86", "arm"]
    expected = np.load(folder / f"written-on-{machines[0]}.npy")
    streams = [loose((folder / f"written-on-{each}.llc").read_bytes(), *expected.shape) for each in machines]
    own_peak, other_peak = ENGINE.kernel.decode_streams(streams, expected.shape[1], fused)
    assert_same_bits(streams[0].out, expected)
    assert own_peak < 100 and (other_peak > 1e6 or math.isnan(other_peak))


@needs_c
@pytest.mark.parametrize("shape", [(5,), (300, 80), (2, 3, 4)])
def test_the_header_in_c_is_the_one_in_python(shape):
    from lhotse_chunkstore.codec import _native

    data = lilcom.compress(np.resize(logmel(300), shape), -7)
    assert _native.stream_header(data) == lilcom_stream.read_header(data)
    for bad in (b"", data[:3], b"?" + data):
        with pytest.raises(ValueError, match="header"):
            _native.stream_header(bad)


@needs_c
@pytest.mark.parametrize("change", [{"rows": 0}, {"start": -1}, {"stop": 5}, {"start": 1}, {"out": np.zeros(3, "f4")}])
def test_arguments_that_would_reach_outside_a_buffer_are_refused(change):
    from lhotse_chunkstore.codec import _native

    stream = loose(lilcom.compress(logmel(4), -5), 4, 80)
    with pytest.raises(TypeError):
        _native.decode_streams([stream, stream._replace(**change)], 80, False)
