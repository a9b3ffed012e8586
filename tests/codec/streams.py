"""Between bare lilcom chunks and the codec's runs."""

import math

import lilcom
import numpy as np

from lhotse_chunkstore.codec import lilcom_stream
from lhotse_chunkstore.codec.chunks import ChunkRun, build_index, join_chunks
from lhotse_chunkstore.codec.decoding import decode_rows
from lhotse_chunkstore.codec.encoding import encode_array, rows_of
from lhotse_chunkstore.codec.engine import ENGINE
from lhotse_chunkstore.codec.layout import Layout
from lhotse_chunkstore.codec.table import LILCOM

from ..support.archives import layout_for


def decode(chunks, shape, chunk_rows, window=None, fused=None, slack=8, tables=None):
    """By default in the arithmetic of this machine's lilcom, which is then the oracle."""
    fused = lilcom_stream.machine_is_fused() if fused is None else fused
    data, sizes = join_chunks(
        lilcom_stream.to_chunk(chunk, fused, tables[i] if tables else b"") for i, chunk in enumerate(chunks)
    )
    index = build_index(sizes)
    ENGINE.kernel.seal(data, index, 5, 0)
    layout = Layout(np.dtype("f4"), shape, LILCOM, 0, chunk_rows)
    return decode_rows(layout, ChunkRun(data + bytes(slack), index, 5, 0), *(window or (0, shape[0])))


def restart_tables(chunks):
    shapes = [lilcom_stream.read_header(chunk).shape for chunk in chunks]
    return [
        ENGINE.kernel.restart_table(chunk, shape[0], math.prod(shape[1:]))
        for chunk, shape in zip(chunks, shapes, strict=True)
    ]


def oracle(chunks):
    return np.concatenate([lilcom.decompress(chunk) for chunk in chunks])


def encode(array, tick_power=-5, codec=LILCOM):
    """The layout, and each chunk's method and payload."""
    layout = layout_for(array, tick_power, codec)
    chunks = []
    for data, sizes in encode_array(layout, rows_of(array)):
        run = ChunkRun(data, build_index(sizes), 0, 0)
        chunks += [bytes(run.chunk(position)[:-4]) for position in range(run.length)]
    return layout, [chunk[0] for chunk in chunks], [chunk[1:] for chunk in chunks]
