"""Writes a golden archive, and the values that it must always give: ``make.py NAME``.

When a release adds to the format, give it a function and a name here.
Never replace or remove an existing pair of files.
"""

import sys
from pathlib import Path

import lilcom
import numpy as np

from lhotse_chunkstore import Archive
from lhotse_chunkstore.codec import lilcom_stream
from lhotse_chunkstore.codec.chunks import join_chunks
from lhotse_chunkstore.codec.engine import ENGINE
from lhotse_chunkstore.codec.layout import DTYPES, Layout
from lhotse_chunkstore.codec.table import LILCOM, LILCOM_FUSED, RICE
from tests.support.archives import open_writer, put
from tests.support.data import logmel


def lilcom_and_lossless(writer):
    features, rng = logmel(60, 40), np.random.default_rng(0)
    features[24:48] = -23.025
    put(writer, features, "lilcom")
    put(writer, features[:9].astype("f8"), "lilcom float64", -10)
    put(writer, features[:9].reshape(9, 10, 4), "three axes")
    put(writer, np.where(np.arange(60)[:, None] == 55, np.float32("inf"), features), "with an exact chunk")
    put(writer, logmel(60, 40), "pcodec floats", None)
    put(writer, rng.integers(1024, size=(3000, 8)).astype("i8") // 256, "pcodec tokens")
    put(writer, np.zeros((0, 80), "f4"), "empty")
    put(writer, np.array(7), "no axes")
    for name, dtype in DTYPES.items():
        put(writer, (np.arange(200) % 7).astype(dtype), f"pcodec {name}", None)
        put(writer, np.array([1, 0]).astype(dtype), f"raw {name}", None)
    for fused, name in enumerate(["copied plain", "copied fused"]):
        long, short = (lilcom.compress(logmel(rows, 20), -5) for rows in (90, 7))
        chunks = [
            lilcom_stream.to_chunk(long, fused, ENGINE.kernel.restart_table(long, 90, 20)),
            lilcom_stream.to_chunk(short, fused),
        ]
        layout = Layout(np.dtype("f4"), (97, 20), LILCOM_FUSED if fused else LILCOM, -5, 90)
        writer.append(name, layout, [join_chunks(chunks)])


def rice(writer):
    features, rng = logmel(150, 23), np.random.default_rng(0)
    features[24:48] = features[140:] = -23.025
    with_infinity = logmel(66)
    with_infinity[65, 0] = np.inf
    # Groups of white noise with a mean of 0, each twice as loud as the one before.
    groups = [rng.uniform(0.75, 1, 128) * 2.0**power for power in range(-1, 15)]
    every_width = np.concatenate([rng.permutation(np.append(group, -group)) for group in np.multiply(groups, 1.5)])
    arrays = {
        "repeats": (features, -5),
        "raw bits": (features[:30], -20),
        "float64 with 16 raw bits": (rng.uniform(-(2**31) + 1, 2**31 - 1, (3, 7)), 0),
        "big-endian, three axes": (features[:9, :20].reshape(9, 5, 4).astype(">f4"), -5),
        "two chunks, one lossless": (with_infinity, -2),
        "every width": (every_width.astype("f4"), 0),
        "no axes": (np.array(3e6), 20),
    }
    for name, (array, tick_power) in arrays.items():
        put(writer, array, name, tick_power, RICE)


def time_axis(writer):
    tokens = np.random.default_rng(0).integers(4, size=(8, 3000)).astype("i2")
    put(writer, tokens, "tokens in two chunks", time_axis=1)
    put(writer, logmel(60, 40).T, "lilcom", time_axis=1)
    put(writer, logmel(30, 6).reshape(2, 30, 3), "Rice, in the middle", -5, RICE, time_axis=1)
    put(writer, np.arange(30).reshape(2, 3, 5), "last of three", time_axis=2)
    put(writer, np.zeros((8, 0), "i8"), "empty", time_axis=1)


name = sys.argv[1]
path = Path(__file__).with_name(name + ".lcs")
assert not path.exists()
with open_writer(path) as writer:
    {"format-1": lilcom_and_lossless, "format-1-rice": rice, "format-1-time-axis": time_axis}[name](writer)
np.savez_compressed(path.with_suffix(".npz"), **{f"{r.key} {r.name}": r.read() for r in Archive(path)})
