"""``plugin/lhotse_arrays.py`` says what the installed Lhotse does with a custom array."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet, MonoCut
from lhotse.array import pad_array
from lhotse.features.io import MemoryRawWriter
from lhotse.testing.dummies import dummy_recording

from lhotse_chunkstore.plugin import lhotse_arrays

SHIFTS = st.sampled_from([0.01, 0.02, 0.04, 1 / 75])
SECONDS = st.integers(0, 400).map(lambda steps: steps * 0.005)


def counting(frames, shift=0.02, start=0.0):
    return MemoryRawWriter().store_array("", np.arange(frames), shift, 0, start)


@given(SHIFTS, SECONDS, SECONDS, SECONDS)
def test_the_frames_that_a_cut_loads(shift, origin, start, duration):
    manifest = counting(60, shift, origin)
    frames = lhotse_arrays.frames_loaded(manifest, start, duration)
    if frames is None:
        with pytest.raises(ValueError, match="available range"):
            manifest.load(start, duration)
    else:
        assert list(frames) == list(manifest.load(start, duration))


@given(SHIFTS, SECONDS, SECONDS, SECONDS)
def test_the_padding_in_a_mix(shift, offset, duration, rest):
    values, total = counting(500, shift).load(0, duration), round(offset + duration + rest, 8)
    before, after = lhotse_arrays.padding_in_mix(len(values), shift, offset, total)
    assert [-1] * before + list(values) + [-1] * after == list(pad_array(values, 0, shift, offset, total, -1))


@pytest.mark.parametrize("first", [None, {"other": 3}, {"x": 7}])
def test_only_the_first_padding_cut_gives_the_value(first):
    cut = MonoCut("a", 0, 1.0, 0, recording=dummy_recording(0), custom={"x": counting(50)})
    mix = cut.pad(2.0, pad_value_dict=first).pad(3.0, pad_value_dict={"x": 9})
    assert set(mix.load_custom("x")[50:]) == {lhotse_arrays.padding_value_in_mix((t.cut for t in mix.tracks), "x")}


def test_shar_stores_a_segment_under_the_shape_of_the_whole(tmp_path):
    whole = counting(100)
    CutSet.from_cuts([MonoCut("a", 0.5, 1.0, 0, custom={"x": whole})]).to_shar(tmp_path, {"x": "numpy"})
    (cut,) = CutSet.from_shar(in_dir=tmp_path)
    assert cut.x.shape == [100] and lhotse_arrays.may_be_a_segment(cut.x.array)
    assert list(lhotse_arrays.read_rows(cut.x.array, 0, None, "")) == list(range(25, 75))
