import os

import pytest
from hypothesis import HealthCheck, settings

from lhotse_chunkstore import handle_scope
from lhotse_chunkstore.codec.engine import ENGINE, available_kernels

# Tests fork, and run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")

_common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **_common)
settings.register_profile("long", max_examples=3000, **_common)
settings.load_profile("long" if os.environ.get("LONG_RUN") else "quick")


@pytest.fixture(autouse=True)
def fresh_handles():
    with handle_scope(64):
        yield


@pytest.fixture(params=available_kernels())
def kernel(request):
    before = ENGINE.kernel_name
    ENGINE.use_kernel(request.param)
    yield request.param
    ENGINE.use_kernel(before)
