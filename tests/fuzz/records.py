"""An Atheris target for the record parser and the C binding. scripts/fuzz.sh runs it.

It edits an intact record's parts, gives them valid checksums, and then may damage the file too.
"""

import contextlib
import os
import sys
import tempfile
import warnings
from unittest import mock

import atheris

with atheris.instrument_imports(include=["lhotse_chunkstore"]):
    from lhotse_chunkstore import Archive, ChunkStoreError
    from lhotse_chunkstore.archive.reader import next_range, read_array
    from lhotse_chunkstore.codec import _native, lilcom_stream
    from lhotse_chunkstore.codec.chunks import make_chunk
    from lhotse_chunkstore.codec.engine import ENGINE
    from lhotse_chunkstore.codec.table import LILCOM, RICE

import numpy as np

from tests.archive.forgery import descriptor, forge
from tests.codec.streams import encode
from tests.support.data import logmel


def intact_parts(array, tick_power, codec=LILCOM):
    layout, methods, payloads = encode(array, tick_power, codec)
    packed = descriptor(layout.shape, layout.chunk_rows, layout.dtype.str.encode(), layout.codec.id)
    return [packed + b"name", *map(make_chunk, methods, payloads)]


def with_restarts(array):
    (stream,) = encode(array)[2]
    table = ENGINE.kernel.restart_table(stream, *array.shape)
    return [descriptor(array.shape, len(array)), lilcom_stream.to_chunk(stream, False, table)]


RECORDS = [
    intact_parts(logmel(60), -5),
    intact_parts(np.where(np.arange(40)[:, None] == 3, np.nan, logmel(40)), -5),
    intact_parts(logmel(20), None),
    intact_parts(np.arange(600).reshape(50, 4, 3) % 9, None),
    intact_parts(np.arange(70 * 700, dtype="i2").reshape(70, 700) % 9, None),
    intact_parts(np.array([True, False]), None),
    intact_parts(np.zeros((0, 3)), None),
    with_restarts(logmel(7, 300)),
    intact_parts(np.repeat(logmel(35), 2, axis=0), -5, RICE),
    intact_parts(np.where(np.arange(70)[:, None] == 66, np.nan, logmel(70)), -5, RICE),
    intact_parts(logmel(20, 6).reshape(20, 2, 3).astype("f8") * 1e4, -5, RICE),
]


def check(data):
    given = atheris.FuzzedDataProvider(data)
    number = given.ConsumeIntInRange
    parts = [bytearray(part) for part in given.PickValueInList(RECORDS)]
    for _ in range(number(0, 4)):
        part = parts[number(0, 1) * number(0, len(parts) - 1)]
        at = number(0, min(len(part), given.PickValueInList([48, 9999])))
        part[at : at + number(0, 3)] = given.ConsumeBytes(number(0, 3))
    rows = int.from_bytes(parts[0][11:19], "little")
    flags = given.PickValueInList([0, 0, 0, 0, 1, 2, 31, 32])
    key = forge(PATH, bytes(parts[0]), [bytes(part) for part in parts[1:]], rows, flags=flags)
    with open(PATH, "r+b") as file:
        for _ in range(number(0, 1)):
            os.pwrite(file.fileno(), given.ConsumeBytes(2), number(0, 300))
            file.truncate(max(0, os.path.getsize(PATH) - number(0, 1) * number(0, 300)))

    results = []
    window = number(0, 70), number(0, 70)
    for kernel in _native.kernels():
        ENGINE.use_kernel(kernel)
        try:
            whole = read_array(PATH, key)
        except ChunkStoreError as error:
            results.append(type(error))
            with contextlib.suppress(ChunkStoreError, IndexError):
                read_array(PATH, key, *window)
        else:
            results.append(whole.tobytes())
            along_time = (slice(None),) * flags + (slice(*window),)
            assert not whole.ndim or read_array(PATH, key, *window).tobytes() == whole[along_time].tobytes()
    fetched = {}
    with open(PATH, "rb") as file:
        while wanted := next_range(key, *window, fetched):
            assert len(fetched) < 3 and wanted not in fetched
            fetched[wanted] = os.pread(file.fileno(), wanted[1], wanted[0])
    # Python, left to itself, makes the checks that the kernel's read_step makes.
    with mock.patch.object(_native, "read_step", lambda *_: None):
        try:
            results.append(read_array(PATH, key).tobytes())
        except ChunkStoreError as error:
            results.append(type(error))
    assert len(set(results)) == 1
    with contextlib.suppress(ChunkStoreError):
        for record in Archive(PATH):
            record.read()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        PATH = os.path.join(folder, "a.lcs")
        atheris.Setup(sys.argv, check)
        atheris.Fuzz()
