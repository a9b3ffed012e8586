"""What Lhotse's four lilcom backends share: opening an array, reading windows of many together, and encoding one.

They differ only in where they keep an array's streams, which is all that a subclass has to say.
"""

import contextlib
import functools
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence

import numpy as np

from ..codec.engine import ENGINE
from ..codec.layout import Array, divide_up, for_a_kernel, half_tick
from ..codec.lilcom_stream import METHODS, from_chunk, read_header
from ..errors import forget_traceback
from ..storage.fetch import Fetching, Request, fetch_together
from .arrays import Arithmetic, ChunkedArray, OpenArray, PlainArray
from .base import ArrayReader, Backend, SourceArray, Window, WindowRead
from .lilcom_arithmetic import ArithmeticJudge
from .lilcom_array import LilcomArray, LilcomStreams
from .lilcom_windows import LilcomWindow, WindowStreams, decode_windows
from .outputs import CannotEncode, Encoding

#: The most arrays that are opened as witnesses for one path. It bounds the work where none settles the arithmetic.
_MOST_WITNESSES = 64
#: The values above which an array of one stream is read by itself, since a batch of such arrays could fill the RAM.
_LARGEST_FETCHED_WHOLE = 1 << 19
#: The streams that are read back at a time.
_STREAMS_PER_READ = 256
#: The most axes that lilcom takes.
_MOST_AXES = 15
#: The ticks beyond which float32 has no steps as fine as one tick.
_MOST_TICKS = 2.0**23
#: The error that an export allows. Lilcom's float32 arithmetic can pass half a tick by a rounding.
_LARGEST_ERROR_IN_TICKS = 0.505

#: A generator like a ``Fetching``, whose result is the streams that it has fetched.
FetchingStreams = Generator[Request, bytes, WindowStreams]


class LilcomBackend(Backend):
    """A backend that keeps an array as lilcom streams, which split it along axis 0."""

    may_hold_lilcom = True
    takes_a_tick = True
    #: The rows in each stream but the last, as Lhotse writes them by default. None means that an array is one stream.
    stream_rows: int | None = None

    @abstractmethod
    def streams(self, path: str, key: str, reader: ArrayReader) -> LilcomStreams:
        """Returns all the streams of an array."""

    @abstractmethod
    def fetch_window(self, path: str, key: str, start: int, stop: int) -> FetchingStreams:
        """Fetches the streams that Lhotse would decode for rows [start, stop). Either may lie past the end."""

    def open(self, source: SourceArray, reader: ArrayReader) -> OpenArray:
        return open_streams(source, reader, lambda key: self.streams(source.path, key, reader))

    @property
    def is_lossy(self) -> bool:
        return True

    def chunk_rows(self, path: str, key: str, reader: ArrayReader) -> int | None:
        return self.stream_rows

    def start_read(self, window: Window) -> WindowRead:
        values = window.declared_rows * math.prod(window.out.shape[1:])
        if self.stream_rows is None and values > _LARGEST_FETCHED_WHOLE:
            return _LongStreamRead(self, window)
        return _StreamsRead(self, window)

    def encodings(
        self, array: OpenArray, tick_power: int | None, choose_tick: Callable[[], int | None]
    ) -> Iterator[Encoding]:
        if array.dtype != np.float32 or not math.prod(array.shape) or not 0 < len(array.shape) <= _MOST_AXES:
            return
        keeps_its_tick = array.tick_power is not None and tick_power in (None, array.tick_power)
        if keeps_its_tick and isinstance(array, ChunkedArray) and _has_chunks_of(array, self.stream_rows):
            yield _SameStreams(array)
        if (chosen := choose_tick()) is not None:
            yield _NewStreams(array, self.stream_rows or array.rows, chosen)

    def read_back(self, path: str, key: str, reader: ArrayReader) -> Iterator[bytes]:
        streams = self.streams(path, key, reader)
        for first in range(0, len(streams), _STREAMS_PER_READ):
            yield from streams.read(first, first + _STREAMS_PER_READ)


