"""``collate_custom_field``: a batch of one custom field.

1. Each cut is laid out from its manifest: the track that has the field, its frames, and the padding of its mixes.
2. The bytes of all the arrays are fetched together, and then decoded.
3. No manifest gives a dtype. So the batch starts as float32, and is replaced, before it is touched, if the first array
   calls for another. Arrays of the batch's dtype go straight into it, and any other is copied.
4. The padding is written around them.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from lhotse import CutSet
from lhotse.dataset import collation

from ..backends.base import DType
from ..codec.layout import Array
from ..errors import ChunkStoreWarning, FeaturesUnavailableError
from ..features.lhotse_types import Cut, DataCut, MixedCut, PaddingCut
from ..features.stored import decode, fetch
from ..plugin.lhotse_arrays import DEFAULT_PADDING, ArrayManifest, TemporalArray, padding_in_mix, padding_value_in_mix
from ..plugin.lhotse_internals import audible_tracks
from ..storage.outages import OutageBudget
from .field_reads import FieldRead, part_of
from .memory import empty_batch

#: For each ``pad_direction``, the halves of the padding that go before a cut.
_HALVES_BEFORE = {"right": 0, "both": 1, "left": 2}
#: The dtypes of temporal arrays that Lhotse widens to int64.
_SMALL_INTEGERS = frozenset(map(np.dtype, ("uint8", "int8", "int16", "int32")))


def collate_custom_field(
    cuts: Iterable[Cut], field: str, pad_value: float | None = None, pad_direction: str = "right"
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Does the work of Lhotse's function of this name, with one staged read for the batch, and bounded memory.

    Returns ``(batch, lengths)`` for a ``TemporalArray``, padded with ``pad_value`` on the "right", the "left" or
    "both" sides, and the batch alone for an ``Array``. Lhotse collates any other kind of value. An array that is lost
    or damaged raises a ``ChunkStoreError`` that names the cut and the field.
    """
    cuts = list(cuts)
    if not cuts:
        raise ValueError(f"There are no cuts to collate the field {field!r} of.")
    found = [list(_find(cut, field)) for cut in cuts]
    kind = _one_kind(cuts, found, field)
    if kind not in (ArrayManifest, TemporalArray):
        result: torch.Tensor = collation.collate_custom_field(CutSet.from_cuts(cuts), field, pad_value, pad_direction)
        return result

    if kind is ArrayManifest:
        pad_value, pad_direction = None, "right"
    elif pad_direction not in _HALVES_BEFORE:
        raise ValueError(f"pad_direction must be 'right', 'left' or 'both', not {pad_direction!r}.")
    elif pad_value is None:
        pad_value = DEFAULT_PADDING
        message = f"Argument 'pad_value' not passed, so the field {field!r} is padded with {pad_value}."
        warnings.warn(message, ChunkStoreWarning, stacklevel=2)

    with OutageBudget().shared():
        slots = [_Slot(cut, places, field) for cut, places in zip(cuts, found, strict=True)]
        batch = torch.from_numpy(_Batch(slots, pad_value, pad_direction).fill())
    if kind is ArrayManifest:
        return batch
    return batch, torch.tensor([slot.frames for slot in slots], dtype=torch.int32)


# Finding the field


class _Place(NamedTuple):
    """A track that has the field."""

    track: DataCut
    value: object
    #: The mixes that it is in, from the innermost, each with the offset of its part.
    mixes: tuple[tuple[MixedCut, float], ...] = ()


def _find(cut: Cut, field: str) -> Iterator[_Place]:
    """Yields each audible track that has the field. What a ``PaddingCut`` has under that name is its padding."""
    if isinstance(cut, MixedCut):
        for track in audible_tracks(cut.tracks):
            for place in _find(track.cut, field):
                yield place._replace(mixes=(*place.mixes, (cut, track.offset)))
    elif not isinstance(cut, PaddingCut) and cut.custom and field in cut.custom:
        yield _Place(cut, cut.custom[field])


