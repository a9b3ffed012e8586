"""The codec built for aarch64 and run under qemu, behind the functions of the C extension."""

import struct
import subprocess

import numpy as np

from lhotse_chunkstore.codec import lilcom_stream
from lhotse_chunkstore.codec.chunks import ChunkRun

from ..support.data import ROOT
from ..support.processes import run

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64-static"


def build(folder):
    sources = ROOT / "lhotse_chunkstore/codec/csrc"
    files = [
        ROOT / "tests/codec/driver.c",
        *(file for file in sources.glob("*.c") if not file.name.startswith("module")),
    ]
    flags = [
        "-O3",
        "-static",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-ffp-contract=off",
        "-fno-math-errno",
        "-fno-strict-aliasing",
    ]
    run(COMPILER, *flags, f"-I{sources}", *files, "-lm", "-o", folder / "driver")
    return folder / "driver"


class EmulatedCodec:
    def __init__(self, driver, kernel):
        self.process = subprocess.Popen([EMULATOR, driver, kernel], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def _ask(self, operation, data, index=b"", tag=0, first=0, shape=(0, 0, 0), window=(0, 0), tick_power=0):
        fields = operation, len(data), len(index), tag, first, *shape, *window, tick_power
        self.process.stdin.write(struct.pack("<10Qq", *fields) + bytes(data) + bytes(index))
        self.process.stdin.flush()
        status, number, size = struct.unpack("<3Q", self.process.stdout.read(24))
        out = self.process.stdout.read(size)
        if status:
            raise ValueError(first + number, ["index", "checksum", "stream"][status - 1])
        return number, out

    def crc32c(self, data):
        return self._ask(0, data)[0]

    def check(self, *chunks):
        self._ask(1, *chunks)

    def seal(self, data, *rest):
        data[:] = self._ask(2, data, *rest)[1]

    def decode(self, data, index, tag, first, rows, cols, chunk_rows, start, stop, out):
        values = self._ask(3, data, index, tag, first, (rows, cols, chunk_rows), (start, stop))[1]
        out[...] = np.frombuffer(values, np.float32).reshape(out.shape)
        run = ChunkRun(data, index, tag, first)
        return [position for position in range(run.length) if run.chunk(position)[0] not in lilcom_stream.METHODS]

    def encode(self, values, itemsize, rows, cols, chunk_rows, tick_power):
        out = self._ask(4, values.tobytes(), shape=(rows, cols, chunk_rows), tick_power=tick_power)[1]
        sizes = np.frombuffer(out, "<u8", -(-rows // chunk_rows)).tolist()
        return bytearray(out[8 * len(sizes) :][: sum(sizes)]), sizes

    def restart_table(self, stream, rows, cols):
        return self._ask(5, stream, shape=(rows, cols, rows))[1]
