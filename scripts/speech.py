"""Audio for the demo and the examples: a folder of yours, or something like speech, made here."""

from pathlib import Path

import numpy as np
import soundfile
from lhotse import CutSet, MonoCut, Recording, SupervisionSegment

RATE = 16000


def synthesise(folder: Path, count: int, seconds: tuple[float, float], seed: int = 0) -> Path:
    """A buzz of wandering pitch and a hiss, through three moving resonances."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(count):
        frames = int(rng.uniform(*seconds) * RATE) // 256
        pitch = np.repeat(_wander(rng, frames, 90, 220, 30), 256)
        buzz = np.cumsum(pitch / RATE) % 1 - 0.5
        source = buzz * np.repeat(_wander(rng, frames, 0, 1, 10) ** 3, 256) + 0.02 * rng.normal(size=len(buzz))
        windows = np.lib.stride_tricks.sliding_window_view(source, 512)[::256] * np.hanning(512)
        hertz = np.fft.rfftfreq(512, 1 / RATE)
        peaks = (_wander(rng, len(windows), low, high, 8) for low, high in [(300, 900), (900, 2300), (2300, 3600)])
        shape = sum(1 / (1 + ((hertz - peak[:, None]) / 120) ** 2) for peak in peaks)
        shaped = np.fft.irfft(np.fft.rfft(windows) * (shape + 0.02))
        sound = (shaped[1:, :256] + shaped[:-1, 256:]).ravel()
        soundfile.write(folder / f"{folder.name}-{number:03}.flac", 0.5 * sound / np.abs(sound).max(), RATE)
    return folder


def _wander(rng: np.random.Generator, length: int, low: float, high: float, every: int) -> np.ndarray:
    knots = np.arange(0, length + every, every)
    return np.asarray(np.interp(np.arange(length), knots, rng.uniform(low, high, len(knots))))


def load_cuts(folder: Path, most: int | None = None) -> CutSet:
    """A cut for the first channel of each audio file, at 16 kHz."""
    cuts: list[MonoCut] = []
    for number, path in enumerate(sorted(folder.rglob("*"))):
        if len(cuts) != most and path.suffix.lower() in (".flac", ".wav", ".ogg", ".mp3"):
            cut = Recording.from_file(path, recording_id=f"{path.stem}-{number}").to_cut()
            cut = cut.to_mono()[0] if cut.num_channels > 1 else cut
            cut = cut if cut.sampling_rate == RATE else cut.resample(RATE)
            cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="HELLO WORLD")]
            cuts.append(cut)
    if not cuts:
        raise SystemExit(f"{folder}: no .flac, .wav, .ogg or .mp3 file is there. Name a folder of speech.")
    return CutSet.from_cuts(cuts)
