"""Arrays for tests, and the shared real data where it exists."""

import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
#: How much longer the seeded loops run under scripts/long_tests.sh.
ROUNDS = 25 if os.environ.get("LONG_RUN") else 1
#: The most by which our Fbank differs from Lhotse's.
FBANK_ERROR = 0.005


def shared(name):
    folder = ROOT.parent / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"the real data in ../shared/data/{name} is not here")
    return folder


def logmel(frames, bins=80, seed=0):
    """Correlated along both axes, as log-mel speech is, so that stock lilcom picks unstable coefficients."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(frames + 8, bins + 8))
    smooth = sum(noise[i : i + frames, j : j + bins] for i in range(8) for j in range(8))
    return (smooth / 2 - 8 + rng.normal(size=(frames, bins)) / 2).astype(np.float32)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def nearest_multiples(array, tick_power=-5):
    """What Rice storage gives back. From 2^53 ticks on, every float is a multiple already."""
    result = array.copy()
    with np.errstate(invalid="ignore"):
        small = np.abs(array) < 2.0 ** (53 + tick_power)
    result[small] = np.ldexp(np.rint(np.ldexp(array[small].astype(np.float64), -tick_power)), tick_power) + 0
    return result


def assert_within_half_tick(actual, expected, tick_power=-5, slack=0):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    finite = np.isfinite(expected)
    assert actual[~finite].tobytes() == expected[~finite].tobytes()
    error = np.abs(actual[finite].astype(np.float64) - expected[finite])
    assert error.max(initial=0) <= 2.0**tick_power / 2 + slack


def assert_near_lhotses(actual, expected):
    """What our Fbank promises. NaN must be in the same places."""
    actual = np.asarray(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=FBANK_ERROR)
