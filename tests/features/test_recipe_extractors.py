"""Extractors as recipes write them, which keep less of Lhotse's contract than its own do."""

import dataclasses
import pathlib

import numpy as np
import pytest
from lhotse import CutSet, FeatureExtractor
from lhotse.features.base import register_extractor
from lhotse.utils import compute_num_frames

from lhotse_chunkstore import ExtractionError, FeaturesUnavailableError, PrecomputedWithFallback, extract
from lhotse_chunkstore.features.settings import ExtractorSettings

from ..support.audio import write


@dataclasses.dataclass
class Section:
    gain: float = 1.0


@dataclasses.dataclass
class Config:
    width: int = 8
    section: Section = dataclasses.field(default_factory=Section)
    strides: tuple = (1, 2)
    checkpoint: pathlib.Path = pathlib.Path("a.pt")


@register_extractor
class SideBySide(FeatureExtractor):
    """Its ``feature_dim`` is that of one channel, and its batches require ``lengths``."""

    name, config_type, frame_shift = "side-by-side", Config, 0.01

    def feature_dim(self, sampling_rate):
        return self.config.width

    def extract(self, samples, sampling_rate):
        frames = compute_num_frames(samples.shape[-1] / sampling_rate, self.frame_shift, sampling_rate)
        channels = [each[: frames * 160].reshape(frames, 160)[:, : self.config.width] for each in np.asarray(samples)]
        return np.hstack(channels) * np.float32(self.config.section.gain)

    def extract_batch(self, samples, sampling_rate, lengths):
        return [self.extract(each, sampling_rate) for each in samples]


@register_extractor
class TakesNoConfig(SideBySide):
    """Its argument is not a config, and ``feature_dim`` is not even near."""

    name = "takes-no-config"

    def __init__(self, channels=1):
        assert channels in (1, 2)
        super().__init__(Config(width=5))

    def feature_dim(self, sampling_rate):
        return 1024


@pytest.fixture
def run(tmp_path):
    def run(cuts, name="out", **options):
        extract(CutSet.from_cuts(cuts), tmp_path / f"{name}.jsonl", tmp_path / name, progress=False, **options)
        return list(CutSet.from_file(tmp_path / f"{name}.jsonl"))

    return run


def recordings(folder, channels):
    return [write(folder / f"{n}.wav", 2, channels=channels, seed=n).to_cut().with_id(f"c{n}") for n in range(3)]


def test_a_plain_config_comes_back_from_its_settings():
    config = Config(3, Section(2.0), (4, 5), pathlib.Path("b.pt"))
    for each in (config, Config()):
        assert ExtractorSettings.of(SideBySide(each)).build(16000).config == each


@pytest.mark.parametrize(("name", "extractor"), [("SideBySide", SideBySide()), ("takes-no-config", TakesNoConfig())])
@pytest.mark.parametrize("channels", [1, 2])
def test_it_extracts_loads_falls_back_and_repairs(tmp_path, run, caplog, name, extractor, channels):
    audio = recordings(tmp_path, channels)
    expected = np.stack([extractor.extract(cut.load_audio(), 16000) for cut in audio])
    cuts = run(audio, extractor=name, batch_duration=60)
    for strategy in (PrecomputedWithFallback(), PrecomputedWithFallback(extractor)):
        assert np.array_equal(strategy(cuts)[0], expected)
    assert not caplog.messages

    assert np.array_equal(PrecomputedWithFallback(extractor)(audio)[0], expected)
    assert np.array_equal(PrecomputedWithFallback()([*cuts[:2], audio[2]])[0], expected)
    repaired = run([*cuts[:2], audio[2]], "repaired", missing_only=True)
    assert np.array_equal(repaired[2].load_features(), expected[2])


def test_padding_gets_the_real_width(tmp_path, run):
    (cut,) = run([recordings(tmp_path, 1)[0].pad(3)], extractor=TakesNoConfig(), mix_eagerly=False)
    assert cut.load_features().shape == (300, 5) and cut.tracks[1].cut.num_features == 5


def test_another_width_is_still_refused_at_the_first_batch(tmp_path, run):
    cuts = run(recordings(tmp_path, 2), extractor=SideBySide())
    with pytest.raises(FeaturesUnavailableError, match="width 16.*width 6"):
        PrecomputedWithFallback(SideBySide(Config(width=3)))(cuts)


def test_settings_for_a_class_that_takes_none_are_refused(tmp_path, run):
    (tmp_path / "settings.yaml").write_text("feature_type: takes-no-config\nwidth: 3\n")
    with pytest.raises(ExtractionError, match="takes no config"):
        run(recordings(tmp_path, 1), extractor=tmp_path / "settings.yaml")
