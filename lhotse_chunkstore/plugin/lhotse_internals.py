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
from concurrent.futures import Executor
from types import ModuleType
from typing import Protocol, TypeVar

import numpy as np
import torch
from lhotse.augmentation import torchaudio as lhotse_resampling
from lhotse.cut import PaddingCut
from lhotse.dataset import signal_transforms
from lhotse.features.base import FEATURE_EXTRACTORS
from lhotse.features.kaldi import extractors as kaldi_extractors
from lhotse.features.kaldi import layers as kaldi_layers
from lhotse.utils import compute_num_frames

from ..codec.filter_bank import MIN_FFT_SIZE, FilterBank
from ..codec.layout import Array
from ..manifests.timing import MOST_FRAMES_MENDED, START_TOLERANCE

#: The storage type of features in a Shar manifest that have not been filled in from their shard.
SHAR_PLACEHOLDER = "shar"

#: The transforms that ``clip_amplitude`` and ``compress`` add to a recording, while they keep the features of the audio
#: as it was. The other transforms of a cut drop its features.
_TRANSFORMS_THAT_KEEP_FEATURES = ("Clipping", "Compress")
#: The most resamplers that are kept, which is enough for the usual speeds at a few sampling rates.
_MOST_RESAMPLERS = 16
#: The size that a resampler for one of those speeds stays under.
_USUAL_RESAMPLER_BYTES = 1 << 20
#: The most bytes that the kept resamplers take, besides the latest, which is kept whatever its size. One for a random
#: speed factor can take gigabytes.
_MOST_RESAMPLER_BYTES = 1 << 25
#: The seconds that are added to a frame shift: far less than one sample, and far more than its rounding error.
_SHIFT_MARGIN = 1e-12
#: The smallest float32 that has all its precision.
_SMALLEST_NORMAL = 2.0**-126
#: The settings of a ``SpecAugment``, and the flag that every torch module has.
_SPEC_AUGMENT_ATTRIBUTES = {
    "time_warp_factor",
    "num_feature_masks",
    "features_mask_size",
    "num_frame_masks",
    "frames_mask_size",
    "max_frames_mask_fraction",
    "p",
    "training",
}
#: The sampling rates from which and to which a resampler converts.
_Rates = tuple[int, int]


# Writing


def called_by_copy_feats() -> bool:
    """Returns whether one of Lhotse's ``copy_feats`` functions is on this thread's stack.

    Nothing in a writer's arguments tells a copy from a new extraction. Nor is it enough to look at the array being
    copied: ``lhotse copy-feats`` numbers its outputs afresh, so one process's output can be another's input.
    """
    return _is_inside_lhotses("copy_feats")


def called_by_batch_extraction() -> bool:
    """Returns whether Lhotse's ``compute_and_store_features_batch`` is on this thread's stack.

    It passes ``mode="a"`` when its caller has said nothing.
    """
    return _is_inside_lhotses("compute_and_store_features_batch")


def tick_is_the_commands_default() -> bool:
    """Returns whether ``lhotse feat extract`` is running with no ``--lilcom-tick-power``.

    It then passes -5 all the same.
    """
    click = sys.modules.get("click")
    if click is None:
        return False
    context = click.get_current_context(silent=True)
    if context is None or not context.command.callback.__module__.startswith("lhotse."):
        return False
    return bool(context.get_parameter_source("lilcom_tick_power") is click.core.ParameterSource.DEFAULT)


def _is_inside_lhotses(function: str) -> bool:
    caller = inspect.currentframe()
    while caller is not None:
        if caller.f_code.co_name == function and caller.f_globals.get("__name__", "").startswith("lhotse."):
            return True
        caller = caller.f_back
    return False


# Loading stored features


class _FeaturesTiming(Protocol):
    start: float
    frame_shift: float
    sampling_rate: int


def starts_too_early(features: _FeaturesTiming, start: float) -> bool:
    """Returns whether ``Features.load`` refuses to load from ``start``, which is in seconds into the recording."""
    return start < features.start - START_TOLERANCE


