"""Our SpecAugment against the installed Lhotse's. If Lhotse changes its own, these fail."""

import inspect
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lhotse.dataset import SpecAugment, signal_transforms

from lhotse_chunkstore.loader import spec_augment

from ..support.data import logmel
from .batches import generators, seed_all


def assert_agrees(transform, features, segments, seed):
    segments = torch.tensor(segments, dtype=torch.int32).reshape(-1, 3)
    seed_all(seed)
    expected = transform(features, supervision_segments=segments)
    expected_generators = generators()
    seed_all(seed)
    spec_augment.augment(transform, features, segments)
    assert generators() == expected_generators
    torch.testing.assert_close(features, expected, rtol=0, atol=3e-3)


@pytest.mark.slow
@given(
    transform=st.builds(
        SpecAugment,
        time_warp_factor=st.sampled_from([None, -1, 0, 1, 5, 80]),
        num_feature_masks=st.integers(0, 3),
        features_mask_size=st.sampled_from([1, 5, 27, 200]),
        num_frame_masks=st.integers(1, 10),
        frames_mask_size=st.sampled_from([1, 7, 100]),
        max_frames_mask_fraction=st.sampled_from([0.15, 0.5, 1.0, 3.0]),
        p=st.sampled_from([0, 0.5, 0.9, 1]),
    ),
    frames=st.integers(70, 600),
    bins=st.sampled_from([1, 23, 80]),
    segments=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 200), st.integers(0, 700)), max_size=5),
    seed=st.integers(0, 2**32 - 1),
)
def test_any_settings_and_segments(transform, frames, bins, segments, seed):
    features = torch.from_numpy(np.stack([logmel(frames, bins, cut) for cut in range(3)]))
    assert_agrees(transform, features, segments, seed)


@pytest.mark.parametrize("frames", [161, 162, 163, 3000, 20_000])
def test_short_and_long_cuts_with_steps_from_silence_to_speech(kernel, frames):
    rng = np.random.default_rng(frames)
    features = torch.from_numpy(rng.choice(np.float32([-23, 10]), (4, frames, 5)))
    assert_agrees(SpecAugment(p=1), features, [(cut, 0, frames) for cut in range(4)], seed=frames)


def test_lhotses_settings_are_the_ones_that_are_read():
    source = inspect.getsource(spec_augment)
    assert [name for name in inspect.signature(SpecAugment).parameters if f"transform.{name}" not in source] == []
    assert spec_augment.can_replace(SpecAugment())


def test_the_comparison_with_lhotse_leaves_the_generators_alone():
    before = generators()
    assert spec_augment._agrees_with_the_installed_lhotse.__wrapped__()
    assert generators() == before


@pytest.mark.parametrize("change", [lambda values: values + 0.01, lambda values: values + 0 * random.random()])
def test_a_lhotse_with_other_values_or_draws_is_noticed(monkeypatch, change):
    warp = signal_transforms.time_warp
    monkeypatch.setattr(signal_transforms, "time_warp", lambda values, factor: change(warp(values, factor)))
    assert not spec_augment._agrees_with_the_installed_lhotse.__wrapped__()


@pytest.mark.parametrize(
    "alter",
    [
        lambda transform, patch: transform.register_forward_hook(lambda *_: None),
        lambda transform, patch: transform.register_forward_pre_hook(lambda *_: None),
        lambda transform, patch: setattr(transform, "forward", print),
        lambda transform, patch: setattr(transform, "a_later_setting", 0),
        lambda transform, patch: setattr(transform, "__class__", type("Subclass", (SpecAugment,), {})),
        lambda transform, patch: patch(SpecAugment, "_forward_single", lambda *_: None),
        lambda transform, patch: patch(signal_transforms, "time_warp", lambda *_: None),
        lambda transform, patch: patch(signal_transforms, "mask_along_axis_optimized", lambda *_: None),
    ],
)
def test_an_altered_transform_is_not_replaced(monkeypatch, alter):
    transform = SpecAugment()
    assert spec_augment.can_replace(transform)
    alter(transform, monkeypatch.setattr)
    assert not spec_augment.can_replace(transform)
