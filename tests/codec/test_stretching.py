"""The kernels' resampling of rows, against a sum in float64."""

import numpy as np
import pytest

from lhotse_chunkstore.codec.engine import ENGINE


def keys_cubic(distance):
    near = 1.25 * distance**3 - 2.25 * distance**2 + 1
    far = -0.75 * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


@pytest.mark.parametrize(("rows", "new_rows"), [(1, 1), (1, 9), (2, 1), (9, 1), (40, 40), (81, 3), (50, 77), (77, 50)])
@pytest.mark.parametrize("cols", [1, 23, 80])
def test_each_new_row_is_a_weighted_sum_of_its_neighbours(kernel, rows, new_rows, cols):
    values = np.random.default_rng(rows).normal(size=(rows, cols)).astype(np.float32)
    guarded = np.full((new_rows + 2, cols), 7, np.float32)
    ENGINE.kernel.stretch(values, cols, guarded[1:-1])
    positions = (np.arange(new_rows) + 0.5) * rows / new_rows - 0.5
    weights = keys_cubic(np.abs(positions[:, None] - np.arange(-2, rows + 2)))
    np.testing.assert_allclose(guarded[1:-1], weights @ np.pad(values, [(2, 2), (0, 0)], "edge"), rtol=0, atol=1e-4)
    assert (guarded[[0, -1]] == 7).all()


@pytest.mark.parametrize(
    ("count", "cols", "new_count"), [(0, 2, 4), (4, 2, 0), (5, 2, 4), (4, 2, 5), (4, 0, 4), (4, -1, 4)]
)
def test_the_c_refuses_what_is_not_whole_rows(count, cols, new_count):
    native = pytest.importorskip("lhotse_chunkstore.codec._native")
    with pytest.raises(TypeError):
        native.stretch(np.zeros(count, np.float32), cols, np.zeros(new_count, np.float32))
