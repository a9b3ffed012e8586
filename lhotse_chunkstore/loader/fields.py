"""``collate_custom_field``: a batch of one custom field.

1. Each cut is laid out from its manifest: the track that has the field, its frames, and the padding of its mixes.
2. The bytes of all the arrays are fetched together, and then decoded.
3. No manifest gives a dtype. So the batch starts as float32, which costs nothing until it is written to, and is
   replaced if the arrays call for another. Those in the batch's dtype go straight into it, and any other is copied.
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
from .field_reads import TIME, FieldRead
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
        pad_value = None
    elif pad_direction not in _HALVES_BEFORE:
        raise ValueError(f"pad_direction must be 'right', 'left' or 'both', not {pad_direction!r}.")
    elif pad_value is None:
        pad_value = DEFAULT_PADDING
        message = f"Argument 'pad_value' not passed, so the field {field!r} is padded with {pad_value}."
        warnings.warn(message, ChunkStoreWarning, stacklevel=2)

    with OutageBudget().shared():
        slots = [_Slot(cut, places, field) for cut, places in zip(cuts, found, strict=True)]
        _check_shapes(slots)
        if pad_value is None:
            return torch.from_numpy(_read_batch(slots, None))
        lengths = np.array([slot.frames for slot in slots], np.int32)
        _pad_to_the_longest(slots, pad_value, pad_direction)
        return torch.from_numpy(_read_batch(slots, pad_value)), torch.from_numpy(lengths)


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
        kind = TemporalArray if isinstance(value, TemporalArray) else type(value)
        kind = ArrayManifest if isinstance(value, ArrayManifest) else kind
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
        #: The frames of the read and its paddings so far, and how many of them come before the read's.
        self.frames, self.start = self.read.frames, 0
        #: From the innermost.
        self.paddings: list[_Padding] = []
        if isinstance(manifest, TemporalArray):
            for mix, offset in mixes:
                before, after = padding_in_mix(self.frames, manifest.frame_shift, offset, mix.duration)
                self.pad(before, after, padding_value_in_mix((each.cut for each in mix.tracks), field))

    def pad(self, before: int, after: int, value: float) -> None:
        """Lays out padding around what it has."""
        if before or after:
            self.paddings.append(_Padding(before, after, value))
            self.frames += before + after
            self.start += before


def _check_shapes(slots: Sequence[_Slot]) -> None:
    """Raises unless the arrays differ at most in their number of frames."""
    usual = slots[0].read.form
    for slot in slots:
        if slot.read.form != usual:
            slot.read.refuse(
                f"has shape {slot.read.form}, and that of cut {slots[0].cut_id!r} has {usual}. Only the time of a "
                "TemporalArray can be padded, so store them alike, or put them in separate batches."
            )


def _pad_to_the_longest(slots: Sequence[_Slot], value: float, direction: str) -> None:
    longest = max(slot.frames for slot in slots)
    for slot in slots:
        lacking = longest - slot.frames
        before = lacking * _HALVES_BEFORE[direction] // 2
        slot.pad(before, lacking - before, value)


# Filling it


class _Batch:
    """An array in one dtype, for slots of one length."""

    def __init__(self, slots: Sequence[_Slot], dtype: DType) -> None:
        self._slots, first = slots, slots[0].read
        shape = [slots[0].frames if length == TIME else length for length in first.form]
        self.values = empty_batch((len(slots), *map(int, shape)), dtype)
        #: The index of everything before the axis of time, but for the slot's number.
        self._lead = (slice(None),) * first.axis
        #: Each read's part of the batch.
        self.outs = [
            self._part(number, slot.start, slot.read.frames) if first.form else self.values[number, ...]
            for number, slot in enumerate(slots)
        ]

    def take(self, arrays: Sequence[Array]) -> None:
        """Copies in each slot's array, unless it is there already."""
        for slot, array, out in zip(self._slots, arrays, self.outs, strict=True):
            if array is not out and not _copy_exactly(array, out):
                slot.read.refuse(
                    f"has {array.dtype} values that the batch's {out.dtype} cannot hold. Give integers an integer "
                    "pad_value, and store the field in one dtype."
                )

    def write_padding(self) -> None:
        """Writes each slot's paddings, outwards from its read's frames."""
        dtype = self.values.dtype
        casts: dict[float, Array | None] = {}
        for number, slot in enumerate(self._slots):
            start, stop = slot.start, slot.start + slot.read.frames
            for before, after, value in slot.paddings:
                if value not in casts:
                    casts[value] = _padding_as(value, dtype)
                if (cast := casts[value]) is None:
                    slot.read.refuse(f"is to be padded with {value}, which {dtype} cannot hold. Choose another value.")
                if before:
                    self._part(number, start - before, before)[...] = cast
                if after:
                    self._part(number, stop, after)[...] = cast
                start, stop = start - before, stop + after

    def _part(self, number: int, start: int, frames: int) -> Array:
        part: Array = self.values[(number, *self._lead, slice(start, start + frames))]  # type: ignore[arg-type]
        return part


def _read_batch(slots: Sequence[_Slot], pad_value: float | None) -> Array:
    """Returns the filled batch. ``pad_value`` is None for ``Array``s."""
    reads = [slot.read for slot in slots]
    batch = _Batch(slots, np.dtype(np.float32))
    for read, out in zip(reads, batch.outs, strict=True):
        read.start(out)
    staged = [read for read in reads if read.is_staged]
    fetch(staged)
    decode(staged)

    first = reads[0].values()
    if first.dtype != np.float32 and first.dtype == _batch_dtype({first.dtype}, pad_value):
        batch = _Batch(slots, first.dtype)
        for read, out in zip(reads[1:], batch.outs[1:], strict=True):
            read.redirect(out)
    arrays = [first, *(read.values() for read in reads[1:])]
    if (dtype := _batch_dtype({array.dtype for array in arrays}, pad_value)) != batch.values.dtype:
        batch = _Batch(slots, dtype)
    batch.take(arrays)
    batch.write_padding()
    return batch.values


def _batch_dtype(stored: set[DType], pad_value: float | None) -> DType:
    """Returns the dtype that Lhotse gives a batch, given the widest of the stored dtypes.

    As in torch, any float counts as wider than an integer.
    """
    dtype = np.result_type(*([each for each in stored if each.kind in "fc"] or stored)).newbyteorder("=")
    if pad_value is None:
        return dtype
    dtype = np.dtype(np.int64) if dtype in _SMALL_INTEGERS else dtype
    if isinstance(pad_value, int) and dtype.kind != "b":  # torch takes as long to say so as a small array to read
        return dtype
    return (pad_value * torch.from_numpy(np.ones(1, dtype))).numpy().dtype


def _copy_exactly(values: Array, out: Array) -> bool:
    """Copies values into a dtype that ``_batch_dtype`` chose. Returns False if that has changed an integer."""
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
