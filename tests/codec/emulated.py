"""The codec built for aarch64 and run under qemu, behind the functions of the C extension."""

import struct
import subprocess

import numpy as np

from lhotse_chunkstore.codec import lilcom_stream
from lhotse_chunkstore.codec.chunks import ChunkMethod, ChunkRun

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

    def _ask(self, operation, data, index=b"", tag=0, first=0, shape=(0, 0, 0), window=(0, 0), floats=(4, 0)):
        fields = operation, len(data), len(index), tag, first, *shape, *window, *floats
        self.process.stdin.write(struct.pack("<11Qq", *fields) + bytes(data) + bytes(index))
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

    def decode(self, *arguments):
        return self._decode(3, lilcom_stream.METHODS, *arguments, 4, 0)

    def rice_decode(self, *arguments):
        return self._decode(6, [ChunkMethod.RICE], *arguments)

    def _decode(self, operation, methods, data, index, tag, first, rows, cols, chunk_rows, start, stop, out, *floats):
        values = self._ask(operation, data, index, tag, first, (rows, cols, chunk_rows), (start, stop), floats)[1]
        out.reshape(-1).view(np.uint8)[:] = np.frombuffer(values, np.uint8)
        run = ChunkRun(data, index, tag, first)
        return [position for position in range(run.length) if run.chunk(position)[0] not in methods]

    def encode(self, *arguments):
        return self._encode(4, *arguments)

    def rice_encode(self, *arguments):
        return self._encode(7, *arguments)

    def _encode(self, operation, values, itemsize, rows, cols, chunk_rows, tick_power):
        out = self._ask(operation, values.tobytes(), shape=(rows, cols, chunk_rows), floats=(itemsize, tick_power))[1]
        sizes = np.frombuffer(out, "<u8", -(-rows // chunk_rows)).tolist()
        return bytearray(out[8 * len(sizes) :][: sum(sizes)]), sizes

    def restart_table(self, stream, rows, cols):
        return self._ask(5, stream, shape=(rows, cols, rows))[1]

    def decode_streams(self, streams, cols, fused):
        index = b"".join(struct.pack("<4Q", len(each.data), each.rows, each.start, each.stop) for each in streams)
        out = self._ask(8, b"".join(each.data for each in streams), index, fused, shape=(0, cols, 0))[1]
        sizes = [len(streams), *(each.out.size for each in streams)]
        peaks, *windows, _ = np.split(np.frombuffer(out, "f4"), np.cumsum(sizes))
        for each, window in zip(streams, windows, strict=True):
            each.out[:] = window.reshape(each.out.shape)
        return [None if peak < 0 else peak for peak in peaks.tolist()]

    def peak(self, values):
        return struct.unpack("<f", self._ask(11, values.tobytes())[1])[0]

    def exponentiate(self, values):
        out = self._ask(9, values.tobytes())[1]
        values.flat = np.frombuffer(out, "f4", offset=8)
        return struct.unpack_from("<d", out)[0]

    def log_of_sum(self, terms, least, out):
        index = b"".join(struct.pack("<2Qd", each.powers.size, each.offset, each.gain) for each in terms)
        data = struct.pack("<f", least) + b"".join(each.powers.tobytes() for each in terms)
        out.flat = np.frombuffer(self._ask(10, data, index, shape=(out.size, 0, 0))[1], "f4")

    def stretch(self, values, cols, out):
        out.flat = np.frombuffer(self._ask(13, values.tobytes(), shape=(len(out), cols, 0))[1], "f4")

    def fbank(self, samples, bank, frames, out):
        sizes = len(bank.window), bank.fft_size, bank.shift, bank.lead
        index = struct.pack("<5Q2f", *sizes, bank.removes_mean, bank.preemphasis, bank.least)
        data = bank.window.tobytes() + bank.filters.tobytes() + samples.tobytes()
        out.flat = np.frombuffer(self._ask(12, data, index, shape=(frames, bank.bins, 0))[1], "f4")
        return True