def _one_kind(cuts: Sequence[Cut], found: Sequence[Sequence[_Place]], field: str) -> type:
    """Returns the class of the first cut's value. Raises if a cut has none, or one that cannot share its batch."""
    kinds: list[type] = []
    for cut, places in zip(cuts, found, strict=True):
        value = places[0].value if places else getattr(cut, field, None)  # such as "duration"
        if value is None:
            raise FeaturesUnavailableError(f"Cut {cut.id!r} has no field {field!r}. Add it, or filter out such cuts.")
        kind = next((each for each in (TemporalArray, ArrayManifest) if isinstance(value, each)), type(value))
        kinds.append(kind)
        if kind is not kinds[0] and not (_is_plain(kind) and _is_plain(kinds[0])):
            raise FeaturesUnavailableError(
                f"Cut {cut.id!r}: its field {field!r} is of type {kind.__name__}, and that of cut {cuts[0].id!r} of "
                f"type {kinds[0].__name__}. A batch takes one kind, so store it in one way."
            )
    return kinds[0]


def _is_plain(kind: type) -> bool:
    """Returns whether values of a class are numbers or the like, and not manifests."""
    return not hasattr(kind, "from_dict")


# Laying it out


class _Padding(NamedTuple):
    """The frames that go on each side of some others, and their value."""

    before: int
    after: int
    value: float


class _Slot:
    """One cut's part of the batch: a read, inside the padding of each mix that its track is in."""

    def __init__(self, cut: Cut, places: Sequence[_Place], field: str) -> None:
        if len(places) > 1:
            raise FeaturesUnavailableError(
                f"Cut {cut.id!r} has the field {field!r} in {len(places)} of its tracks, and arrays cannot be mixed. "
                "Drop it from all but one, such as from the noise."
            )
        track, manifest, mixes = places[0]
        assert isinstance(manifest, (ArrayManifest, TemporalArray))
        self.cut_id, self.read = cut.id, FieldRead(cut.id, track, field, manifest)
        #: The cut's length along time, or 0 for an ``Array``.
        self.frames = 0
        #: From the innermost.
        self.paddings: list[_Padding] = []
        if isinstance(manifest, TemporalArray):
            self.frames = self.read.shape[self.read.axis]
            for mix, offset in mixes:
                before, after = padding_in_mix(self.frames, manifest.frame_shift, offset, mix.duration)
                value = padding_value_in_mix((each.cut for each in mix.tracks), field)
                self.paddings.append(_Padding(before, after, value))
                self.frames += before + after


