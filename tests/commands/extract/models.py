"""Small stand-ins for the models whose results go into custom fields."""

import dataclasses

import numpy as np
import torch
from lhotse import FeatureExtractor
from lhotse.features.base import register_extractor


@dataclasses.dataclass
class ModelConfig:
    """A plain dataclass, as recipes write them."""

    gives: str = "embeddings"
    seed: int = 0


@register_extractor
class Model(FeatureExtractor):
    """As in wav2vec2, a frame covers 400 samples and is 320 from the next, and each depends on all the audio."""

    name, config_type, frame_shift = "model", ModelConfig, 0.02

    def feature_dim(self, sampling_rate):
        raise NotImplementedError

    def extract(self, samples, sampling_rate):
        frames = np.lib.stride_tricks.sliding_window_view(np.asarray(samples)[0], 400)[::320]
        weights = np.random.default_rng(self.config.seed).normal(size=(400, 100))
        hidden = frames @ weights
        hidden = np.float32((hidden - hidden.mean(axis=0)) / (hidden.std() + 1e-9))
        tokens = np.int16(hidden[:, :8] * 100)
        return {
            "embeddings": hidden,
            "tensor": torch.from_numpy(hidden).bfloat16(),
            "halves": np.float16(hidden),
            "layers": np.stack([hidden, -hidden]),
            "tokens": tokens,
            "codebooks first": tokens.T,
            "units": np.int64(tokens[:, 0]),
            "vector": hidden.std(axis=0),
            "score": np.asarray(hidden.max()),
        }[self.config.gives]


def model(gives="embeddings", seed=0):
    return Model(ModelConfig(gives, seed))


class Changed(Model):
    """Gives what a function makes of the embeddings."""

    def __init__(self, change, frame_shift=0.02):
        super().__init__()
        self.change, self.frame_shift = change, frame_shift

    def extract(self, samples, sampling_rate):
        return self.change(super().extract(samples, sampling_rate))


class Padding(Model):
    """Pads a batch with zeros, which changes every frame of its shorter cuts."""

    def extract_batch(self, samples, sampling_rate, lengths):
        padded = torch.nn.utils.rnn.pad_sequence([each[0] for each in samples], batch_first=True)
        frames = [(each.shape[1] - 400) // 320 + 1 for each in samples]
        return [self.extract(row[None], sampling_rate)[:count] for row, count in zip(padded, frames, strict=True)]


def result_of(extractor, cut):
    result = extractor.extract(cut.load_audio(), cut.sampling_rate)
    return result.float().numpy() if torch.is_tensor(result) else result
