"""What a backend can do. A backend is the class for one storage type, and our only code that knows its files.

It serves our commands and our loader. Lhotse's own loading goes through a ``FeaturesReader`` instead.

Only ``Backend.open`` has to be written. The rest has defaults that suit one local file with many arrays in it:

1. ``state`` says whether the file is there and has changed, for every command.
2. ``open`` gives a whole array, through an ``ArrayReader``, to ``migrate``, ``export``, ``verify`` and the repair.
3. ``start_read`` gives a ``WindowRead`` of some rows to the loader.
4. ``output`` creates a file for ``export``.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codec.layout import Array
from ..failures import Problem
from ..manifests.items import Item
from ..storage.fetch import Fetching
from ..storage.locations import locate
from .arrays import OpenArray
from .check import Declared
from .file_state import FileState, Links, LookAt, file_on_disk, is_local_path
from .lilcom_arithmetic import ArithmeticJudge, AskAudio, Readings
from .outputs import Encoding, OutputFile

#: The arrays after which a reader opens its file again. HDF5's caches grow with each array that an open file serves.
_ARRAYS_PER_OPENING = 256
#: The paths of which a reader remembers the arithmetic.
_MOST_JUDGES = 1024

#: The dtype of a stored array, which only its read can tell.
DType = np.dtype[Any]
#: A function like an ``AskAudio``, for the features of a cut that is given as plain data.
AskCut = Callable[[Item, Readings], bool | None]


class Backend(ABC):
    """The files of one storage type. ``path`` and ``key`` are a manifest's ``storage_path`` and ``storage_key``.

    An instance serves many threads and any number of files, and is pickled for workers. So it keeps no file open.
    """

    #: Whether it is one of the storage types of our own archives.
    is_ours = False
    #: Whether it is one of Lhotse's own storage types, and so gives way to a user's reader that takes its name.
    is_lhotses = False
    #: Whether one file holds many arrays. If not, a path is a folder.
    shares_files = True
    #: Whether it can hold stock lilcom streams, whose arithmetic the cut's audio may have to show.
    may_hold_lilcom = False
    #: Whether several ``open`` calls gain from running on threads at once, and are safe there.
    opens_on_threads = False
    #: Whether ``start_read`` takes a window along any axis.
    reads_any_axis = False

    #: The class of the files that ``export`` creates. None means that ``export`` does not offer this backend.
    output: type[OutputFile] | None = None
    #: The storage type in which ``export`` puts the arrays that this one cannot hold.
    stand_in = "numpy_files"
    #: Whether ``export`` rounds values to a tick here.
    takes_a_tick = False
    #: Whether ``export`` names arrays by their cuts, and lists them in a Kaldi script file.
    has_script = False

    def __init__(self, storage_type: str) -> None:
        self.storage_type = storage_type

    # 1. Its files

    def state(self, path: str, key: str, look_at: LookAt) -> FileState:
        """Returns whether the array's file is there, with a stamp that changes when the array may have."""
        if not is_local_path(path):
            return FileState()
        state = look_at(file_on_disk(self.file_of(path, key)))
        return state._replace(shared=self.shares_files)

    def look_for(self, path: str, key: str, look_at: LookAt) -> Problem | None:
        """Returns why an array is not at the path that ``relocate`` has given it, if it is not."""
        return self.state(path, key, look_at).problem

    def file_of(self, path: str, key: str) -> str:
        """Returns the file that holds the array."""
        return path

    def canonical_path(self, path: str) -> str:
        """Returns one spelling for each path, which also works from a worker's directory."""
        return locate(path).canonical()

    def is_script(self, path: str) -> bool:
        """Returns whether the path is a list of paths, in which ``location`` looks a key up. It touches no file."""
        return False

    def location(self, path: str, key: str, look_at: LookAt) -> str:
        """Returns the path that the array is really at. It is another only where ``path`` is a list of paths."""
        return path

    def links(self, path: str, key: str, reader: "ArrayReader") -> Links:
        """Returns the stamps of the other files that the array's values are in."""
        return {}

    def check_registered(self) -> None:  # noqa: B027
        """Raises ChunkStoreError if this backend reads through Lhotse, and no reader is registered there."""

    # 2. Whole arrays

    @abstractmethod
    def open(self, source: "SourceArray", reader: "ArrayReader") -> OpenArray:
        """Opens the array at ``source.path`` and ``source.key``. ``reader.file`` keeps its file open for the next.

        It may raise any exception for bad data. ``failures.failure_of`` says what each counts as: KeyError is a key
        that the file lacks, EOFError a file that is cut short, and so on.
        """

    def name_in(self, key: str) -> str:
        """Returns what to call the array, in a message and in its copy's record."""
        return key

    def offset_in(self, key: str) -> int | None:
        """Returns the byte at which the array starts in its file, if the backend tells that from the key."""
        return None

    def stored_name(self, path: str, key: str) -> str | None:
        """Returns the name that was stored with the array, or None if it has none that can be read."""
        return None

    def content_stamp(self, key: str) -> str:
        """Returns a text that changes exactly when the array's values do, or "" if the key gives none."""
        return ""

    def settings_id(self, path: str) -> str:
        """Returns the id of the extractor's settings that ``extract`` saved beside the file, or ""."""
        return ""

    def precision(self, path: str, key: str) -> tuple[str, int | None] | None:
        """Returns the name of our codec and the tick power that match how the array is stored, if they are known.

        The repair stores new features like that.
        """
        return None

    @property
    def is_lossy(self) -> bool:
        """Whether its storage type alone shows that it rounds features, so that no file need be there to tell."""
        return False

    def chunk_rows(self, path: str, key: str, reader: "ArrayReader") -> int | None:
        """Returns the rows at whose multiples an exact copy of a part can start and stop. None allows no part."""
        return 1

    # 3. Windows, for a batch

    def start_read(self, window: "Window") -> "WindowRead":
        """Returns a read of the window that has touched no file yet.

        This one calls ``open`` with a new reader, and so opens the file again for each window.
        """
        return _ReadThroughOpen(self, window)

    # 4. Export

    def check_export_folder(self, folder: str) -> None:  # noqa: B027
        """Raises ExportError if this backend cannot be written, or could not be read from the folder."""

    def encodings(
        self, array: OpenArray, tick_power: int | None, choose_tick: Callable[[], int | None]
    ) -> Iterator[Encoding]:
        """Yields the ways in which it can hold the array, best first. With none, the array goes to the ``stand_in``.

        ``tick_power`` is the user's, and ``choose_tick`` returns the one to encode at, or None if no tick will do.
        """
        yield Encoding(array)

    def read_back(self, path: str, key: str, reader: "ArrayReader") -> Iterator[bytes]:
        """Yields the bytes that the array's ``Encoding`` gave when it was exported, starting with its description."""
        encoding = Encoding(self.open(SourceArray(self, path, key), reader))
        yield encoding.description()
        yield from encoding.parts()


