"""The kernels' log-mel features, against NumPy's in float64 and against each other."""

import numpy as np
import pytest

from lhotse_chunkstore.codec.engine import ENGINE, NUMPY_KERNEL
from lhotse_chunkstore.codec.filter_bank import FilterBank

from ..support.data import ROUNDS, assert_same_bits

native = pytest.importorskip("lhotse_chunkstore.codec._native")


@pytest.fixture
def c_kernel(kernel):
    if kernel == NUMPY_KERNEL:
        pytest.skip("it leaves Fbank to Lhotse")
    return kernel


def random_case(seed):
    """Returns samples, a bank and a number of frames. The seeds take turns at each size of FFT."""
    rng = np.random.default_rng(seed)
    size = 4 << seed % 10
    length = int(rng.integers(size // 2, size + 1))
    shift, lead, bins = (int(rng.integers(1, most + 1)) for most in (size, length, 30))
    filters = np.zeros((bins, size // 2 + 1), np.float32)
    for row in filters:
        start, stop = np.sort(rng.integers(len(row) + 1, size=2))
        row[start:stop] = rng.uniform(0, 1, stop - start)
    window = rng.uniform(0.1, 1, length).astype(np.float32)
    bank = FilterBank(window, filters, bins, size, shift, lead, bool(rng.integers(2)), rng.choice([0, 0.97]), 1e-3)
    samples = rng.normal(0.3, 1, rng.integers(1, rng.choice([length, 30 * shift]) + 1) + 1).astype(np.float32)
    return samples[1:], bank, 1 + (len(samples) - 2 + lead) // shift


def computed(kernel, samples, bank, frames):
    out = np.full((frames, bank.bins), np.inf, np.float32)
    assert kernel.fbank(samples, bank, frames, out)
    return out


def in_float64(samples, bank, frames):
    length = len(bank.window)
    mirrored = np.pad(samples.astype(np.float64), (bank.lead, length), "symmetric")
    rows = mirrored[np.arange(frames)[:, None] * bank.shift + np.arange(length)]
    rows -= bank.removes_mean * rows.mean(axis=1, keepdims=True)
    rows -= bank.preemphasis * np.pad(rows, [(0, 0), (1, 0)], "edge")[:, :-1]
    powers = np.abs(np.fft.rfft(rows * bank.window, bank.fft_size)) ** 2
    return np.log(np.maximum(powers @ bank.filters.T, bank.least))


def test_any_settings_give_the_right_values(c_kernel):
    for seed in range(40 * ROUNDS):
        case = random_case(seed)
        np.testing.assert_allclose(computed(ENGINE.kernel, *case), in_float64(*case), rtol=0, atol=2e-3)


def test_every_kernel_gives_the_bits_of_this_machines_portable_one(c_kernel):
    cases = [random_case(seed) for seed in range(40 * ROUNDS)]
    for (samples, _, _), odd_value in zip(cases, [np.nan, -np.nan, np.inf, 1e30, 1e-42, -0.0] * 3, strict=False):
        samples[len(samples) // 2] = odd_value
    results = [computed(ENGINE.kernel, *case) for case in cases]
    native.use_kernel("portable")
    for case, result in zip(cases, results, strict=True):
        assert_same_bits(result, computed(native, *case))


def test_a_frame_has_the_same_bits_in_any_lane(c_kernel):
    bank = random_case(7)[1]._replace(lead=0)
    samples = np.random.default_rng(0).normal(size=24 * bank.shift).astype(np.float32)
    whole = computed(ENGINE.kernel, samples, bank, 17)
    for first in range(1, 10):
        assert_same_bits(computed(ENGINE.kernel, samples[first * bank.shift :], bank, 17 - first), whole[first:])


def floats(count):
    return np.ones(count, np.float32)


@pytest.mark.parametrize(
    "change",
    [
        {"samples": floats(0)},
        {"samples": floats(101).view(np.uint8)[1:-3]},
        {"window": floats(0)},
        {"window": floats(17)},
        {"filters": floats(26)},
        {"bins": 0, "filters": floats(0), "out": floats(0)},
        {"bins": -3},
        {"fft_size": 17},
        {"fft_size": 2, "window": floats(2), "filters": floats(6), "lead": 0},
        {"fft_size": -(2**63)},
        {"shift": -1},
        {"shift": 2**62},
        {"shift": 26},
        {"lead": -1},
        {"lead": 13},
        {"least": 0.0},
        {"least": -1.0},
        {"least": np.nan},
        {"frames": -5},
        {"out": floats(14)},
        {"out": bytes(60)},
    ],
)
def test_wrong_arguments_are_refused(change):
    def call(samples, frames, out, **fields):
        return native.fbank(samples, FilterBank(**fields), frames, out)

    bank = FilterBank(floats(12), floats(27), 3, 16, 25, 4, True, 0.97, 1e-7)
    right = bank._asdict() | {"samples": floats(100), "frames": 5, "out": floats(15)}
    assert call(**right)
    with pytest.raises(TypeError):
        call(**right | change)
