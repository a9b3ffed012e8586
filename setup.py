"""Builds the C codec and ships the start-up hook. The metadata is in setup.cfg."""

import os
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

HOOK = "lhotse_chunkstore.pth"


class BuildWithHook(build_py):
    def run(self) -> None:
        super().run()
        # An editable install ignores build_lib, and packs whatever is in install_lib.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        self.copy_file(HOOK, os.path.join(folder, HOOK), preserve_mode=False)


codec = Extension(
    "lhotse_chunkstore.codec._native",
    sources=sorted(glob("lhotse_chunkstore/codec/csrc/*.c")),
    depends=sorted(glob("lhotse_chunkstore/codec/csrc/*.h")),
    libraries=["m"],
    extra_compile_args=[
        "-O3",
        "-std=gnu11",
        # Decoded values depend on every rounding. These come after, and so beat, the user's CFLAGS.
        "-fno-fast-math",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
        "-fvisibility=hidden",
    ],
    optional=os.environ.get("LHOTSE_CHUNKSTORE_REQUIRE_C") != "1",
)

setup(ext_modules=[codec], cmdclass={"build_py": BuildWithHook})
