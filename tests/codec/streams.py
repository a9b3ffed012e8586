"""Between bare lilcom chunks and the codec's runs."""

import math

import lilcom
import numpy as np

from lhotse_chunkstore.codec import engine, frames, lilcom_stream
from lhotse_chunkstore.codec.decoding import decode_rows
from lhotse_chunkstore.codec.encoding import encode_array, rows_of
from lhotse_chunkstore.codec.layout import LILCOM, Layout, plan


def decode(chunks, shape, chunk_rows, window=None, fused=None, slack=8, tables=None):
    """By default in the arithmetic of this machine's lilcom, which is then the oracle."""
    fused = lilcom_stream.machine_is_fused() if fused is None else fused
    data, sizes = frames.join_frames(
        frames.lilcom_frame(chunk, fused, tables[i] if tables else b"") for i, chunk in enumerate(chunks)
    )
    index = frames.build_index(sizes)
    engine.seal(data, index, 5, 0)
    layout = Layout(np.dtype("f4"), shape, LILCOM, 0, chunk_rows)
    return decode_rows(layout, data + bytes(slack), index, 5, 0, *(window or (0, shape[0])))


def restart_tables(chunks):
    shapes = [lilcom_stream.read_header(chunk).shape for chunk in chunks]
    return [
        engine.restart_table(chunk, shape[0], math.prod(shape[1:])) for chunk, shape in zip(chunks, shapes, strict=True)
    ]


def oracle(chunks):
    return np.concatenate([lilcom.decompress(chunk) for chunk in chunks])


def encode(array, tick_power=-5):
    """The layout, and each chunk's method and payload."""
    layout = plan(array.dtype, array.shape, tick_power)
    chunks = []
    for data, sizes in encode_array(layout, rows_of(array)):
        index = frames.build_index(sizes)
        chunks += [bytes(frames.frame_at(data, index, place)[:-4]) for place in range(len(sizes))]
    return layout, [chunk[0] for chunk in chunks], [chunk[1:] for chunk in chunks]
