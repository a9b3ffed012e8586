import numpy as np
import pytest

from lhotse_chunkstore.codec.precision import largest_magnitude


@pytest.mark.parametrize("count", [1, 63, 64, 65, 200])
@pytest.mark.parametrize(
    ("value", "expected"), [(7, 7), (-7, 7), (-np.inf, np.inf), (np.nan, np.inf), (-np.nan, np.inf)]
)
def test_the_largest_magnitude_is_found_wherever_it_is(kernel, count, value, expected):
    for position in range(0, count, 7 if count > 65 else 1):
        values = np.linspace(-5, 5, count + 1, dtype=np.float32)[1:]  # aligned only as a float
        values[position] = value
        assert largest_magnitude(values) == expected


def test_no_values_have_none(kernel):
    assert largest_magnitude(np.empty((0, 80), np.float32)) == 0