class SourceArray(NamedTuple):
    """A stored array in any backend, with all that another process needs to open and check it."""

    backend: Backend
    path: str
    key: str
    #: What the first cut that needs it says of it.
    declared: Declared = Declared(None)
    #: That cut, where its audio may have to show which arithmetic wrote the array.
    cut: Item | None = None

    @property
    def file(self) -> str:
        return self.backend.file_of(self.path, self.key)


class ArrayReader(contextlib.ExitStack):
    """Opens arrays one after another, inside a ``with`` block, and holds one file open at a time.

    All its arguments serve to find which arithmetic wrote lilcom arrays. ``sources`` are the arrays that will be
    opened, in order, and ``largest_keys`` has the key of the largest array at each path. Those are the witnesses for an
    array that cannot speak for itself. ``ask_cut`` consults the audio. ``fused`` is the user's word, which settles it.
    """

    def __init__(
        self,
        sources: Sequence[SourceArray] = (),
        largest_keys: Mapping[str, str] | None = None,
        ask_cut: AskCut | None = None,
        fused: bool | None = None,
    ) -> None:
        super().__init__()
        self.ask_cut, self.fused = ask_cut, fused
        self._sources, self._largest_keys = sources, largest_keys or {}
        self._judges: dict[str, ArithmeticJudge] = {}
        self._open_path: str | None = None
        self._open_file: Any = None
        self._openings = 0
        self._latest: tuple[SourceArray, OpenArray] | None = None

    def open(self, source: SourceArray) -> OpenArray:
        """Opens an array. A failure, here or in reading it, is any exception of the backend's library."""
        if self._latest and self._latest[0][:3] == source[:3]:  # another span of the same array
            return self._latest[1]
        self._latest = None
        self._openings += 1
        if self._openings % _ARRAYS_PER_OPENING == 0:
            self._close_file()

        backend = source.backend
        links = backend.links(source.path, source.key, self)  # first, so that a change meanwhile is seen next time
        array = backend.open(source, self)
        array.links = links
        if array.name is None:
            array.name = backend.name_in(source.key)
        self._latest = source, array
        return array

    def file(self, path: str, opener: Callable[[], contextlib.AbstractContextManager[Any]]) -> Any:
        """Returns the open file for ``path``. If another is open, it closes that one and calls ``opener``."""
        if path != self._open_path:
            self._close_file()
            self._open_file = self.enter_context(opener())
            self._open_path = path
        return self._open_file

    def judge_for(self, path: str, make: Callable[[], ArithmeticJudge]) -> ArithmeticJudge:
        """Returns the one judge of the arrays at a path, which ``make`` creates at the first call."""
        if path not in self._judges:
            if len(self._judges) == _MOST_JUDGES:
                self._judges.clear()
            self._judges[path] = make()
        return self._judges[path]

    def keys_beside(self, source: SourceArray) -> list[str]:
        """Returns other keys at the same path: that of the largest array, and then those that are still to come."""
        same_path = [each.key for each in self._sources if each.path == source.path]
        later = same_path[same_path.index(source.key) :] if source.key in same_path else []
        keys = dict.fromkeys([self._largest_keys.get(source.path, source.key), *later])
        return [key for key in keys if key != source.key]

    def _close_file(self) -> None:
        self._open_path = None
        self.close()