def first_frame(features: _FeaturesTiming, start: float) -> int:
    """Returns the stored frame at which ``Features.load`` begins, when asked to load from ``start``."""
    if math.isclose(start, features.start):
        return 0
    return first_row(compute_num_frames(start - features.start, features.frame_shift, features.sampling_rate))


def first_row(left_offset_frames: int) -> int:
    """Returns the row at which a read starts. Lhotse's rounding can give -1 for the first, and never means the last."""
    return 0 if left_offset_frames == -1 else left_offset_frames


def copy_frames(values: Array, out: Array) -> bool:
    """Copies ``values`` to ``out`` if they fit, and returns whether they did.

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


def is_lhotses_own(extractor_class: type) -> bool:
    """Returns whether a class is Lhotse's. Its name cannot tell, since a user can register another class under it."""
    return extractor_class.__module__.startswith("lhotse.")


def may_be_off_the_frame_grid(storage_type: str) -> bool:
    """Returns whether the frames of features in this storage may lie between those that their audio gives.

    In moving a trimmed cut to memory or to Shar, Lhotse forgets where between two frames it started.
    """
    return storage_type.startswith(("memory", "shar"))


# Transforms of the audio


def leaves_features_stale(transforms: Iterable[object]) -> bool:
    """Returns whether a recording has a transform that Lhotse adds without dropping the cut's features."""
    for transform in transforms:
        name = transform["name"] if isinstance(transform, dict) else type(transform).__name__  # Lhotse uses both forms
        if name in _TRANSFORMS_THAT_KEEP_FEATURES:
            return True
    return False


def bound_the_resampler_cache() -> None:
    """Bounds the cache in which Lhotse would keep a resampler for each pair of rates, for ever.

    Call it before loading audio.
    """
    kept = lhotse_resampling._precompiled_resamplers
    if not isinstance(kept, _Resamplers):
        lhotse_resampling._precompiled_resamplers = _Resamplers(kept)


class _Resamplers(OrderedDict[_Rates, torch.nn.Module]):
    """A bounded cache of resamplers, which stands in for Lhotse's dict.

    It takes no lock, so any step may find that another thread has dropped an entry.
    """

    def __getitem__(self, rates: _Rates) -> torch.nn.Module:
        with contextlib.suppress(KeyError):
            self.move_to_end(rates)
        return super().__getitem__(rates)

    def __missing__(self, rates: _Rates) -> torch.nn.Module:
        resampler: torch.nn.Module = lhotse_resampling.get_or_create_resampler(*rates)
        return resampler

    def __setitem__(self, rates: _Rates, resampler: torch.nn.Module) -> None:
        """Adds a resampler, and makes room for it.

        It first drops the least recently used, and then the largest, so that a huge one does not drive out the rest.
        """
        for oldest in list(self)[: 1 - _MOST_RESAMPLERS]:
            self.pop(oldest, None)
        sizes = {each: _bytes_in(self.get(each)) for each in list(self)}
        while sum(sizes.values()) > _MOST_RESAMPLER_BYTES:
            largest = max(sizes, key=sizes.__getitem__)
            del sizes[largest]
            self.pop(largest, None)
        super().__setitem__(rates, resampler)
        if _bytes_in(resampler) > _USUAL_RESAMPLER_BYTES:
            _return_free_memory()


