"""The kernels' exponentials and logarithms, against NumPy's in float64."""

import numpy as np
import pytest

from lhotse_chunkstore.codec.engine import ENGINE
from lhotse_chunkstore.codec.powers import Term

from ..support.data import ROUNDS


@pytest.mark.parametrize("count", [0, 1, 15, 16, 513, 20_000])
def test_exponentials_and_their_sum(kernel, count):
    logs = np.linspace(-80, 80, count, dtype=np.float32)
    values = np.append(np.float32(0), logs)[1:]  # aligned only as a float
    total = ENGINE.kernel.exponentiate(values)
    expected = np.exp(logs.astype(np.float64))
    np.testing.assert_allclose(values, expected, rtol=1e-6)
    assert total == pytest.approx(expected.sum(), rel=1e-5)


@pytest.mark.parametrize("seed", range(8 * ROUNDS))
def test_terms_anywhere_are_summed_and_floored_after_the_second(kernel, seed):
    rng = np.random.default_rng(seed)
    out = np.exp(rng.uniform(-60, 60, rng.integers(1, 3000))).astype(np.float32)
    terms = [Term(out[: rng.integers(len(out) + 1)], 0, 0.5)]
    for _ in range(rng.integers(1, 4)):
        powers = np.exp(rng.uniform(-60, -10, rng.integers(2000))).astype(np.float32)
        terms.append(Term(powers, int(rng.integers(len(out) + 100)), rng.uniform(0, 9)))
    sums = np.zeros(len(out) + 2100)
    for number, (powers, offset, gain) in enumerate(terms):
        sums[offset : offset + len(powers)] += powers.astype(np.float64) * gain
        sums = np.maximum(sums, 1e-10) if number == 1 else sums
    ENGINE.kernel.log_of_sum(terms, 1e-10, out)
    np.testing.assert_allclose(out, np.log(sums[: len(out)]), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("value", "expected"),
    [(-1000, -np.inf), (-np.inf, -np.inf), (-90, -90), (88, 88), (89, np.inf), (np.inf, np.inf), (np.nan, np.nan)],
)
def test_an_extreme_value_ends_as_in_numpy_and_leaves_its_neighbours_alone(kernel, value, expected):
    values = np.full(1100, -3, np.float32)
    values[600] = value
    ENGINE.kernel.exponentiate(values)
    ENGINE.kernel.log_of_sum([Term(values, 0, 1)], 1e-10, values)
    np.testing.assert_allclose(values, np.where(np.arange(1100) == 600, expected, -3), rtol=0, atol=1e-5)
