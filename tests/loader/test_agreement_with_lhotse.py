"""The batches are those of Lhotse's ``PrecomputedFeatures``."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from lhotse import CutSet, Spectrogram, SupervisionSegment
from lhotse.cut import PaddingCut
from lhotse.dataset import PrecomputedFeatures
from lhotse.features.io import get_writer
from lhotse.utils import fastcopy

from lhotse_chunkstore import PrecomputedWithFallback
from lhotse_chunkstore.loader.strategy import _tracks_and_padding_of

from ..support.cuts import feature_cut
from ..support.data import logmel
from ..support.versions import needs_lhotse_1_33

SHARE = st.floats(0, 1)
SNR = st.none() | st.floats(-10, 30)
STEP = st.one_of(
    st.tuples(st.just("truncate"), SHARE, SHARE),
    st.tuples(
        st.just("pad"),
        SHARE,
        st.sampled_from(["left", "right", "both"]),
        st.sampled_from([-23.025850929940457, -5.0]),
    ),
    st.tuples(st.just("mix"), st.integers(0, 5), SHARE, SNR),
    st.tuples(st.just("append"), st.integers(0, 5), SNR),
    st.tuples(st.just("mix a mix"), st.integers(0, 5), SHARE, SNR),
)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder, cuts = tmp_path_factory.mktemp("pool"), []
    for i, backend in enumerate(["chunkstore"] * 3 + ["chunkstore_lossless", "lilcom_chunky", "numpy_files"]):
        array = logmel(60 + 37 * i, seed=i)
        array[20:35] = -23.025 - i % 2  # silence, at and under the floor of a mix
        with get_writer(backend)(folder / str(i)) as writer:
            cut = feature_cut(f"cut-{i}", array, writer)
        cut.supervisions = [SupervisionSegment(f"s-{i}", cut.id, 0.013, cut.duration - 0.02)]
        cuts.append(cut)
    return cuts


def build(pool, first, steps):
    cut = pool[first]
    for name, *given_values in steps:
        if name == "truncate":
            offset = round(given_values[0] * (cut.duration - 0.1), 4)
            cut = cut.truncate(offset=offset, duration=round(0.1 + given_values[1] * (cut.duration - offset - 0.1), 4))
        elif name == "pad":
            cut = cut.pad(
                cut.duration + round(given_values[0], 4),
                direction=given_values[1],
                pad_feat_value=given_values[2],
            )
        elif name == "append":
            cut = cut.append(pool[given_values[0]], snr=given_values[1])
        else:
            other = pool[given_values[0]] if name == "mix" else pool[given_values[0]].mix(pool[0], 0.123, snr=5)
            cut = cut.mix(
                other,
                offset_other_by=round(given_values[1] * cut.duration * 1.2, 4),
                allow_padding=True,
                snr=given_values[2],
            )
    return cut


def batch_of(cuts):
    return CutSet.from_cuts(fastcopy(cut, id=f"{i}") for i, cut in enumerate(cuts))


def assert_agrees(cuts, tolerance, strategy, **options):
    try:
        expected, expected_lengths = PrecomputedFeatures()(cuts, **options)
    except (AssertionError, AttributeError, IndexError, ValueError):  # Lhotse cannot load every cut that it can build
        assume(False)
    except TypeError as error:
        # Truncating a mix down to a gap leaves padding with no frames, which Lhotse can load only as a first track.
        bare_padding = any(
            isinstance(part, PaddingCut) and not part.has_features
            for cut in cuts
            for part in _tracks_and_padding_of(cut)
        )
        symptoms = ("'NoneType' has no len()", "for *: 'NoneType' and 'int'")  # the second is Lhotse 1.30's
        assume(not (bare_padding and any(symptom in str(error) for symptom in symptoms)))
        raise
    features, lengths = strategy(cuts, **options)
    torch.testing.assert_close(features, expected, rtol=0, atol=tolerance)
    torch.testing.assert_close(lengths, expected_lengths)
    assert strategy.counts()["stored"] == sum(strategy.counts().values())
    if any(cut.supervisions for cut in cuts) and options.get("pad_direction") != "both":
        intervals, expected = (
            each.supervision_intervals(cuts, **options) for each in (strategy, PrecomputedFeatures())
        )
        assert list(intervals) == list(expected)
        torch.testing.assert_close(intervals, expected)


def try_building(pool, histories):
    try:
        return batch_of([build(pool, *history) for history in histories])
    except (AssertionError, ValueError):
        assume(False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:You are mixing cuts")
@settings(max_examples=settings.default.max_examples * 6)
@given(
    histories=st.lists(st.tuples(st.integers(0, 5), st.lists(STEP, max_size=4)), min_size=1, max_size=4),
    side=st.sampled_from(["right", "left", "both"]),
)
@example(
    histories=[(0, [("pad", 1.0, "left", -5.0), ("truncate", 0.0, 0.0), ("mix", 0, 0.695, None)]), (5, [])], side="left"
)
def test_any_mix_is_within_a_thousandth(pool, histories, side):
    options = {"pad_direction": side} if PADS_LEFT else {}
    assert_agrees(try_building(pool, histories), 1e-3, PrecomputedWithFallback(), **options)


UNMIXED = st.tuples(st.just("truncate"), SHARE, SHARE) | st.tuples(
    st.just("pad"), SHARE, st.just("right"), st.floats(-30, 0)
)
PADS_LEFT = "pad_direction" in PrecomputedFeatures.__call__.__code__.co_varnames


@pytest.mark.slow
@given(
    histories=st.lists(st.tuples(st.integers(0, 5), st.lists(UNMIXED, max_size=2)), min_size=1, max_size=5),
    threads=st.sampled_from([0, 3]),
    left=st.booleans(),
)
def test_without_mixing_it_is_exact(pool, histories, threads, left):
    # Lhotse pads on the left by mixing, which for a cut with padding of its own is a mix of three.
    padded = any(step[0] == "pad" for _, steps in histories for step in steps)
    options = {"pad_direction": "left"} if left and PADS_LEFT and not padded else {}
    assert_agrees(try_building(pool, histories), 0, PrecomputedWithFallback(num_workers=threads), **options)


@pytest.mark.slow
@needs_lhotse_1_33("which can pad a PaddingCut")
def test_padding_cuts_muted_tracks_and_one_frame_differences(pool):
    muted = pool[0].mix(pool[1], snr=3).mix(pool[2], snr=9)
    muted.tracks[0].mute = True
    cuts = [
        PaddingCut("pad", 0.5, 16000, -7.0, num_frames=50, num_features=80, frame_shift=0.01),
        fastcopy(pool[1], duration=pool[1].duration + 0.01),
        fastcopy(pool[2], start=0.01),
        muted,
        pool[3].mix(muted, snr=4),
    ]
    torch.testing.assert_close(
        PrecomputedWithFallback()(batch_of(cuts)), PrecomputedFeatures()(batch_of(cuts)), rtol=0, atol=1e-3
    )


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(
    ("arguments", "options"),
    [((2,), {}), ((2, ThreadPoolExecutor), {}), ((), {"num_workers": 2, "executor_type": ProcessPoolExecutor})],
)
def test_the_arguments_of_precomputed_features(extract, arguments, options):
    a, b, c = extract(writer=get_writer("chunkstore_lossless"))
    strategy, expected = PrecomputedWithFallback(*arguments, **options), PrecomputedFeatures()(batch_of([a, b, c]))
    torch.testing.assert_close(strategy(batch_of([a, b.drop_features(), c])), expected, rtol=0, atol=0)
    assert (strategy.num_workers, strategy.counts()["stored"], strategy.counts()["absent"]) == (2, 2, 1)


def test_other_feature_types_are_mixed_by_lhotse(extract):
    a, b, c = extract(extractor=Spectrogram(), writer=get_writer("chunkstore_lossless"))
    expected = PrecomputedFeatures()(batch_of([a.mix(b, 0.3, snr=10), c]))
    for noise in (b, b.drop_features()):
        torch.testing.assert_close(PrecomputedWithFallback()(batch_of([a.mix(noise, 0.3, snr=10), c])), expected)


def test_lengths_intervals_and_masks_need_no_stored_features(extract):
    a, b, c = extract()
    stored = batch_of([a, b.pad(2.5), c.mix(a, 0.777, snr=10)])
    bare = batch_of([a.drop_features(), b.drop_features().pad(2.5), c.drop_features().mix(a, 0.777, snr=10)])
    ours, lhotses = PrecomputedWithFallback(), PrecomputedFeatures()
    torch.testing.assert_close(ours.supervision_intervals(bare), lhotses.supervision_intervals(stored))
    torch.testing.assert_close(ours.supervision_masks(bare), lhotses.supervision_masks(stored))
    assert [ours.num_frames(cut) for cut in bare] == [cut.num_frames for cut in stored] == ours(bare)[1].tolist()
    assert np.abs(ours(bare)[0] - lhotses(stored)[0]).max() < 0.04
