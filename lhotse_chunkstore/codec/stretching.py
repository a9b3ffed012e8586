"""A ``Kernel``'s function for SpecAugment's time warp, in NumPy.

Lhotse's warp is torch's bicubic resize with the width unchanged. So each new row is a weighted sum of the four old rows
around its position, by Keys' cubic, with the first and last rows repeated past the edges.
"""

import numpy as np

from .layout import Array

#: The cubic's slope at a distance of 1, which is Keys' ``a``.
_SLOPE = -0.75


def stretch(values: Array, cols: int, out: Array) -> None:
    """Does the work of ``Kernel.stretch``."""
    values, out = values.reshape(-1, cols), out.reshape(-1, cols)
    # As torch does with a fused multiply-add, a position is rounded once, from a float32 scale. Any other rounding
    # moves the values of a long cut by 0.003 and more.
    scale = float(np.float32(len(values)) / np.float32(len(out)))
    positions = (scale * (np.arange(len(out)) + 0.5) - 0.5).astype(np.float32)
    wholes = np.floor(positions)
    x = (positions - wholes)[:, None]
    a, b, c, d = (values.take(wholes.astype(np.intp) + step, axis=0, mode="clip") for step in (-1, 0, 1, 2))
    np.add(_far_weight(1 + x) * a + _near_weight(x) * b, _near_weight(1 - x) * c + _far_weight(2 - x) * d, out=out)


def _near_weight(distance: Array) -> Array:
    return ((_SLOPE + 2) * distance - (_SLOPE + 3)) * distance * distance + 1


def _far_weight(distance: Array) -> Array:
    return np.asarray(_SLOPE * (((distance - 5) * distance + 8) * distance - 4))
