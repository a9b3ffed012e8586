"""For tests that lean on something which the oldest supported Lhotse lacks."""

import lhotse
import pytest


def needs_lhotse_1_33(reason):
    major, minor = map(int, lhotse.__version__.split(".")[:2])
    return pytest.mark.skipif((major, minor) < (1, 33), reason=f"needs Lhotse 1.33, {reason}")
