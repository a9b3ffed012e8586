"""What the benchmarks share: storing features, timing peers side by side, and printing tables."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from lhotse import CutSet, Fbank, FbankConfig, Features, MonoCut
from lhotse.features.io import get_writer

from lhotse_chunkstore.codec.engine import kernel_name

_Key = TypeVar("_Key")
BASELINE = "lilcom_chunky"


@dataclass
class Bench:
    audio: CutSet
    folder: Path
    scale: float = 1
    charts: Path | None = None

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def fbank(self, bins: int = 80, edit: Callable[[np.ndarray], np.ndarray] = lambda audio: audio) -> list[np.ndarray]:
        extractor = Fbank(FbankConfig(num_filters=bins))
        return [extractor.extract(edit(cut.load_audio()), 16000) for cut in self.audio]


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    models = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = f"{models[0].split(': ')[1]}, {len(models)} cores" if models else platform.machine()
    packages = ", ".join(f"{name} {version(name)}" for name in ("lhotse", "lilcom", "numpy", "h5py", "torch"))
    return f"{processor}; kernel {kernel_name()}; Python {platform.python_version()}, {packages}"


def as_cut(name: str, shape: Sequence[int], writer: Any, key: str) -> MonoCut:
    seconds = shape[0] / 100
    storage = writer.name, writer.storage_path, key
    features = Features("kaldi-fbank", *shape, 0.01, 16000, 0, seconds, *storage, recording_id=name, channels=0)
    return MonoCut(name, 0, seconds, 0, features=features)


def store(folder: Path, backend: str, arrays: Iterable[np.ndarray]) -> list[MonoCut]:
    """Lilcom overwrites what it is given, so every backend gets a copy."""
    folder.mkdir(parents=True, exist_ok=True)
    with get_writer(backend)(folder / "feats") as writer:
        return [
            as_cut(f"{folder.name}-{i}", array.shape, writer, writer.write(f"{i:03}-utterance", array.copy()))
            for i, array in enumerate(arrays)
        ]


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def windows(cuts: Iterable[MonoCut], seed: int = 0) -> list[MonoCut]:
    """Two seconds of each cut, from a random place."""
    rng = np.random.default_rng(seed)
    long = (cut for cut in cuts if cut.duration > 2)
    return [cut.truncate(offset=round(rng.uniform(0, cut.duration - 2.01), 2), duration=2) for cut in long]


def reading(cuts: Sequence[Any]) -> Callable[[], float]:
    """A trial that gives the seconds for one ``load_features()``."""

    def trial() -> float:
        started = time.perf_counter()
        for cut in cuts:
            cut.load_features()
        return (time.perf_counter() - started) / len(cuts)

    return trial


def race(trials: Mapping[_Key, Callable[[], float]], rounds: int) -> dict[_Key, float]:
    """Each trial's median, in microseconds. They take turns, so a slow spell of the machine hits all alike.

    Each turn is run twice and the second is counted, so no trial starts with another's processor caches.
    """
    times: dict[_Key, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            trial()
            times[name].append(trial())
    return {name: statistics.median(each) * 1e6 for name, each in times.items()}


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [
        list(header),
        *([f"{each:,.0f}" if isinstance(each, float) else str(each) for each in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for row in cells:
        print(
            "| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |",
            flush=True,
        )


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"