class Window(NamedTuple):
    """Some rows of a stored array, and the part of a batch that they are for."""

    path: str
    key: str
    start: int
    #: The row to stop before. It may lie past the end of the array.
    stop: int
    #: The array that the rows should go into, if they have its shape and dtype. With no axes, it asks for a scalar.
    out: Array
    #: The rows of the whole array, as its manifest declares them.
    declared_rows: int
    #: The function that has Lhotse load the same rows, from the path that it is given.
    load: Callable[[str], Array]
    #: The function that consults the cut's audio on lilcom's arithmetic, if the cut has audio.
    ask_audio: AskAudio | None = None
    #: The axis that the rows are counted along. Only a backend that ``reads_any_axis`` is given another than 0.
    axis: int = 0


class WindowRead(ABC):
    """The read of one window, in three stages, so that a batch can take all its reads through each stage together.

    ``fetch`` waits for the storage, ``decode_together`` does the work that gains from having many reads, and
    ``values`` does the rest.
    """

    #: What stopped it in the first two stages. ``values`` is then not called.
    error: Exception | None = None
    #: The largest magnitude among the values, if decoding has found it anyway.
    peak: float | None = None

    def __init__(self, window: Window) -> None:
        self.window = window
        #: The rows of the whole array. They stay as declared where the backend does not tell.
        self.stored_rows = window.declared_rows

    def fetch(self) -> Fetching:
        """Yields the requests that it needs answered, as ``storage/fetch.py`` describes them."""
        yield from ()

    @classmethod  # noqa: B027
    def decode_together(cls, reads: Sequence[Any]) -> None:
        """Takes the reads of this class in a batch, after their fetching. It raises nothing for one that fails."""

    @abstractmethod
    def values(self) -> Array:
        """Returns the rows. They are ``window.out`` itself if they went straight there."""

    def storage_error(self) -> float:
        """Returns the most that the backend says it has moved a value by."""
        return 0.0

    def may_be_the_data(self, error: Exception) -> bool:
        """Returns False for an error that must be a bug. Bad bytes make most libraries raise all sorts."""
        return True


class _ReadThroughOpen(WindowRead):
    """Opens the whole array, and takes the window from it."""

    def __init__(self, backend: Backend, window: Window) -> None:
        super().__init__(window)
        self._backend = backend
        self._rows: Array | None = None

    def fetch(self) -> Fetching:
        if self._backend.opens_on_threads:
            yield self._load

    def values(self) -> Array:
        return self._read() if self._rows is None else self._rows

    def _load(self) -> None:
        """Reads the rows now. Either copy frees the rest of the array, which a batch would otherwise hold."""
        rows, out = self._read(), self.window.out
        if rows.shape == out.shape and rows.dtype == out.dtype:
            out[...] = rows
            self._rows = out
        else:
            self._rows = rows.copy()

    def _read(self) -> Array:
        window = self.window
        with ArrayReader() as reader:
            array = self._backend.open(SourceArray(self._backend, window.path, window.key), reader)
            self.stored_rows = array.rows
            return array.window(window.start, window.stop)
