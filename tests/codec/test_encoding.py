import lilcom
import numpy as np
import pytest

from lhotse_chunkstore.codec import lilcom_stream
from lhotse_chunkstore.codec.chunks import ChunkMethod
from lhotse_chunkstore.codec.decoding import decode_slab
from lhotse_chunkstore.codec.encoding import encode_array, rows_of
from lhotse_chunkstore.codec.engine import ENGINE, NUMPY_KERNEL

from ..support.archives import layout_for
from ..support.data import ROUNDS, assert_same_bits, assert_within_half_tick, logmel, shared
from .streams import decode, encode, oracle


def awkward_arrays(count):
    rng = np.random.default_rng(2)
    for i in range(count):
        tick_power = int(rng.integers(-20, 21))
        shape = int(rng.integers(1, 400)), int(rng.choice([1, 2, 5, 23, 80, 300]))
        array = [
            lambda: logmel(*shape, seed=i) * 32.0,  # noqa: B023
            lambda: rng.normal(size=shape) * 2.0 ** rng.integers(-3, 34),  # noqa: B023
            lambda: rng.integers(-9, 9, shape) / 2,  # exact ties  # noqa: B023
            lambda: rng.integers(-1, 2, shape) / 2 + rng.normal(size=shape) * 1e-8,  # noqa: B023
            lambda: rng.normal(size=shape).cumsum(0).cumsum(1) * (-1) ** np.arange(shape[1]),  # noqa: B023
        ][i % 5]()
        array[rng.integers(shape[0]) :][: rng.integers(100)] = rng.choice([0, -736.8])
        yield (array * 2.0**tick_power).astype(rng.choice(["f4", "f4", "f8"])), tick_power


def round_trip(array, tick_power):
    layout = layout_for(array, tick_power)
    (slab,) = encode_array(layout, rows_of(array))
    return decode_slab(layout, slab, 0)


@pytest.mark.slow
def test_every_value_is_within_half_a_tick(kernel):
    for array, tick_power in awkward_arrays(100 * ROUNDS):
        before = array.copy()
        assert_within_half_tick(round_trip(array, tick_power), before, tick_power)
        assert_same_bits(array, before)


@pytest.mark.slow
def test_lilcom_reads_every_chunk_and_the_coefficients_are_stable(kernel):
    seen = 0
    for array, tick_power in awkward_arrays(60):
        for method, chunk in zip(*encode(array, tick_power)[1:], strict=True):
            if method >= ChunkMethod.LILCOM_PLAIN:
                header, seen = lilcom_stream.read_header(chunk), seen + 1
                assert sum(map(abs, header.coefficients)) <= 256
                assert_same_bits(decode([chunk], header.shape, header.shape[0]), lilcom.decompress(chunk))
    assert seen > 200


@pytest.mark.slow
def test_c_kernels_and_architectures_write_the_same_bytes(kernel):
    if kernel == NUMPY_KERNEL:
        pytest.skip("the lilcom package fits its coefficients in float64")
    written = [encode(*case) for case in awkward_arrays(60 * ROUNDS)]
    decoded = [round_trip(*case) for case in awkward_arrays(60)]
    ENGINE.use_kernel("portable")
    assert [encode(*case) for case in awkward_arrays(60 * ROUNDS)] == written
    for case, values in zip(awkward_arrays(60), decoded, strict=True):
        assert_same_bits(round_trip(*case), values)


def test_the_other_arithmetic_barely_moves_our_chunks(kernel):
    layout, _, chunks = encode(logmel(500))
    plain, fused = (decode(chunks, layout.shape, layout.chunk_rows, fused=each) for each in (False, True))
    assert 0 < np.abs(plain - fused).max() < 2e-5


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
def test_only_the_chunk_that_lilcom_cannot_hold_is_exact(kernel, dtype, value):
    array = logmel(320).astype(dtype)
    array[100, 7] = value
    layout, methods, _ = encode(array)
    assert [i for i, method in enumerate(methods) if method < ChunkMethod.LILCOM_PLAIN] == [100 // layout.chunk_rows]
    result = round_trip(array, -5)
    assert_same_bits(result[100], array[100])
    assert_within_half_tick(result, array)


def test_real_speech_is_smaller_than_with_stock_coefficients(kernel):
    speech = np.load(shared("lilcom") / "original.npy")
    _, _, chunks = encode(speech)
    assert_within_half_tick(oracle(chunks), speech, -4.999)
    assert sum(len(chunk) + 10 for chunk in chunks) <= 0.83 * len(lilcom.compress(speech.copy(), -5))


@pytest.mark.slow
def test_a_huge_constant_row_stays_within_the_expansion_limit(kernel):
    array = np.zeros((1, 2_000_000), np.float32)
    assert_same_bits(round_trip(array, -5), array)
