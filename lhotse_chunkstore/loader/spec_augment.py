"""Lhotse's ``SpecAugment``, applied in place.

It makes Lhotse's draws from ``random``, NumPy and torch, in Lhotse's order, so a seed gives the same batch and leaves
the same generators. It reads the transform's settings anew for each batch.
"""

import functools
import math
import random

import numpy as np
import torch
from lhotse.dataset import SpecAugment

from ..codec.engine import ENGINE
from ..codec.layout import Array
from ..features.comparison import undisturbed_randomness
from ..plugin.lhotse_internals import is_plain_spec_augment

#: The most by which a value may differ from Lhotse's.
_TOLERANCE = 3e-3


def can_replace(transform: object) -> bool:
    """Returns whether ``augment`` does what this transform does."""
    return is_plain_spec_augment(transform) and _agrees_with_the_installed_lhotse()


def augment(transform: SpecAugment, features: torch.Tensor, segments: torch.Tensor) -> None:
    """Warps each segment and then masks each cut, in a contiguous float32 batch of frames by bins.

    A segment is a cut's place in the batch, a first frame and a number of frames.
    """
    batch = features.numpy()
    for cut, first, frames in segments.tolist():
        if random.random() <= transform.p:
            _warp(batch[cut, first : first + frames], transform.time_warp_factor)
    for cut, values in enumerate(batch):
        if random.random() <= transform.p:
            _mask(transform, values, features[cut].mean().item())


def _warp(values: Array, reach: int | None) -> None:
    """Moves a random frame by up to ``reach`` frames, and stretches those on either side of it to fit."""
    frames, bins = values.shape
    if reach is None or reach < 1 or frames <= 2 * reach + 1:
        return
    old = np.random.randint(reach + 1, frames - reach)
    new = np.random.randint(old - reach, old + reach + 1)
    if new != old:
        before = values.copy()
        ENGINE.kernel.stretch(before[:old], bins, values[:new])
        ENGINE.kernel.stretch(before[old:], bins, values[new:])


def _mask(transform: SpecAugment, values: Array, mean: float) -> None:
    frames, bins = values.shape
    for start, stop in _random_spans(transform.num_feature_masks, transform.features_mask_size, bins):
        values[:, start:stop] = mean
    most_frames = transform.max_frames_mask_fraction * frames
    count = min(transform.num_frame_masks, math.ceil(most_frames / transform.frames_mask_size))
    for start, stop in _random_spans(count, min(transform.frames_mask_size, most_frames // count), frames):
        values[start:stop] = mean


def _random_spans(count: int, length_limit: float, axis_length: int) -> list[tuple[int, int]]:
    """Returns the start and the stop of each span."""
    lengths = torch.randint(0, int(length_limit), (count,))
    starts = torch.rand(count) * (axis_length - lengths)  # in torch, whose rounding decides where a span starts
    return [(int(start), int(start) + length) for start, length in zip(starts.tolist(), lengths.tolist(), strict=True)]


@functools.cache
def _agrees_with_the_installed_lhotse() -> bool:
    """Returns whether both augment a sample alike, so that a Lhotse whose transform has changed is left to do it."""
    transform = SpecAugment(time_warp_factor=20, features_mask_size=5, frames_mask_size=8, p=1)
    features = torch.from_numpy(np.random.default_rng(0).normal(size=(4, 120, 12)).astype(np.float32))
    segments = torch.tensor([[0, 0, 120], [1, 10, 100], [2, 0, 60], [2, 60, 60]])
    with undisturbed_randomness():
        expected = transform(features.clone(), supervision_segments=segments)
        expected_draws = _next_draws()
    with undisturbed_randomness():
        augment(transform, features, segments)
        draws = _next_draws()
    return draws == expected_draws and torch.allclose(features, expected, rtol=0, atol=_TOLERANCE)


def _next_draws() -> tuple[float, float, float]:
    return random.random(), np.random.random(), torch.rand(1).item()
