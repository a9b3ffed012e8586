"""Lhotse manifests for tests."""

import numpy as np
import soundfile
from lhotse import CutSet, Features, MonoCut, Recording, SupervisionSegment
from lhotse.features.io import get_writer

from .data import logmel


def recordings(folder, count, seconds=(1.0, 2.0), rate=16000, seed=0):
    """Noise under a moving envelope, with a tone."""
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(count):
        time = np.arange(int(rng.uniform(*seconds) * rate)) / rate
        sound = rng.normal(size=len(time)) * (1.05 + np.sin(time * rng.uniform(5, 20)))
        path = folder / f"rec-{seed}-{i}.wav"
        soundfile.write(path, (sound + 3 * np.sin(time * rng.uniform(800, 5000))) / 20, rate)
        yield Recording.from_file(path)


def audio_cuts(folder, count, **options):
    cuts = [recording.to_cut() for recording in recordings(folder, count, **options)]
    for cut in cuts:
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0.1, cut.duration - 0.1, text="A B")]
    return CutSet.from_cuts(cuts)


def feature_cut(name, array, writer):
    """A cut with features and no audio. Lilcom overwrites what it is given, so it gets a copy."""
    frames, bins = array.shape[:2]
    key = writer.write(name, array.copy())
    features = Features(
        "kaldi-fbank",
        frames,
        bins,
        0.01,
        16000,
        0,
        frames / 100,
        writer.name,
        writer.storage_path,
        key,
        name,
        0,
    )
    return MonoCut(name, 0, frames / 100, 0, features=features)


def feature_cuts(path, storage_type, lengths, bins=80, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with get_writer(storage_type)(path) as writer:
        return CutSet.from_cuts(
            feature_cut(f"{path.name}-{i}", logmel(frames, bins, seed + i), writer) for i, frames in enumerate(lengths)
        )
