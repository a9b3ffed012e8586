import itertools

import lilcom
import lilcom_extension
import numpy as np
import pytest

from lhotse_chunkstore.codec import lilcom_stream
from lhotse_chunkstore.codec.chunks import BadChunk
from lhotse_chunkstore.codec.engine import ENGINE, NUMPY_KERNEL

from ..support.data import ROUNDS, assert_same_bits, assert_within_half_tick, logmel
from ..support.lilcom_files import SAMPLES, lilcom_files
from .streams import decode, oracle, restart_tables


def split(array, rows):
    return [array[top : top + rows].astype(np.float32) for top in range(0, len(array), rows)]


@pytest.mark.parametrize("bins", [1, 2, 3, 7, 23, 40, 80, 128, 257])
@pytest.mark.parametrize(("frames", "chunk_rows"), [(1, 1), (37, 1), (301, 16), (301, 100), (301, 500)])
def test_stock_chunks_of_any_width(kernel, bins, frames, chunk_rows):
    chunks = [lilcom.compress(part, -5) for part in split(logmel(frames, bins), chunk_rows)]
    assert_same_bits(decode(chunks, (frames, bins), chunk_rows), oracle(chunks))


@pytest.mark.slow
def test_any_axes_coefficients_zero_runs_and_wide_codes(kernel):
    rng = np.random.default_rng(1)
    for _ in range(300 * ROUNDS):
        axes = rng.choice([1, 2, 2, 2, 3, 4, 15])
        shape = (
            int(rng.integers(1, 120)),
            *(int(n) for n in rng.integers(1, {2: 40, 15: 2}.get(axes, 5), axes - 1)),
        )
        tick_power, rows = int(rng.integers(-20, 21)), int(rng.integers(1, 20))
        array = rng.normal(size=shape) * 2.0 ** (tick_power + rng.integers(-2, 26))
        for _ in range(rng.integers(4)):
            start = rng.integers(array.size)
            array.flat[start : start + rng.integers(array.size)] = 0
        chunks = [
            lilcom_extension.compress_float(
                part, [tick_power, *(rng.integers(-256, 257, axes) * rng.integers(2)).tolist()]
            )
            for part in split(array, rows)
        ]
        start, stop = sorted(rng.choice(shape[0] + 1, 2, replace=False).tolist())
        expected = oracle(chunks)
        assert_same_bits(decode(chunks, shape, rows, slack=rng.integers(10)), expected)
        assert_same_bits(decode(chunks, shape, rows, (start, stop)), expected[start:stop])


@pytest.mark.parametrize("peak", [2**29, 2**30, 2**31 - 128, -(2**31)])
def test_the_widest_codes(kernel, peak):
    array = np.zeros((40, 50), np.float32)
    array[::3, ::7] = peak
    chunks = [lilcom_extension.compress_float(part, [0, 0, 0]) for part in split(array, 4)]
    assert_same_bits(decode(chunks, array.shape, 4), oracle(chunks))


