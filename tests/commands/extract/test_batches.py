"""Lhotse's Kaldi-style extractors give a cut in a batch the frames that it gets alone."""

import numpy as np
import pytest
from lhotse import Fbank, FbankConfig, LogSpectrogram, Mfcc, MonoCut, Spectrogram

from lhotse_chunkstore import ExtractionError
from lhotse_chunkstore.commands.extract import clips

from ...support.audio import write
from .results import output


@pytest.fixture
def windows(tmp_path):
    """Cuts that end at many places in a frame. The first two are shorter than one."""
    recording = write(tmp_path / "a.wav", 1)
    lengths = (250, 399, 400, 401, 1600, 1640, 1679, 1680, 1759, 8000, 8000)
    return [MonoCut(str(at), at / 100, length / 16000, 0, recording=recording) for at, length in enumerate(lengths)]


@pytest.mark.parametrize(
    "make", [Fbank, Mfcc, Spectrogram, LogSpectrogram, lambda: Fbank(FbankConfig(frame_length=0.011, use_energy=True))]
)
def test_every_frame_is_that_of_the_cut_alone(tmp_path, run, windows, make):
    run(windows, extractor=make(), batch_duration=10, codec="lossless")
    for old, new in zip(windows, output(tmp_path), strict=True):
        np.testing.assert_allclose(new.features.load(), old.compute_features(make()), rtol=1e-3, atol=5e-3)


def test_snipped_edges_are_refused_as_they_are_alone(run, windows):
    with pytest.warns(UserWarning, match="snip_edges"):
        extractor = Fbank(FbankConfig(snip_edges=True))
    with pytest.raises(ExtractionError, match=r"none of its 7 cuts .*snip_edges=False"):
        run(windows[4:], extractor=extractor, batch_duration=10, skip_errors=True)


def test_arrays_from_batches_that_were_padded_with_zeros_are_reused(run, windows, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(clips, "mirrored_samples", lambda extractor: 0)
        run(windows[4:], extractor=Mfcc(), batch_duration=10)
    assert run(extractor=Mfcc(), batch_duration=10).reused == 7
