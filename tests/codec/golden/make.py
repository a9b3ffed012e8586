"""Has the real lilcom package write original.npy on this machine, and decode what it wrote.

The results are written-on-MACHINE.llc and written-on-MACHINE.npy, where MACHINE is x86 or arm. Nothing of
lhotse_chunkstore takes part. The original is synthetic, and is made only if it is missing.

The committed files come from the Linux wheels of lilcom 1.8.2, with NumPy 2.4.6 and Python 3.11. In the
repository's root, on x86-64:

    python -m tests.codec.golden.make

Then on the same machine, with Debian's qemu-user-static and libc6-arm64-cross, and an empty folder $ARM:

    micromamba create -y -p $ARM/python --platform linux-aarch64 -c conda-forge --no-pyc python=3.11
    pip install --target $ARM/packages --only-binary :all: --python-version 3.11 \\
        --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 lilcom==1.8.2 numpy==2.4.6 pytest
    PYTHONPATH=$ARM/packages qemu-aarch64-static -L /usr/aarch64-linux-gnu $ARM/python/bin/python3.11 \\
        -m tests.codec.golden.make
"""

import platform
from pathlib import Path

import lilcom
import numpy as np

from tests.support.data import logmel

MACHINES = {"x86_64": "x86", "aarch64": "arm"}
#: Enough for the values to blow up when they are decoded in the other machine's arithmetic.
FRAMES = 64

folder, machine = Path(__file__).parent, MACHINES[platform.machine()]
if not (folder / "original.npy").exists():
    np.save(folder / "original.npy", logmel(FRAMES))
stream = lilcom.compress(np.load(folder / "original.npy"), tick_power=-5)
(folder / f"written-on-{machine}.llc").write_bytes(stream)
np.save(folder / f"written-on-{machine}.npy", lilcom.decompress(stream))
