"""What the package relies on in Lhotse that Lhotse does not document.

Each name here has a test against the installed Lhotse, in ``tests/plugin/test_lhotse_internals.py``. When one of
them fails on a new release of Lhotse, this is the module to change.
"""

import contextlib
import ctypes
import inspect
import math
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import torch
from lhotse.augmentation import torchaudio as lhotse_resampling
from lhotse.cut import PaddingCut
from lhotse.features.base import FEATURE_EXTRACTORS
from lhotse.utils import compute_num_frames

from ..codec.layout import Array
from ..manifests.timing import MOST_FRAMES_MENDED, START_TOLERANCE
from .reader import first_row

# Writing


def called_by_copy_feats() -> bool:
    """Whether one of Lhotse's ``copy_feats`` functions is on this thread's stack.

    Nothing in a writer's arguments tells a copy from a new extraction. Nor is it enough to look at the array being
    copied: ``lhotse copy-feats`` numbers its outputs afresh, so one process's output can be another's source.
    """
    return _is_inside_lhotses("copy_feats")


def called_by_batch_extraction() -> bool:
    """Whether ``compute_and_store_features_batch`` is. It passes ``mode="a"`` when its caller has said nothing."""
    return _is_inside_lhotses("compute_and_store_features_batch")


def _is_inside_lhotses(function: str) -> bool:
    caller = inspect.currentframe()
    while caller is not None:
        if caller.f_code.co_name == function and caller.f_globals.get("__name__", "").startswith("lhotse."):
            return True
        caller = caller.f_back
    return False


def tick_is_the_commands_default() -> bool:
    """Whether ``lhotse feat extract`` is running with no ``--lilcom-tick-power``. It then passes -5 all the same."""
    click = sys.modules.get("click")
    context = click and click.get_current_context(silent=True)
    if not (click and context and context.command.callback.__module__.startswith("lhotse.")):
        return False
    return bool(context.get_parameter_source("lilcom_tick_power") is click.core.ParameterSource.DEFAULT)


# Loading stored features

#: The storage type of features in a Shar manifest that have not been filled in from their shard.
SHAR_PLACEHOLDER = "shar"


class _FeaturesTiming(Protocol):
    start: float
    frame_shift: float
    sampling_rate: int


def starts_too_early(features: _FeaturesTiming, start: float) -> bool:
    """Whether ``Features.load`` refuses to load from ``start``, which is in seconds into the recording."""
    return start < features.start - START_TOLERANCE


def first_frame(features: _FeaturesTiming, start: float) -> int:
    """The stored frame at which ``Features.load`` begins, when asked to load from ``start``."""
    if math.isclose(start, features.start):
        return 0
    return first_row(compute_num_frames(start - features.start, features.frame_shift, features.sampling_rate))


def copy_frames(values: Array, out: Array) -> bool:
    """Copies ``values`` to ``out`` if they fit, and says whether they did.

    As in a cut's ``load_features``, one frame too many is dropped, and one too few is made up by repeating the last.
    """
    if values.shape[1:] != out.shape[1:] or abs(len(values) - len(out)) > MOST_FRAMES_MENDED:
        return False
    frames = min(len(values), len(out))
    if frames == 0:
        return len(out) == 0  # there is no last frame to repeat
    out[:frames] = values[:frames]
    out[frames:] = values[frames - 1]
    return True


def is_lhotses_own(reader_or_extractor: type) -> bool:
    """A user can register another class under the name of one of Lhotse's."""
    return reader_or_extractor.__module__.startswith("lhotse.")


def may_be_off_the_frame_grid(storage_type: str) -> bool:
    """In moving a trimmed cut to memory or to Shar, Lhotse forgets where between two frames it started."""
    return storage_type.startswith(("memory", "shar"))


# Transforms of the audio

#: ``clip_amplitude`` and ``compress`` add these to the recording, and keep the features of the audio as it was.
#: The other transforms of a cut drop its features.
_TRANSFORMS_THAT_KEEP_FEATURES = ("Clipping", "Compress")


def leaves_features_stale(transforms: Iterable[object]) -> bool:
    """Whether a recording has a transform that Lhotse adds without dropping the cut's features."""
    for transform in transforms:
        name = transform["name"] if isinstance(transform, dict) else type(transform).__name__  # Lhotse uses both forms
        if name in _TRANSFORMS_THAT_KEEP_FEATURES:
            return True
    return False


