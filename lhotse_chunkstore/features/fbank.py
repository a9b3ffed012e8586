"""Our ``Fbank``, which the kernel computes, and the choice between it and Lhotse's.

Both keep all their state in Lhotse's config and layers, which are read at each call. So a change to those takes effect
at once, and either class can stand for an object of the other.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import lhotse
import numpy as np
import torch
from lhotse.utils import compute_num_frames_from_samples

from ..codec.engine import ENGINE
from ..codec.layout import Array
from ..plugin.lhotse_internals import fbank_frames, filter_bank_of, is_on_the_cpu, is_unchanged_fbank
from .lhotse_types import Extractor

_Values = Array | torch.Tensor
_Matrix = TypeVar("_Matrix", Array, torch.Tensor)


class Fbank(lhotse.Fbank):
    """Lhotse's ``Fbank``, with the same config and type of features, computed in C.

    Its values are within 0.005 of Lhotse's, but for bins that hold little more than rounding error. Lhotse's own code
    serves for dither, ``use_energy``, ``use_fft_mag``, an FFT whose size is no power of two, gradients, a GPU, and an
    install with no compiler. Either way, a cut's values do not depend on its batch.
    """

    def extract(self, samples: _Values, sampling_rate: int) -> _Values:
        """Returns the features of the first channel: a tensor for a tensor, and otherwise a NumPy array."""
        return self._extract_alone(samples, sampling_rate)

    def extract_batch(
        self, samples: _Values | Sequence[_Values], sampling_rate: int, lengths: _Values | None = None
    ) -> _Values | list[Array] | list[torch.Tensor]:
        """Returns each cut's features as ``extract`` gives them, in the types and shapes that Lhotse's method does."""
        cuts = _cuts_in(samples, lengths)
        if not cuts:  # Lhotse raises its own error
            refused: _Values = super().extract_batch(samples, sampling_rate, lengths)
            return refused
        features = [self._extract_from_batch(cut, sampling_rate) for cut in cuts]
        if lengths is None and any(isinstance(cut, torch.Tensor) for cut in cuts):
            tensors = [torch.as_tensor(each, device=self.device) for each in features]
            return _joined(tensors, torch.stack, isinstance(samples, list))
        arrays = [each.cpu().numpy() if isinstance(each, torch.Tensor) else each for each in features]
        return _joined(arrays, np.stack, isinstance(samples, list))

    @classmethod
    def from_dict(cls, data: dict[str, object]) -> Extractor:
        """Returns what Lhotse's method does, but this ``Fbank`` in place of Lhotse's. ``from_yaml`` calls it."""
        built: Extractor = super().from_dict(data)
        return _as_class(Fbank, built) if type(built) is lhotse.Fbank else built

    def _extract_alone(self, samples: _Values, sampling_rate: int) -> _Values:
        """Does the work of ``extract``. As in Lhotse, a subclass that overrides that does not change its batches."""
        channel = _first_channel(samples) if sampling_rate == self.config.sampling_rate else None
        bank = None if channel is None else filter_bank_of(self)
        if channel is not None and bank is not None and (frames := fbank_frames(self, len(channel))):
            out = np.empty((frames, bank.bins), np.float32)
            if ENGINE.kernel.fbank(channel, bank, frames, out):
                return torch.from_numpy(out) if isinstance(samples, torch.Tensor) else out
        features: _Values = super().extract(samples, sampling_rate)
        return features

    def _extract_from_batch(self, cut: _Values, sampling_rate: int) -> _Values:
        """Returns the features of one cut of a batch. Unlike ``extract``, it takes audio that is under a frame long."""
        frames = compute_num_frames_from_samples(len(cut), self.frame_shift, sampling_rate)
        enough = int(max(self.config.frame_length, self.frame_shift) * sampling_rate)
        if len(cut) < enough:
            cut = _mirrored(cut, 2 * enough)
            frames = 0 if self.config.snip_edges else frames
        return self._extract_alone(cut, sampling_rate)[:frames]


def choose_implementation(extractor: Extractor, is_exact: bool) -> Extractor:
    """Returns what is to compute an extractor's features. Every command and the loader ask this.

    For an ``Fbank`` with its own methods, Lhotse's or ours, that is ours. It is Lhotse's on a GPU, which gains from
    whole batches, and under ``is_exact``: for features that are stored losslessly, or stand in for such.
    """
    plain = as_lhotses(extractor)
    if not is_exact and is_unchanged_fbank(plain) and is_on_the_cpu(plain):
        return _as_class(Fbank, plain)
    return plain


def as_lhotses(extractor: Extractor) -> Extractor:
    """Returns Lhotse's ``Fbank`` for ours, which has no settings of its own, and any other extractor as it is."""
    return _as_class(lhotse.Fbank, extractor) if type(extractor) is Fbank else extractor


def _as_class(fbank_class: type, extractor: Extractor) -> Extractor:
    """Returns an object of the other ``Fbank`` class that has the extractor's own config and layers."""
    twin: Extractor = object.__new__(fbank_class)
    vars(twin).update(vars(extractor))
    return twin


def _first_channel(samples: _Values) -> Array | None:
    """Returns the samples that get features, as the kernel takes them, or None if they are for Lhotse to deal with."""
    if type(samples) is torch.Tensor:
        is_traced = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        needs_gradients = samples.requires_grad and torch.is_grad_enabled()
        if is_traced or needs_gradients or not samples.is_cpu or samples.dtype != torch.float32:
            return None
        samples = samples.detach().numpy()
    if (
        not isinstance(samples, np.ndarray)
        or samples.dtype != np.float32
        or not (0 < samples.ndim <= 2 and samples.size)
    ):
        return None
    channel: Array = samples[0] if samples.ndim == 2 else samples
    flags = channel.flags
    return channel if flags.c_contiguous and flags.aligned else channel.copy()


def _cuts_in(samples: _Values | Sequence[_Values], lengths: _Values | None) -> list[_Values]:
    """Returns the samples of each cut of a batch, on one axis. It returns none for a batch that Lhotse refuses."""
    if lengths is not None:
        if not isinstance(samples, torch.Tensor) or samples.ndim != 2 or len(lengths) < len(samples):
            return []
        return [row[: int(length)] for row, length in zip(samples, lengths, strict=False)]
    cuts = [samples] if isinstance(samples, (np.ndarray, torch.Tensor)) and samples.ndim == 1 else list(samples)
    is_one_channel = all(cut.squeeze().ndim <= 1 for cut in cuts)
    return [cut.reshape(-1) for cut in cuts] if is_one_channel else []


def _joined(
    features: list[_Matrix], stack: Callable[[list[_Matrix]], _Matrix], is_list: bool
) -> _Matrix | list[_Matrix]:
    """Returns a batch's features as Lhotse does: stacked if they have one shape, and a lone one in the input's form."""
    if len(features) == 1:
        return features if is_list else features[0]
    return stack(features) if all(each.shape == features[0].shape for each in features) else features


def _mirrored(cut: _Values, count: int) -> _Values:
    """Returns ``count`` samples, in which the cut and its mirror image take turns. An empty cut gives silence."""
    if not len(cut):
        return np.zeros(count, np.float32)
    return cut[np.pad(np.arange(len(cut)), (0, count - len(cut)), "symmetric")]