def streams_of_window(start: int, stop: int, stream_rows: int) -> slice:
    """Returns the positions of the streams that hold rows [start, stop)."""
    return slice(start // stream_rows, divide_up(stop, stream_rows))


# Whole arrays


def open_streams(source: SourceArray, reader: ArrayReader, streams_at: Callable[[str], LilcomStreams]) -> OpenArray:
    """Opens a lilcom array in the arithmetic that wrote it. ``streams_at`` gives the streams of any key at its path."""
    streams = streams_at(source.key)
    if not len(streams):
        return PlainArray.of(np.array([]))  # what Lhotse's readers return
    array = LilcomArray(streams)
    if reader.fused is not None:
        array.use(Arithmetic(reader.fused), trusted=True)
        return array

    judge = reader.judge_for(source.path, lambda: ArithmeticJudge(_witnesses(source, reader, streams_at)))
    ask_audio = functools.partial(reader.ask_cut, source.cut) if source.cut and reader.ask_cut else None
    array.use(judge.judge(array, ask_audio), trusted=False)
    return array


def _witnesses(
    source: SourceArray, reader: ArrayReader, streams_at: Callable[[str], LilcomStreams]
) -> Iterator[LilcomArray]:
    for key in reader.keys_beside(source)[:_MOST_WITNESSES]:
        try:
            witness = LilcomArray(streams_at(key))
        except Exception:  # reported when its own turn comes
            continue
        yield witness


# Windows


class _StreamsRead(WindowRead):
    """Fetches a window's streams. Lilcom's own are long, so it takes those of many reads to fill the lanes."""

    def __init__(self, backend: LilcomBackend, window: Window) -> None:
        super().__init__(window)
        self._backend = backend
        self._fetched: LilcomWindow | None = None
        #: The start of the same array, if that has to show which arithmetic wrote it.
        self._witness: LilcomWindow | None = None

    def fetch(self) -> Fetching:
        path, key, start, stop, out = self.window[:5]
        streams = yield from self._backend.fetch_window(path, key, start, stop)
        self._fetched = LilcomWindow(path, streams, out, self.window.ask_audio)
        if self._fetched.wants_a_witness(start):
            streams = yield from self._backend.fetch_window(path, key, 0, 1)
            with contextlib.suppress(ValueError):  # damage there is no fault of these rows
                self._witness = LilcomWindow(path, streams, np.empty_like(out[:0]))

    @classmethod
    def decode_together(cls, reads: Sequence["_StreamsRead"]) -> None:
        windows = (each for read in reads for each in (read._fetched, read._witness))
        decode_windows([each for each in windows if each and each.fits])

    def values(self) -> Array:
        assert self._fetched is not None  # or fetching has failed
        if self._fetched.headers:
            self.stored_rows = self._fetched.rows_of_array(self.stored_rows)
        self.peak = self._fetched.peak
        return self._fetched.result()

    def storage_error(self) -> float:
        if self._fetched is None or not self._fetched.headers:
            return 0.0
        return half_tick(self._fetched.headers[0].tick_power)


class _LongStreamRead(WindowRead):
    """Reads a window of one long stream. That is decoded once for all its windows in a batch, and then let go of."""

    _rows: Array
    _storage_error = 0.0

    def __init__(self, backend: LilcomBackend, window: Window) -> None:
        super().__init__(window)
        self._backend = backend

    @classmethod
    def decode_together(cls, reads: Sequence["_LongStreamRead"]) -> None:
        by_array = defaultdict(list)
        for read in reads:
            by_array[read.window.path, read.window.key].append(read)
        for of_one_array in by_array.values():
            try:
                cls._read_covering_window(of_one_array)
            except Exception as error:  # every backend's library has exceptions of its own
                forget_traceback(error)
                for read in of_one_array:
                    read.error = error

    @staticmethod
    def _read_covering_window(reads: list["_LongStreamRead"]) -> None:
        """Reads one window that covers those of all the reads, and gives each its rows."""
        first = min((read.window for read in reads), key=lambda window: window.start)
        rows = min(max(read.window.stop for read in reads) - first.start, first.declared_rows + 1)
        out = np.empty((rows, *first.out.shape[1:]), np.float32)
        covering = _StreamsRead(reads[0]._backend, first._replace(stop=first.start + rows, out=out))
        (error,) = fetch_together([covering.fetch()])
        if error is not None:
            raise error
        _StreamsRead.decode_together([covering])
        values = covering.values()
        for read in reads:
            read._rows = values[read.window.start - first.start : read.window.stop - first.start].copy()
            read.stored_rows, read._storage_error = covering.stored_rows, covering.storage_error()

    def values(self) -> Array:
        return self._rows

    def storage_error(self) -> float:
        return self._storage_error


# Export


class _AsStreams(Encoding):
    """An encoding whose parts are lilcom streams, which describe themselves."""

    def description(self) -> bytes:
        return b""


class _SameStreams(_AsStreams):
    """Passes on chunks that suit the backend, and that read right in both of lilcom's arithmetics, as they are."""

    array: ChunkedArray

    def parts(self) -> Iterator[bytes]:
        layout, rows_done = self.array.layout, 0
        for slab in self.array.slabs(range(layout.chunks)):
            data = memoryview(slab.data)
            for size in slab.sizes:
                chunk, data = data[:size], data[size:]
                shape = (min(layout.chunk_rows, layout.rows - rows_done), *layout.shape[1:])
                rows_done += shape[0]
                if chunk[0] not in METHODS:
                    raise CannotEncode
                stream, _ = from_chunk(chunk, math.prod(shape))
                header = read_header(stream)
                if not header.stable or header.shape != shape:
                    raise CannotEncode
                yield stream


class _NewStreams(_AsStreams):
    """Encodes the values again, ``stream_rows`` rows to a stream."""

    def __init__(self, array: OpenArray, stream_rows: int, tick_power: int) -> None:
        super().__init__(array)
        self._stream_rows, self._tick_power = stream_rows, tick_power

    def parts(self) -> Iterator[bytes]:
        for block in self.array.blocks(multiple=self._stream_rows):
            for start in range(0, len(block), self._stream_rows):
                yield self._encode(block[start : start + self._stream_rows])

    def _encode(self, values: Array) -> bytes:
        """Returns one stream, after decoding it as Lhotse will."""
        import lilcom

        tick = 2.0**self._tick_power
        if not np.abs(values).max() < _MOST_TICKS * tick:  # NaN fails this too
            raise CannotEncode
        stream = _stable_stream(values, self._tick_power)
        error = float(np.abs(lilcom.decompress(stream) - values).max())
        if not error <= _LARGEST_ERROR_IN_TICKS * tick:
            raise CannotEncode
        self.error = max(self.error, error)
        return stream


def _stable_stream(values: Array, tick_power: int) -> bytes:
    """Returns a stream whose coefficients add up to 1 at most, so that it reads right on x86 and on ARM."""
    if values.ndim == 2:
        rows, cols = values.shape
        chunk, (size,) = ENGINE.kernel.encode(for_a_kernel(values), values.itemsize, rows, cols, rows, tick_power)
        if not size:
            raise CannotEncode
        return from_chunk(memoryview(chunk)[:size], values.size)[0]

    import lilcom_extension

    from_the_row_before = [256] + [0] * (values.ndim - 1)
    # It overwrites what it is given.
    return bytes(lilcom_extension.compress_float(values.copy(), [tick_power, *from_the_row_before]))


def _has_chunks_of(array: ChunkedArray, stream_rows: int | None) -> bool:
    """Returns whether the array's chunks are the streams that a backend with such ``stream_rows`` would have."""
    is_one_short_chunk = array.layout.chunks == 1 and array.rows <= (stream_rows or array.rows)
    return is_one_short_chunk or array.layout.chunk_rows == stream_rows
