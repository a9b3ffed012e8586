"""The Rice codec in every kernel, against NumPy's independent implementation and against exact arithmetic."""

import struct
from fractions import Fraction

import numpy as np
import pytest

from lhotse_chunkstore.codec import numpy_kernel, rice_numpy
from lhotse_chunkstore.codec.chunks import BadChunk, ChunkMethod, ChunkRun, build_index, join_chunks, make_chunk
from lhotse_chunkstore.codec.decoding import decode_rows, decode_slab
from lhotse_chunkstore.codec.encoding import encode_array, rows_of
from lhotse_chunkstore.codec.engine import ENGINE, NUMPY_KERNEL
from lhotse_chunkstore.codec.layout import Layout
from lhotse_chunkstore.codec.table import LILCOM, RICE

from ..support.archives import layout_for
from ..support.data import ROUNDS, assert_same_bits, logmel, nearest_multiples, shared
from .streams import encode


def awkward_arrays(count):
    """Shapes around the edges of a vector, a block, a group and a chunk, with every kind of content."""
    rng = np.random.default_rng(3)
    for i in range(count):
        shape = int(rng.choice([1, 2, 15, 16, 17, 64, 65, 150])), int(rng.choice([1, 3, 8, 16, 23, 33, 80, 520]))
        ticks = [
            logmel(*shape, seed=i).astype(float) * 32,
            rng.normal(size=shape) * 2.0 ** rng.integers(-3, 34),
            rng.integers(-9, 9, shape) / 2,
            rng.normal(size=shape) + rng.choice([-1, 1]) * 2.0 ** rng.choice([15, 22, 24, 31]),
            rng.choice([-(2**15), 2**15 - 1 + i % 2], shape).astype(float),
            rng.standard_cauchy(shape),
            rng.normal(size=shape).cumsum(0).cumsum(1) * (-1) ** np.arange(shape[1]),
        ][i % 7]
        for start, length in rng.integers(0, [shape[0], 40], (i % 3, 2)):
            ticks[start : start + length] = ticks[start]
        tick_power = int(rng.integers(-20, 21))
        yield (ticks * 2.0**tick_power).astype(rng.choice(["f4", "f4", "f8", ">f4"])), tick_power


def round_trip(array, tick_power=-5):
    layout = layout_for(array, tick_power, RICE)
    (slab,) = encode_array(layout, rows_of(array))
    return decode_slab(layout, slab, 0)


def bits_per_value(array, tick_power=-5, codec=RICE):
    return 8 * sum(len(payload) + 10 for payload in encode(array, tick_power, codec)[2]) / array.size


def decode(payload, shape, window=None, dtype="f8"):
    """One chunk, in ticks, with no slack after it."""
    data, sizes = join_chunks([make_chunk(ChunkMethod.RICE, payload)])
    run = ChunkRun(data, build_index(sizes), 5, 0)
    ENGINE.kernel.seal(*run)
    return decode_rows(Layout(np.dtype(dtype), shape, RICE, 0, shape[0]), run, *(window or (0, shape[0])))


@pytest.mark.slow
def test_every_value_is_the_nearest_multiple_and_storing_it_again_changes_nothing(kernel):
    for array, tick_power in awkward_arrays(140 * ROUNDS):
        before = array.copy()
        result = round_trip(array, tick_power)
        assert_same_bits(result, nearest_multiples(array, tick_power))
        assert_same_bits(round_trip(result, tick_power), result)
        assert_same_bits(array, before)


@pytest.mark.slow
def test_every_kernel_writes_what_numpy_writes(kernel):
    if kernel == NUMPY_KERNEL:
        pytest.skip("this kernel is the reference")
    raw_bits, repeats, refused = set(), set(), 0
    for array, tick_power in awkward_arrays(280 * ROUNDS):
        native = array.astype(array.dtype.char)
        arguments = native, native.itemsize, *array.shape, layout_for(array, tick_power, RICE).chunk_rows, tick_power
        data, sizes = ENGINE.kernel.rice_encode(*arguments)
        assert (data, sizes) == numpy_kernel.rice_encode(*arguments)
        refused += 0 in sizes
        raw_bits.update(data[1:2])
        repeats.update(data[10:11])
    assert raw_bits >= {0, 1, 16} and repeats >= {0, 1, 2} and refused


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("tick_power", [-20, -5, 20])
def test_a_value_is_the_same_whichever_method_holds_it(kernel, dtype, tick_power):
    limits = np.finfo(dtype)
    ticks = [0, 0.3, 0.5, 0.5000001, 1.5, 2.5, 77.7, 2**22 - 0.5, 2**22 + 0.5, 2**23 - 0.5, 2**24 + 2, 2**30 + 0.5]
    ordinary = np.array([*np.multiply(ticks, 2.0**tick_power), limits.smallest_subnormal], dtype)
    ordinary = np.append(ordinary, -ordinary)
    huge = np.array([2.0 ** (31 + tick_power), 2.0 ** (52 + tick_power) - 2.0 ** (tick_power - 1), limits.max], dtype)
    tick = Fraction(2) ** tick_power
    for extra, is_rice in [(ordinary[:1], True), *((-huge[k : k + 1], False) for k in range(3))]:
        array = np.append(ordinary, extra)
        assert (encode(array, tick_power, RICE)[1] == [ChunkMethod.RICE]) == is_rice
        expected = np.array([float(round(Fraction(float(value)) / tick) * tick) for value in array], dtype)
        assert_same_bits(round_trip(array, tick_power), expected)


