import os
import shutil

import pytest

from lhotse_chunkstore.codec import engine

from . import emulated


@pytest.fixture(scope="session")
def arm_driver(tmp_path_factory):
    if not (shutil.which(emulated.COMPILER) and shutil.which(emulated.EMULATOR)):
        (pytest.fail if os.environ.get("REQUIRE_ARM") else pytest.skip)(
            "needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user-static"
        )
    return emulated.build(tmp_path_factory.mktemp("arm"))


@pytest.fixture(params=[*engine.available_kernels(), "qemu-neon", "qemu-portable"])
def kernel(request):
    """Every kernel of this machine, and the aarch64 ones under emulation."""
    before = engine.kernel_name()
    if request.param.startswith("qemu-"):
        codec = emulated.EmulatedCodec(request.getfixturevalue("arm_driver"), request.param[5:])
        with codec.process:
            vars(engine).update({name: getattr(codec, name) for name in engine._FUNCTIONS})
            yield request.param
    else:
        engine.use_kernel(request.param)
        yield request.param
    engine.use_kernel(before)
