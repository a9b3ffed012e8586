"""Arrays with time on any axis, through our writers and Lhotse's own functions."""

import numpy as np
import pytest
import torch
from lhotse import CutSet, validate
from lhotse.dataset.collation import collate_custom_field

from lhotse_chunkstore import Archive, ChunkStoreWriter, UnsupportedArrayError

from ..support.cuts import audio_cuts

TOKENS = np.arange(8 * 300).reshape(8, 300)


@pytest.fixture
def writer(tmp_path):
    with ChunkStoreWriter(tmp_path / "tokens") as writer:
        yield writer


@pytest.fixture
def cut(tmp_path, writer):
    (cut,) = audio_cuts(tmp_path / "audio", 1, seconds=(3, 3))
    cut.tokens = writer.store_array("tokens", torch.from_numpy(TOKENS), 0.01, -1)
    return cut


def test_cuts_are_truncated_padded_and_collated_by_time(cut):
    validate(cut)
    part = cut.truncate(offset=1, duration=1)
    assert np.array_equal(part.load_tokens(), TOKENS[:, 100:200])
    padded = part.pad(duration=1.5, pad_value_dict={"tokens": -1}).load_tokens()
    assert np.array_equal(padded, np.pad(TOKENS[:, 100:200], [(0, 0), (0, 50)], constant_values=-1))
    batch, lengths = collate_custom_field(CutSet.from_cuts([cut, part]), "tokens", pad_value=-1)
    assert lengths.tolist() == [300, 100] and np.array_equal(batch[1, :, :100], TOKENS[:, 100:200])


def test_memory_and_shar_get_the_window(cut, tmp_path):
    part = cut.truncate(offset=1, duration=1)
    assert np.array_equal(part.move_to_memory().load_tokens(), TOKENS[:, 100:200])
    (tmp_path / "shar").mkdir()
    CutSet.from_cuts([part]).to_shar(tmp_path / "shar", fields={"recording": "wav", "tokens": "numpy"})
    (again,) = CutSet.from_shar(in_dir=tmp_path / "shar")
    assert np.array_equal(again.load_tokens(), TOKENS[:, 100:200])


@pytest.mark.parametrize("axis", [2, -3, 0.5])
def test_an_axis_that_the_array_lacks_is_refused(writer, axis):
    with pytest.raises(UnsupportedArrayError, match=rf"tokens.lcs.*\(8, 300\) has no axis {axis}"):
        writer.store_array("tokens", TOKENS, 0.01, axis)
    assert len(Archive(writer.storage_path)) == 0


def test_a_subclass_may_override_write(tmp_path):
    class Narrowing(ChunkStoreWriter):
        def write(self, key, value):
            super().write("sums", value.sum(axis=1))
            return super().write(key, value.astype("i2"))

    with Narrowing(tmp_path / "tokens") as writer:
        tokens = writer.store_array("tokens", TOKENS, frame_shift=0.01, temporal_dim=1)
        writer.write("no time", TOKENS)
    assert np.array_equal(tokens.load(1, 1), TOKENS[:, 100:200])
    axes = [(record.name, record.time_axis) for record in Archive(writer.storage_path)]
    assert axes == [("sums", 0), ("tokens", 1), ("no time", 0)]


def test_an_array_that_is_stored_under_its_own_key_gets_the_axis(writer):
    plain = writer.write("tokens", TOKENS)
    timed = writer.store_array(plain, TOKENS, 0.01, 1)
    assert np.array_equal(timed.load(1, 1), TOKENS[:, 100:200])
    assert writer.store_array(timed.array.storage_key, TOKENS, 0.01, 1) == timed