@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFC00123, 0x7F800001, 0x7F800000, 0xFF800000])
def test_what_is_not_finite_keeps_its_bits_and_costs_one_chunk(kernel, bits):
    array = logmel(200)
    array.view("u4")[100, 7] = bits
    assert [method == ChunkMethod.RICE for method in encode(array, -5, RICE)[1]] == [True, False, True, True]
    assert_same_bits(round_trip(array), nearest_multiples(array))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "is_rice"), [((1, 65_535), True), ((2, 65_536), False), ((9000,), True)])
def test_the_widest_and_the_narrowest_rows(kernel, shape, is_rice):
    array = np.random.default_rng(0).normal(size=shape).astype("f4")
    assert {method == ChunkMethod.RICE for method in encode(array, -5, RICE)[1]} == {is_rice}
    assert_same_bits(round_trip(array), nearest_multiples(array))


@pytest.mark.slow
def test_every_window_of_a_chunk_with_repeats_and_raw_bits(kernel):
    ticks = np.rint(logmel(45, 17) * 3e4).astype(float)
    ticks[1:4], ticks[9:30], ticks[41:] = ticks[0], ticks[8], ticks[40]
    payload = rice_numpy.encode(ticks, 0)
    assert payload[0] > 0 and payload[9] == 3
    for start in range(45):
        for stop in range(start + 1, 46, 3):
            assert_same_bits(decode(payload, ticks.shape, (start, stop)), ticks[start:stop])


@pytest.mark.slow
def test_edited_payloads_get_numpys_values_or_its_refusal(kernel):
    if kernel == NUMPY_KERNEL:
        pytest.skip("this kernel is the reference")
    rng, verdicts = np.random.default_rng(4), []
    for array, tick_power in awkward_arrays(100 * ROUNDS):
        intact = rice_numpy.encode(array[:40, :40], tick_power)
        shape = array[:40, :40].shape
        for _ in range(12 if intact else 0):
            payload = bytearray(intact)
            at = rng.integers(min(len(payload), rng.choice([24, 9999])))
            payload[at : at + rng.choice([0, 1, 1, 1, 9])] = rng.choice([rng.bytes(1), rng.bytes(1), b"", bytes(9)])
            try:
                expected = rice_numpy.decode(bytes(payload), *shape)
            except ValueError:
                with pytest.raises(BadChunk, match="chunk 0 does not decode"):
                    decode(payload, shape, (0, 1))
                verdicts.append(False)
            else:
                assert_same_bits(decode(payload, shape, dtype="f4"), expected.astype("f4"))
                verdicts.append(True)
    assert 0.1 < np.mean(verdicts) < 0.9


def payload_with(raw_bits=0, up=0, repeats=(), widths=b"\0", rest=b"\x0f"):
    """By default, four zeros."""
    entries = b"".join(struct.pack("<HH", *repeat) for repeat in repeats)
    return struct.pack("<BihhH", raw_bits, 0, up, 0, len(repeats)) + entries + widths + rest


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"rest": b"\x27", "widths": b"\xf0"}, [0, 0, 0, 1]),
        ({"rest": b"\x07" + bytes(7) + b"\x20"}, [0, 0, 0, 1]),  # 66 zeros count as 2
        ({"repeats": [(1, 2)], "rest": b"\x0c"}, [1, 1, 1, 0]),
        ({"widths": b"\x0f", "rest": b"\xff\x7f" + bytes(30) + b"\x1e"}, [-32768, 0, 0, 0]),
        ({"widths": b"\x0f", "rest": b"\x01\0" + b"\0" * 6 + b"\xff" * 24 + b"\x3c"}, [-1, 0, 0, 0]),  # over 16 bits
        ({"repeats": [(4, 0)]}, [0, 0, 0, 0]),
        ({"raw_bits": 17, "rest": bytes(64) + b"\x0f"}, None),
        ({"up": -32768}, None),
        ({"repeats": [(0, 1)], "rest": b"\x07"}, None),
        ({"repeats": [(1, 1), (2, 1)], "rest": b"\x03"}, None),
        ({"repeats": [(2, 3)], "rest": b"\x01"}, None),
        ({"rest": b"\x07"}, None),
        ({"rest": b"\x1f"}, None),
        ({"rest": b"\x0f\0"}, None),
        ({"widths": b"\x01"}, None),
    ],
)
def test_payloads_made_from_the_docs(kernel, fields, expected):
    if expected:
        assert decode(payload_with(**fields), (4, 1)).ravel().tolist() == expected
    else:
        with pytest.raises(BadChunk, match="chunk 0 does not decode"):
            decode(payload_with(**fields), (4, 1))


@pytest.mark.parametrize("shape", [(640, 80), (640, 13), (20_000, 1)])
def test_digital_silence_takes_almost_nothing(kernel, shape):
    assert bits_per_value(np.full(shape, -23.025, "f4") + np.arange(shape[1], dtype="f4")) < 0.2


@pytest.mark.parametrize(("size", "most_bits"), [(900.0, 0.5), (3e4, 1), (1e30, 1)])
def test_an_outlier_costs_little(kernel, size, most_bits):
    array = logmel(640)
    usual = bits_per_value(array)
    array[300, 40] = size
    assert bits_per_value(array) < usual + most_bits


@pytest.mark.slow
def test_real_speech_is_smaller_than_in_lilcom_chunks_at_any_tick():
    speech = np.load(shared("lilcom") / "original.npy")
    for tick_power in range(-20, 0):
        assert bits_per_value(speech, tick_power) < bits_per_value(speech, tick_power, LILCOM), tick_power
