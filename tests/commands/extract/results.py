"""Checks on what an extraction wrote, and extractors to run it with."""

import dataclasses

import numpy as np
import torch
from lhotse import CutSet, Fbank, FeatureExtractor
from lhotse.utils import compute_num_frames

from ...support.data import FBANK_ERROR, assert_within_half_tick


def output(folder, name="out.jsonl"):
    return list(CutSet.from_file(folder / name))


def assert_extracted(cuts, folder, extractor=None, name="out.jsonl"):
    extractor = extractor or Fbank()
    slack = FBANK_ERROR if type(extractor) is Fbank else 0
    extracted = output(folder, name)
    assert [cut.id for cut in extracted] == [cut.id for cut in cuts]
    for old, new in zip(cuts, extracted, strict=True):
        assert_within_half_tick(new.load_features(), old.compute_features(extractor), slack=slack)


@dataclasses.dataclass
class ProbeConfig:
    device: str = "cpu"


class Probe(FeatureExtractor):
    """Each frame holds its gain, torch's threads, the size of its batch, and whether that is on the device "cpu:0"."""

    name = "probe"
    config_type = ProbeConfig
    frame_shift = 0.01

    def __init__(self, config=None, gain=1.0):
        super().__init__(config)
        self.gain = torch.tensor(gain)

    def feature_dim(self, sampling_rate):
        return 4

    def extract(self, samples, sampling_rate, batch=0):
        frames = compute_num_frames(samples.shape[-1] / sampling_rate, self.frame_shift, sampling_rate)
        row = [float(self.gain), torch.get_num_threads(), batch, batch and self.config.device == "cpu:0"]
        return np.tile(np.float32(row), (frames, 1))

    def extract_batch(self, samples, sampling_rate):
        assert not any(each.is_shared() for each in (*samples, self.gain))
        return [self.extract(each, sampling_rate, len(samples)) for each in samples]