def _return_free_memory() -> None:
    """Gives freed memory back to the system.

    Making a resampler takes many times its size, and frees that between blocks that last. glibc would keep it.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def _bytes_in(resampler: torch.nn.Module | None) -> int:
    return sum(kernel.numel() * kernel.element_size() for kernel in resampler.buffers()) if resampler else 0


# Mixing


class _MixTrack(Protocol):
    @property
    def cut(self) -> object: ...
    @property
    def snr(self) -> float | None: ...


_Track = TypeVar("_Track", bound=_MixTrack)


def audible_tracks(tracks: Sequence[_Track]) -> Sequence[_Track]:
    """Returns the tracks that Lhotse mixes: those not muted, or all of them if all are. Older releases cannot mute."""
    return [track for track in tracks if not getattr(track, "mute", False)] or tracks


def trailing_padding_value(audible: Sequence[_MixTrack]) -> float | None:
    """Returns the value to write after the first track if the others only pad it, or None for a real mix.

    Lhotse mixes nothing then: it copies the first track, and takes the value of the first padding for the rest.
    """
    first, *others = audible
    paddings = [track.cut for track in others if isinstance(track.cut, PaddingCut)]
    if first.snr is not None or not others or len(paddings) < len(others):
        return None
    value: float = paddings[0].feat_value
    return value


def snr_reference_track(tracks: Sequence[_Track]) -> _Track | None:
    """Returns the track to whose energy the SNRs refer: the marked one, or else the first with audio and no SNR.

    Returns None if there is none, or if this Lhotse would not scale every other track to it. A release that marks no
    track ignores the SNR of a first track that is not the reference.
    """
    for track in tracks:
        if getattr(track, "is_snr_reference", False):
            return track
    for track in tracks:
        if track.snr is None and not isinstance(track.cut, PaddingCut):
            return track if track is tracks[0] or hasattr(track, "is_snr_reference") else None
    return None


# The dataset


def executor_type_of(strategy: object) -> type[Executor]:
    """Returns the ``executor_type`` that one of Lhotse's input strategies was given."""
    executor_type: type[Executor] = vars(strategy)["_executor_type"]
    return executor_type


def is_plain_spec_augment(transform: object) -> bool:
    """Returns whether a transform is exactly Lhotse's ``SpecAugment``: its code, the known settings, and no hooks."""
    if type(transform) is not signal_transforms.SpecAugment or _has_hooks(transform):
        return False
    return (
        {name for name in vars(transform) if not name.startswith("_")} == _SPEC_AUGMENT_ATTRIBUTES
        and _has_methods_of(signal_transforms, transform, "forward", "_forward_single")
        and all(
            getattr(getattr(signal_transforms, name, None), "__globals__", None) is vars(signal_transforms)
            for name in ("time_warp", "mask_along_axis_optimized")
        )
    )


# Extractors


class ExtractorClass(Protocol):
    """A registered subclass of ``FeatureExtractor``."""

    __name__: str
    config_type: type

    def __call__(self, config: object = ..., /) -> object: ...


def extractor_types() -> Mapping[str, ExtractorClass]:
    """Returns the registered classes of extractors, by the type of their features."""
    types: Mapping[str, ExtractorClass] = FEATURE_EXTRACTORS
    return types


def frame_shift_setting(shift_in_samples: int, sampling_rate: int) -> float:
    """Returns the ``frame_shift`` that makes an extractor step by this many samples.

    Extractors round the shift down to samples, so it must not be a hair under a whole number of them.
    """
    return shift_in_samples / sampling_rate + _SHIFT_MARGIN


def feature_dim_may_be_wrong(extractor: object) -> bool:
    """Returns whether ``feature_dim`` may leave out the column that ``use_energy`` adds, as some extractors' does."""
    return bool(getattr(getattr(extractor, "config", None), "use_energy", False))


# Fbank


class _Framing(Protocol):
    """Lhotse's ``Wav2Win``."""

    _length: int
    _shift: int
    _parameters: dict[str, torch.Tensor]
    pad_length: int
    snip_edges: bool
    dither: float
    remove_dc_offset: bool
    preemph_coeff: float


def is_unchanged_fbank(extractor: object) -> bool:
    """Returns whether an extractor is of Lhotse's class ``Fbank`` itself, and extracts by that class's own methods."""
    is_of_the_class = type(extractor) is kaldi_extractors.Fbank
    return is_of_the_class and _has_methods_of(kaldi_extractors, extractor, "extract", "extract_batch")


