"""Each point of plugin/lhotse_audio.py, against the installed Lhotse."""

import contextlib
import io
import tarfile

import numpy as np
import pytest
import torch
from lhotse import AudioSource, Fbank, Recording
from lhotse.audio import DurationMismatchError, read_audio
from lhotse.audio.backend import CompositeAudioBackend, LibsndfileBackend, get_default_audio_backend

from lhotse_chunkstore.plugin import lhotse_audio

from ..support.audio import audio_backend, declared, sound, write
from ..support.data import assert_same_bits
from ..support.versions import needs_lhotse_1_33


@pytest.mark.parametrize("path", ["a.wav", "b/a.mp3", "a.m4a", "a.opus", "a.SPH", "a", None])
def test_audio_backends_for(monkeypatch, path):
    tried = []
    for backend in get_default_audio_backend().backends:
        monkeypatch.setattr(
            type(backend), "read_audio", lambda self, **named: tried.append(type(self).__name__) or 1 / 0
        )
    with contextlib.suppress(Exception):
        read_audio(path or io.BytesIO())
    assert tried and list(lhotse_audio.audio_backends_for(path)) == tried


def test_the_backends_that_a_user_sets():
    class Own(LibsndfileBackend):
        pass

    for name in (lhotse_audio.LIBSNDFILE, lhotse_audio.AUDIOREAD, lhotse_audio.TORCHAUDIO_FFMPEG):
        with audio_backend(name):
            assert lhotse_audio.audio_backends_for("a.m4a") == (name,)
    for backend in (Own(), CompositeAudioBackend([LibsndfileBackend(), Own()])):
        with audio_backend(backend):
            assert lhotse_audio.audio_backends_for("a.wav") == ()


@needs_lhotse_1_33("which reads the members of a tar file")
def test_tar_and_member(tmp_path):
    recording, path = write(tmp_path / "a.wav", 0.1), f"{tmp_path}/a.tar/b.tar/c.wav"
    tar_path, member = lhotse_audio.tar_and_member(path)
    with tarfile.open(tar_path, "w") as tar:
        tar.add(tmp_path / "a.wav", member)
    assert_same_bits(declared(path, 0.1).load_audio(), recording.load_audio())
    assert lhotse_audio.tar_and_member("a.tar.wav") is None


@pytest.fixture
def asked(monkeypatch):
    """The duration for which each source was asked."""
    durations, load = [], AudioSource.load_audio
    monkeypatch.setattr(
        AudioSource, "load_audio", lambda self, **named: durations.append(named["duration"]) or load(self, **named)
    )
    return durations


@pytest.mark.parametrize("duration", [0.5, 0.9988, 0.9992, 1, 1.0008, 1.0012])
def test_duration_to_read(tmp_path, asked, duration):
    write(tmp_path / "a.wav", 1).load_audio(duration=duration)
    assert asked == [lhotse_audio.duration_to_read(duration, 1)]


def test_decode_and_checked_samples(tmp_path):
    (source,) = write(tmp_path / "a.wav", 1, channels=2).sources

    def in_two_halves(offset, duration):
        return lhotse_audio.checked_samples(lhotse_audio.decode(source, offset, duration, None), duration)

    for offset, duration in [(0, None), (0.25, 0.5), (0.5, 0.52)]:
        assert_same_bits(in_two_halves(offset, duration), source.load_audio(offset, duration))
    for load in (in_two_halves, source.load_audio):
        with pytest.raises(DurationMismatchError):
            load(0.5, 1.01)


@pytest.mark.parametrize(("options", "expected"), [({}, True), ({"duration": 2}, True), ({"channels": 1}, False)])
def test_is_about_length(tmp_path, options, expected):
    write(tmp_path / "a.wav", 1)
    with pytest.raises(Exception, match="audio") as caught:
        declared(tmp_path / "a.wav", 3).load_audio(**options)
    assert lhotse_audio.is_about_length(caught.value) is expected


def test_before_transforms():
    fields = declared("a.wav", 2, rate=4000).perturb_volume(2).to_dict()
    for rates in [(16000, 8000), (8000, 4000)]:
        kwargs = dict(zip(("source_sampling_rate", "target_sampling_rate"), rates, strict=True))
        fields["transforms"].append({"name": "Resample", "kwargs": kwargs})
    assert lhotse_audio.before_transforms(Recording.from_dict(fields).perturb_speed(2)) == (2, 16000)


def test_mirrored_samples():
    extractor, samples = Fbank(), np.float32(sound(0.1)[:, 0])
    mirrored = np.concatenate([samples, samples[::-1][: lhotse_audio.mirrored_samples(extractor)]])
    plain, padded, _ = extractor.extract_batch([*map(torch.from_numpy, (samples, mirrored)), torch.ones(9000)], 16000)
    alone = extractor.extract(samples, 16000)
    assert np.abs(padded[:10].numpy() - alone).max() < 1e-3 < np.abs(plain.numpy() - alone).max()

    class WithItsOwnBatches(Fbank):
        def extract_batch(self, samples, sampling_rate):
            return [self.extract(each, sampling_rate) for each in samples]

    assert lhotse_audio.mirrored_samples(WithItsOwnBatches()) == 0
