import fcntl
import os
import shutil

import pytest

from lhotse_chunkstore.codec.engine import ENGINE, available_kernels

from . import emulated

#: Slow, because the first such test waits for the cross compiler.
EMULATED = [pytest.param(name, marks=pytest.mark.slow) for name in ("qemu-neon", "qemu-portable")]


@pytest.fixture(scope="session")
def arm_driver(tmp_path_factory):
    if not (shutil.which(emulated.COMPILER) and shutil.which(emulated.EMULATOR)):
        (pytest.fail if os.environ.get("REQUIRE_ARM") else pytest.skip)(
            "needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user-static"
        )
    # The workers of pytest-xdist share one build, in the folder that holds theirs.
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    with open(folder / "driver.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return folder / "driver" if (folder / "driver").exists() else emulated.build(folder)


@pytest.fixture(params=[*available_kernels(), *EMULATED])
def kernel(request):
    """Every kernel of this machine, and the aarch64 ones under emulation."""
    before = ENGINE.kernel_name
    if request.param.startswith("qemu-"):
        codec = emulated.EmulatedCodec(request.getfixturevalue("arm_driver"), request.param[5:])
        with codec.process:
            ENGINE.kernel = codec
            yield request.param
    else:
        ENGINE.use_kernel(request.param)
        yield request.param
    ENGINE.use_kernel(before)