def is_on_the_cpu(fbank: object) -> bool:
    """Returns whether an ``Fbank`` computes on the CPU. It moves its samples to the device that its config names."""
    return str(vars(fbank)["config"].device) == "cpu"


def filter_bank_of(fbank: object) -> FilterBank | None:
    """Returns what the layers of an ``Fbank`` do now, or None if that is anything more than a ``FilterBank`` can say.

    The window and the filters are the layers' own, so they show whatever a user has done to them.
    """
    layer = vars(fbank)["extractor"]
    if not _is_plain_layer(layer, kaldi_layers.Wav2LogFilterBank) or not is_on_the_cpu(fbank):
        return None
    framing = _framing_of(fbank)
    if not _is_plain_layer(framing, kaldi_layers.Wav2Win):
        return None
    if framing.dither or layer.use_energy or layer._to_spec is not kaldi_layers._pow_spectrogram:
        return None
    size, length, shift = framing.pad_length, framing._length, framing._shift
    if size < max(MIN_FFT_SIZE, length) or size.bit_count() != 1 or not 0 < shift <= length:
        return None
    window = _constant(framing._parameters.get("_window"))
    filters = _constant(layer._parameters.get("_fb"))
    least = _constant(layer._parameters.get("_eps"))
    if window is None or filters is None or least is None:
        return None
    if window.shape != (length,) or filters.shape[:-1] != (size // 2 + 1,) or not filters.size:
        return None
    if least.ndim or not _SMALLEST_NORMAL <= float(least) < math.inf:
        return None
    return FilterBank(
        window=np.ascontiguousarray(window),
        filters=np.ascontiguousarray(filters.T),
        bins=filters.shape[1],
        fft_size=size,
        shift=shift,
        lead=0 if framing.snip_edges else (length - shift) // 2,
        removes_mean=framing.remove_dc_offset,
        preemphasis=framing.preemph_coeff,
        least=float(least),
    )


def fbank_frames(fbank: object, count: int) -> int:
    """Returns the frames that an ``Fbank`` gives for ``count`` samples, or 0 if they are too few.

    It mirrors each end of the audio only once, and fails if a frame reaches beyond that.
    """
    framing = _framing_of(fbank)
    length, shift = framing._length, framing._shift
    if framing.snip_edges:
        return max(0, 1 + (count - length) // shift)
    frames = (count + shift // 2) // shift
    lead = (length - shift) // 2
    overhang = (frames - 1) * shift + length - lead - count
    return frames if count >= max(lead, overhang) else 0


def _framing_of(fbank: object) -> _Framing:
    """Returns the layer that cuts the frames. Going by torch's ``__getattr__`` would slow a short cut noticeably."""
    framing: _Framing = vars(fbank)["extractor"]._modules["wav2win"]
    return framing


def _is_plain_layer(layer: object, layer_class: type) -> bool:
    """Returns whether a layer is of this class of Lhotse's, with that class's own methods and no hooks."""
    if type(layer) is not layer_class:
        return False
    return not _has_hooks(layer) and _has_methods_of(kaldi_layers, layer, "forward", "_forward_strided")


def _has_hooks(layer: object) -> bool:
    return bool(vars(layer)["_forward_hooks"] or vars(layer)["_forward_pre_hooks"])


def _has_methods_of(module: ModuleType, holder: object, *names: str) -> bool:
    """Returns whether the methods were written in this module, and so replaced neither on the object nor its class."""
    for name in names:
        if name in vars(holder) or getattr(getattr(type(holder), name), "__globals__", None) is not vars(module):
            return False
    return True


def _constant(parameter: torch.Tensor | None) -> Array | None:
    """Returns a parameter's memory, or None unless it is float32 on the CPU, and is not being trained."""
    if parameter is None or parameter.requires_grad or not parameter.is_cpu or parameter.dtype != torch.float32:
        return None
    return parameter.numpy()