#: Enough for the usual speeds at a few sampling rates.
MOST_RESAMPLERS = 16
#: Those take less than this each.
_USUAL_RESAMPLER_BYTES = 1 << 20
#: A random speed factor can take gigabytes. The latest resampler is kept whatever its size.
MOST_RESAMPLER_BYTES = 1 << 25
_Rates = tuple[int, int]


class _Resamplers(OrderedDict[_Rates, torch.nn.Module]):
    """Stands in for Lhotse's dict. It takes no lock, so any step may find that another thread has dropped an entry."""

    def __getitem__(self, rates: _Rates) -> torch.nn.Module:
        with contextlib.suppress(KeyError):
            self.move_to_end(rates)
        return super().__getitem__(rates)

    def __missing__(self, rates: _Rates) -> torch.nn.Module:
        resampler: torch.nn.Module = lhotse_resampling.get_or_create_resampler(*rates)
        return resampler

    def __setitem__(self, rates: _Rates, resampler: torch.nn.Module) -> None:
        """First drops the least recently used, and then the largest, so that a huge one does not drive out the rest."""
        for oldest in list(self)[: 1 - MOST_RESAMPLERS]:
            self.pop(oldest, None)
        sizes = {each: _bytes_in(self.get(each)) for each in list(self)}
        while sum(sizes.values()) > MOST_RESAMPLER_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            del sizes[largest]
            self.pop(largest, None)
        super().__setitem__(rates, resampler)
        if _bytes_in(resampler) > _USUAL_RESAMPLER_BYTES:
            _return_free_memory()


def _return_free_memory() -> None:
    """Making a resampler takes many times its size, and frees that between blocks that last. glibc would keep it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _bytes_in(resampler: torch.nn.Module | None) -> int:
    return sum(kernel.numel() * kernel.element_size() for kernel in resampler.buffers()) if resampler else 0


def bound_the_resampler_cache() -> None:
    """Call it before loading audio. Lhotse keeps a resampler for each pair of rates, for ever."""
    kept = lhotse_resampling._precompiled_resamplers
    if not isinstance(kept, _Resamplers):
        lhotse_resampling._precompiled_resamplers = _Resamplers(kept)


# Mixing


class _MixTrack(Protocol):
    @property
    def cut(self) -> object: ...
    @property
    def snr(self) -> float | None: ...


_Track = TypeVar("_Track", bound=_MixTrack)


def audible_tracks(tracks: Sequence[_Track]) -> Sequence[_Track]:
    """The tracks that Lhotse mixes: those not muted, or all of them if all are. Older releases cannot mute."""
    return [track for track in tracks if not getattr(track, "mute", False)] or tracks


def trailing_padding_value(audible: Sequence[_MixTrack]) -> float | None:
    """The value to write after the first track, if the others only pad it. None for a real mix.

    Lhotse mixes nothing then: it copies the first track, and takes the value of the first padding for the rest.
    """
    first, *others = audible
    paddings = [track.cut for track in others if isinstance(track.cut, PaddingCut)]
    if first.snr is not None or not others or len(paddings) < len(others):
        return None
    value: float = paddings[0].feat_value
    return value


def snr_reference_track(tracks: Sequence[_Track]) -> _Track | None:
    """The track whose energy the others' SNRs refer to: the marked one, or else the first with sound and no SNR.

    None if there is none, or if this Lhotse would not scale every other track to it. Before Lhotse marked the track,
    it ignored the SNR of a first track that was not the reference.
    """
    for track in tracks:
        if getattr(track, "is_snr_reference", False):
            return track
    for track in tracks:
        if track.snr is None and not isinstance(track.cut, PaddingCut):
            return track if track is tracks[0] or hasattr(track, "is_snr_reference") else None
    return None


# Extractors

#: Far less than one sample in seconds, and far more than the rounding error of a frame shift.
_SHIFT_MARGIN = 1e-12


class _ExtractorClass(Protocol):
    __name__: str
    config_type: type


def extractor_types() -> Mapping[str, _ExtractorClass]:
    """The registered classes, by the type of their features."""
    types: Mapping[str, _ExtractorClass] = FEATURE_EXTRACTORS
    return types


def frame_shift_setting(shift_in_samples: int, sampling_rate: int) -> float:
    """The ``frame_shift`` that makes an extractor step by this many samples.

    Extractors round the shift down to samples, so it must not be a hair under a whole number of them.
    """
    return shift_in_samples / sampling_rate + _SHIFT_MARGIN


def feature_dim_may_be_wrong(extractor: object) -> bool:
    """For some extractors, ``feature_dim`` leaves out the column that the setting ``use_energy`` adds."""
    return bool(getattr(getattr(extractor, "config", None), "use_energy", False))
