"""The read of one cut's custom array: which frames, through which window, and what to say if it fails."""

import functools
import math
from typing import NoReturn

import numpy as np

from ..backends.base import Window, WindowRead
from ..backends.check import Contents, Declared, check
from ..backends.table import backend_for
from ..codec.layout import DTYPES, Array
from ..errors import FeaturesUnavailableError
from ..failures import Damage, Failure, Problem
from ..features.kinds import NOTHING_STORED
from ..features.lhotse_types import DataCut
from ..features.stored import FailedRead, decode, fetch, is_out_of_step, name_in_message, quote, start_read
from ..manifests.references import as_shape
from ..plugin.lhotse_arrays import ArrayManifest, TemporalArray, frames_loaded, may_be_a_segment, read_rows
from ..redaction import safe_cause
from ..storage.locations import path_to_read

#: The values above which an array that has to be read whole for some of its frames is read by itself, since a batch
#: of such arrays could fill the RAM.
_LARGEST_READ_TOGETHER = 1 << 21
#: The command that the errors of our archives advise, which repairs features.
_REPAIR = "lhotse-chunkstore extract --missing-only"
_NUMBERS = float, int, np.number

#: What stands for the number of frames in a ``form``.
TIME = "time"


class FieldRead:
    """Reads the frames of a field that a track loads. Making one counts them, and ``start`` makes the read.

    Those that are ``is_staged`` then go through ``fetch`` and ``decode`` together, and each gives its ``values``.
    """

    #: The backend's part of the work.
    read: WindowRead

    def __init__(self, cut_id: str, track: DataCut, field: str, manifest: ArrayManifest | TemporalArray) -> None:
        self._cut_id, self._track, self._field = cut_id, track, field
        self._array = manifest.array if isinstance(manifest, TemporalArray) else manifest
        declared = as_shape(self._array.shape)
        if declared is None:
            self.refuse(f"declares {self._array.shape!r:.80}, which is no shape. Mend the manifest.")
        self._declared: tuple[int, ...] = declared
        if self._array.storage_type in NOTHING_STORED:
            self.refuse("is a placeholder, with no array behind it. Load the cuts with this field's Shar files.")
        #: The axis of time, and the first frame and the count along it. An ``Array`` is taken as all its rows.
        self.axis, self._first, self.frames = 0, 0, self._declared[0] if self._declared else 1
        #: The shape, with ``TIME`` on the axis of time if it has one.
        self.form: tuple[int | str, ...] = self._declared
        self.is_staged = False
        self._loaded: Array | None = None
        if isinstance(manifest, TemporalArray):
            self._check_speed()
            self._find_frames(manifest)
            if may_be_a_segment(self._array):
                self._load_segment()

    def start(self, out: Array) -> None:
        """Makes the read, which touches no file yet. The values go straight into ``out`` if they can."""
        if self._loaded is not None:
            return
        if not self.axis or backend_for(self._array.storage_type).reads_any_axis:
            self.read, self.is_staged = self._start_read(self._first, self._first + self.frames, self.axis, out), True
        elif math.prod(self._declared) <= max(out.size, _LARGEST_READ_TOGETHER):
            self.read, self.is_staged = self._start_whole_read(), True

    def redirect(self, out: Array) -> None:
        """Offers the read another ``out``, in another dtype. One that has begun to fill the first goes on with that."""
        if self.is_staged and self.read.window.axis == self.axis:
            self.read.window = self.read.window._replace(out=out)

    def values(self) -> Array:
        """Returns the frames, in their stored dtype. Raises a ChunkStoreError if they are lost or wrong."""
        if self._loaded is not None:
            return self._loaded
        if not self.is_staged:
            return self._frames_of(self._read_whole_now()).copy()
        values = self._finish()
        return values if self.read.window.axis == self.axis else self._frames_of(values)

    def refuse(self, reason: str) -> NoReturn:
        """Raises an error that says "The field of the cut", and then the reason."""
        raise FeaturesUnavailableError(f"{self._name()} {reason}")

    def _check_speed(self) -> None:
        array, recording = self._array, self._track.recording
        transforms = recording.transforms if recording is not None else None
        if transforms and is_out_of_step(array.storage_type, str(array.storage_path), array.storage_key, transforms):
            self.refuse(
                f"in {self._file()} was computed before a change of speed or tempo, so its frames are out of step with "
                f"the audio. Save the perturbed cuts, and run `lhotse-chunkstore extract --field {self._field}` on "
                "them, with its --extractor."
            )

    def _find_frames(self, manifest: TemporalArray) -> None:
        axes, axis = len(self._declared), manifest.temporal_dim
        are_numbers = isinstance(manifest.frame_shift, _NUMBERS) and isinstance(manifest.start, _NUMBERS)
        if not (are_numbers and axis in range(-axes, axes) and manifest.frame_shift > 0):
            self.refuse(
                f"has shape {self._declared}, start {manifest.start}, temporal_dim {axis} and frame_shift "
                f"{manifest.frame_shift}, which give it no frames. Mend the manifest."
            )
        frames = frames_loaded(manifest, self._track.start, self._track.duration)
        if frames is None:
            self.refuse(
                f"starts at {manifest.start} s in {self._file()}, and the cut before it, at {self._track.start} s. "
                f"Mend either start, or compute it again with `{self._repair()}`."
            )
        self.axis, self._first, self.frames = int(axis) % axes, frames.start, len(frames)
        self.form = (*self._declared[: self.axis], TIME, *self._declared[self.axis + 1 :])

    def _load_segment(self) -> None:
        """Reads the array now, since only its values tell how many frames the cut has."""
        self._loaded = self._frames_of(self._read_whole_now(may_be_shorter=True)).copy()
        self.frames = self._loaded.shape[self.axis]

    def _start_read(self, start: int, stop: int, axis: int, out: Array) -> WindowRead:
        array, declared_rows = self._array, self._declared[axis] if self._declared else 1
        # With no stop, a reader shows an array that is longer than it should be.
        load = functools.partial(read_rows, array, start, stop if stop < declared_rows else None)
        path = path_to_read(str(array.storage_path))
        window = Window(path, array.storage_key, start, stop, out, declared_rows, load, axis=axis)
        return start_read(array.storage_type, window, self._track.id, self._field)

    def _start_whole_read(self) -> WindowRead:
        return self._start_read(0, self._declared[0], 0, np.empty(self._declared, np.float32))

    def _read_whole_now(self, may_be_shorter: bool = False) -> Array:
        """Returns the whole array, and keeps no hold on it."""
        self.read = self._start_whole_read()
        fetch([self])
        decode([self])
        values = self._finish(may_be_shorter)
        del self.read
        return values

    def _frames_of(self, whole: Array) -> Array:
        return whole[(*[slice(None)] * self.axis, slice(self._first, self._first + self.frames))]

    def _finish(self, may_be_shorter: bool = False) -> Array:
        """Returns the rows of the read's window, once they are checked."""
        read = self.read
        try:
            if read.error is not None:
                raise read.error
            values = np.asarray(read.values())
            if not (may_be_shorter and self._is_a_segment(values.shape)):
                self._check_shape(values.shape)
        except (FeaturesUnavailableError, MemoryError):
            raise
        except Exception as error:
            self._fail(error)
        if values.dtype.str not in DTYPES:
            self.refuse(f"has dtype {values.dtype} in {self._file()}, which a tensor cannot hold. Store it as numbers.")
        return values

    def _is_a_segment(self, shape: tuple[int, ...]) -> bool:
        is_alike = _with_length(shape, self.axis, self._declared[self.axis]) == self._declared
        return is_alike and shape[self.axis] <= self._declared[self.axis]

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        """Raises Damage unless rows of this shape are the window of the array that the manifest declares."""
        window = self.read.window
        if shape == window.out.shape and self.read.stored_rows == window.declared_rows:
            return
        stored = _with_length(shape, window.axis, self.read.stored_rows)
        problem = check(Declared(self._declared), Contents(stored))
        # Where the backend does not tell its rows, only the window shows that they are wrong.
        raise Damage(problem or Problem(Failure.MISMATCHED, f"it gave shape {shape} instead of {window.out.shape}"))

    def _fail(self, error: Exception) -> NoReturn:
        if not self.read.may_be_the_data(error):
            message = f"{self._name()} made its reader fail: {quote(error, self._file())}"
            raise FeaturesUnavailableError(message) from safe_cause(error)
        failure = FailedRead.of(error, self._file())
        cause, detail = failure.reason
        detail = detail.replace(_REPAIR, self._repair())
        if self._repair() not in detail:
            detail = f"{detail.rstrip('.')}. If it cannot be restored, compute it again with `{self._repair()}`."
        raise failure.strict_class(f"{self._name()} is {cause}: {detail}") from safe_cause(error)

    def _name(self) -> str:
        return f"{name_in_message(self._track, self._cut_id)}: its field {self._field!r}"

    def _file(self) -> str:
        array = self._array
        if not array.storage_path:
            return array.storage_type
        return backend_for(array.storage_type).file_of(path_to_read(str(array.storage_path)), array.storage_key)

    def _repair(self) -> str:
        return f"lhotse-chunkstore extract --field {self._field} --missing-only"


def _with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    """Returns the shape with this length along an axis, or as it is if it has no such axis."""
    return (*shape[:axis], length, *shape[axis + 1 :]) if axis < len(shape) else shape