class _Batch:
    """The batch of some slots. ``pad_value`` is None if they hold ``Array``s, which have no time to pad."""

    def __init__(self, slots: Sequence[_Slot], pad_value: float | None, pad_direction: str) -> None:
        self._slots, self._pad_value = slots, pad_value
        self._reads = [slot.read for slot in slots]
        self._check_shapes()
        shape, self._axis = list(self._reads[0].shape), self._reads[0].axis
        #: For each slot, the frame at which its read's part starts.
        self._starts = [0] * len(slots)
        if pad_value is not None:
            shape[self._axis] = longest = max(slot.frames for slot in slots)
            for number, slot in enumerate(slots):
                before = (longest - slot.frames) * _HALVES_BEFORE[pad_direction] // 2
                slot.paddings.append(_Padding(before, longest - slot.frames - before, pad_value))
                self._starts[number] = sum(padding.before for padding in slot.paddings)
        self._shape = (len(slots), *shape)
        self._allocate(np.dtype(np.float32))

    def fill(self) -> Array:
        """Reads every slot, and returns the batch."""
        reads = self._reads
        for read, out in zip(reads, self._outs, strict=True):
            read.start(out)
        staged = [read for read in reads if read.is_staged]
        fetch(staged)
        decode(staged)

        arrays = [reads[0].values()]
        dtype = self._dtype_for({arrays[0].dtype})
        if dtype != self._batch.dtype:
            self._allocate(dtype)
            if dtype == arrays[0].dtype:
                for read, out in zip(reads[1:], self._outs[1:], strict=True):
                    read.redirect(out)
        arrays += [read.values() for read in reads[1:]]
        stored_dtypes = {array.dtype for array in arrays}
        if len(stored_dtypes) > 1 and (dtype := self._dtype_for(stored_dtypes)) != self._batch.dtype:
            self._allocate(dtype)

        for read, array, out in zip(reads, arrays, self._outs, strict=True):
            if array is not out and not _copy_exactly(array, out):
                read.refuse(
                    f"has {array.dtype} values that the batch's {out.dtype} cannot hold. Give integers an integer "
                    "pad_value, and store the field in one dtype."
                )
        for slot, start, row in zip(self._slots, self._starts, self._batch, strict=True):
            if slot.paddings:
                self._pad(slot, row, start)
        return self._batch

    def _check_shapes(self) -> None:
        """Raises unless the arrays differ at most in their number of frames."""

        def form(read: FieldRead) -> tuple[int | str, ...]:
            shape, axis = read.shape, read.axis
            return shape if self._pad_value is None else (*shape[:axis], "time", *shape[axis + 1 :])

        usual = form(self._reads[0])
        for read in self._reads:
            if form(read) != usual:
                read.refuse(
                    f"has shape {form(read)}, and that of cut {self._slots[0].cut_id!r} has {usual}. Only the time "
                    "of a TemporalArray can be padded, so store them alike, or put them in separate batches."
                )

    def _allocate(self, dtype: DType) -> None:
        self._batch = empty_batch(self._shape, dtype)
        #: Each read's part of the batch.
        self._outs = [self._batch[number, ...] for number in range(len(self._reads))]
        if self._pad_value is not None:
            parts = zip(self._outs, self._starts, self._reads, strict=True)
            self._outs = [part_of(row, self._axis, start, read.shape[self._axis]) for row, start, read in parts]

    def _dtype_for(self, stored: set[DType]) -> DType:
        """Returns the dtype that Lhotse gives a batch, given the widest of the stored dtypes.

        As in torch, any float counts as wider than an integer.
        """
        dtype = np.result_type(*([each for each in stored if each.kind in "fc"] or stored)).newbyteorder("=")
        if self._pad_value is None:
            return dtype
        one = torch.from_numpy(np.ones(1, np.int64 if dtype in _SMALL_INTEGERS else dtype))
        return (self._pad_value * one).numpy().dtype

    def _pad(self, slot: _Slot, row: Array, start: int) -> None:
        """Writes the paddings of a slot, outwards from its read's frames, which begin at ``start``."""
        axis = self._axis
        stop = start + slot.read.shape[axis]
        for before, after, value in slot.paddings:
            if not before and not after:
                continue
            if (cast := _padding_as(value, row.dtype)) is None:
                slot.read.refuse(f"is to be padded with {value}, which {row.dtype} cannot hold. Choose another value.")
            if before:
                part_of(row, axis, start - before, before)[...] = cast
            if after:
                part_of(row, axis, stop, after)[...] = cast
            start, stop = start - before, stop + after


def _copy_exactly(values: Array, out: Array) -> bool:
    """Copies values into a dtype that ``_dtype_for`` chose. Returns False if that has changed an integer."""
    if values.dtype.kind not in "iu" or out.dtype.kind in "iu":
        out[...] = values
        return True
    with np.errstate(all="ignore"):
        out[...] = values
        return np.array_equal(out.real.astype(values.dtype), values)


def _padding_as(value: float, dtype: DType) -> Array | None:
    """Returns a value in a dtype, or None if that would change it. A float may round it, even to infinity."""
    with np.errstate(all="ignore"):
        cast = np.array(value).astype(dtype)
    return cast if dtype.kind in "fc" or cast.item() == value else None