@pytest.mark.slow
def test_long_chunks_with_restart_tables_intact_or_not(kernel):
    rng = np.random.default_rng(3)
    for round in range(60 * ROUNDS):
        shape = int(rng.integers(1, 1500)), int(rng.choice([1, 23, 64, 80]))
        array, rows = (
            logmel(*shape, seed=round) * 2.0 ** rng.integers(-8, 20),
            int(rng.choice([64, 500, 1500])),
        )
        array[rng.integers(shape[0]) :][: rng.integers(800)] = 0
        coefficients = [[0, 0], [120, 130], [251, 191]][round % 3]
        chunks = [lilcom_extension.compress_float(part, [-5, *coefficients]) for part in split(array, rows)]
        expected, tables = oracle(chunks), restart_tables(chunks)
        assert len(tables[0]) == (0 if kernel == NUMPY_KERNEL else (min(rows, shape[0]) * shape[1] - 1) // 512 * 4)
        if round % 2 and tables[0]:
            tables[0] = bytearray(tables[0])
            tables[0][rng.integers(len(tables[0]))] ^= 1 << int(rng.integers(8))
        start, stop = sorted(rng.choice(shape[0] + 1, 2, replace=False).tolist())
        assert_same_bits(decode(chunks, shape, rows, tables=tables, slack=0), expected)
        assert_same_bits(decode(chunks, shape, rows, (start, stop), tables=tables), expected[start:stop])


def test_a_restart_table_gives_the_bits_of_each_segment(kernel):
    if kernel == NUMPY_KERNEL:
        pytest.skip("the lilcom package has no use for restart tables")
    array = logmel(200)
    array[50:80] = 0
    chunk = lilcom_extension.compress_float(array, [-5, 0, 256])
    stream = lilcom_stream._Numbers(chunk)
    positions = [stream.bits_read for _ in itertools.islice(stream, 6 + array.size)][5:-1:512]
    bits, states = np.frombuffer(ENGINE.kernel.restart_table(chunk, 200, 80), "<u2").reshape(-1, 2).T
    assert bits.tolist() == np.diff(positions).tolist()
    assert states[8:11].tolist() == [states[8], states[8] - 512, states[8] - 1024] and states[10] > 0x8000


def test_very_long_zero_runs(kernel):
    array = np.zeros((4000, 100), np.float32)
    array[1500, 3] = 1
    chunks = [lilcom_extension.compress_float(part, [-5, 0, 0]) for part in split(array, 1000)]
    assert_same_bits(decode(chunks, array.shape, 1000, slack=100), array)


@pytest.mark.parametrize(("machine", "fused"), [("x86", False), ("arm", True)])
def test_lilcom_itself_reads_only_the_committed_file_of_its_own_arithmetic(machine, fused):
    folder = lilcom_files()
    expected = np.load(folder / f"written-on-{machine}.npy")
    assert_within_half_tick(expected, np.load(folder / "original.npy"))
    decoded = lilcom.decompress((folder / f"written-on-{machine}.llc").read_bytes())
    if fused == lilcom_stream.machine_is_fused():
        assert_same_bits(decoded, expected)
    else:
        assert np.abs(decoded).max() > 1e6


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize(("machine", "fused"), [("x86", False), ("arm", True)])
@pytest.mark.parametrize("copies", [1, 3])
def test_real_files_in_both_arithmetics(kernel, sample, machine, fused, copies):
    folder = lilcom_files(sample)
    chunks = [(folder / f"written-on-{machine}.llc").read_bytes()] * copies
    expected = np.tile(np.load(folder / f"written-on-{machine}.npy"), (copies, 1))
    rows = len(expected) // copies
    assert_same_bits(decode(chunks, expected.shape, rows, fused=fused), expected)
    assert_same_bits(decode(chunks, expected.shape, rows, fused=fused, tables=restart_tables(chunks)), expected)
    assert not np.allclose(decode(chunks, expected.shape, rows, fused=not fused), expected, atol=1)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("shape", [(60, 20), (60, 5, 4)])
def test_kernels_agree_with_the_python_reference(kernel, fused, shape):
    chunks = [lilcom.compress(part, -5) for part in split(logmel(60, 20).reshape(shape), 13)]
    expected = np.concatenate([lilcom_stream.decode(chunk, fused) for chunk in chunks])
    assert_same_bits(decode(chunks, shape, 13, fused=fused), expected)


@pytest.mark.parametrize("spoil", [lambda c: c[:-1], lambda c: c + b"\0", lambda c: c[:2], lambda c: b"X" + c[1:]])
def test_a_spoiled_stream_under_a_valid_checksum_is_named(kernel, spoil):
    chunks = [lilcom.compress(part, -5) for part in split(logmel(64), 8)]
    chunks[5] = spoil(chunks[5])
    with pytest.raises(BadChunk, match="chunk 5 does not decode"):
        decode(chunks, (64, 80), 8)


def test_a_chunk_of_another_shape_is_refused(kernel):
    chunks = [lilcom.compress(part, -5) for part in split(logmel(64), 8)]
    with pytest.raises(BadChunk, match="chunk 0"):
        decode(chunks, (128, 40), 16)


def test_crc32c_is_the_standard_one(kernel):
    assert ENGINE.kernel.crc32c(b"123456789") == 0xE3069283
    assert ENGINE.kernel.crc32c(bytes(range(32))) == 0x46DD794E
    assert ENGINE.kernel.crc32c(b"") == 0
