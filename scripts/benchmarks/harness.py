"""What the benchmarks share: storing features, and timing peers side by side."""

import datetime
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from lhotse import CutSet, Fbank, FbankConfig, Features, MonoCut
from lhotse.features.io import close_cached_file_handles, get_writer

from lhotse_chunkstore import close_handles

from . import kernels
from .results import Result

_Key = TypeVar("_Key")
_Edit = Callable[[np.ndarray], np.ndarray]
#: Does some work, and returns the seconds that one item of it took.
Trial = Callable[[], float]
TEN_HOURS_OF_FRAMES = 3_600_000
BATCH_SIZE = 14


@dataclass
class Bench:
    audio: CutSet
    folder: Path
    scale: float = 1

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def extract(self, extractor: Any, edit: _Edit = np.asarray) -> list[np.ndarray]:
        return [extractor.extract(edit(cut.load_audio()), 16000) for cut in self.audio]

    def fbank(self, bins: int = 80, edit: _Edit = np.asarray) -> list[np.ndarray]:
        return self.extract(Fbank(FbankConfig(num_filters=bins)), edit)

    def conditions(self) -> Result:
        """What every result records beside its figures."""
        packages = ("lhotse-chunkstore", "lhotse", "lilcom", "numpy", "h5py", "torch")
        return {
            "date": datetime.date.today().isoformat(),
            "scale": self.scale,
            "processor": _processor(),
            "cores": os.cpu_count(),
            "system": f"{platform.system()} {platform.release().split('-')[0]}",
            "kernel": kernels.in_use(),
            "versions": {"Python": platform.python_version()} | {name: version(name) for name in packages},
            "utterances": len(self.audio),
            "mean_seconds": statistics.fmean(cut.duration for cut in self.audio),
        }


def _processor() -> str:
    """A virtual machine often hides the processor's full name, so this gives its family and model numbers too."""
    info = Path("/proc/cpuinfo")
    lines = [line.partition(":") for line in info.read_text().splitlines()] if info.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in lines}
    if not fields.keys() >= {"model name", "cpu family", "model"}:
        return platform.machine()
    name = fields["model name"].replace("(R)", "").replace("(TM)", "")
    return f"{name} (family {fields['cpu family']}, model {fields['model']})"


def announce(step: str) -> None:
    print(f"Measuring {step} ...", file=sys.stderr, flush=True)


def as_cut(name: str, shape: Sequence[int], writer: Any, key: str) -> MonoCut:
    seconds = shape[0] / 100
    storage = writer.name, writer.storage_path, key
    features = Features("kaldi-fbank", *shape, 0.01, 16000, 0, seconds, *storage, recording_id=name, channels=0)
    return MonoCut(name, 0, seconds, 0, features=features)


def store(folder: Path, backend: str | type, arrays: Iterable[np.ndarray]) -> list[MonoCut]:
    """``backend`` is a storage type or a writer's class. Lilcom overwrites what it is given, so each gets a copy."""
    folder.mkdir(parents=True, exist_ok=True)
    with (get_writer(backend) if isinstance(backend, str) else backend)(folder / "feats") as writer:
        return [
            as_cut(f"{folder.name}-{i}", array.shape, writer, writer.write(f"{i:03}-utterance", array.copy()))
            for i, array in enumerate(arrays)
        ]


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def bits_per_value(folder: Path, arrays: Iterable[np.ndarray]) -> float:
    return size_of(folder) * 8 / sum(array.size for array in arrays)


def windows(cuts: Iterable[MonoCut], seed: int = 0) -> list[MonoCut]:
    """Two seconds of each cut, from a random offset."""
    rng = np.random.default_rng(seed)
    long = (cut for cut in cuts if cut.duration > 2)
    return [cut.truncate(offset=round(rng.uniform(0, cut.duration - 2.01), 2), duration=2) for cut in long]


def reading(cuts: Sequence[Any]) -> Trial:
    """A trial that gives the seconds for one ``load_features()``."""

    def trial() -> float:
        started = time.perf_counter()
        for cut in cuts:
            cut.load_features()
        return (time.perf_counter() - started) / len(cuts)

    return trial


def buckets(cuts: Iterable[Any]) -> list[CutSet]:
    """Batches of cuts of similar length."""
    ordered = sorted(cuts, key=lambda cut: cut.duration)
    return [CutSet.from_cuts(ordered[i : i + BATCH_SIZE]) for i in range(0, len(ordered), BATCH_SIZE)]


def batching(strategy: Any, batches: Sequence[CutSet]) -> Trial:
    """A trial that gives the seconds for each cut."""
    count = sum(map(len, batches))

    def trial() -> float:
        started = time.perf_counter()
        for batch in batches:
            strategy(batch)
        return (time.perf_counter() - started) / count

    return trial


def forget_files(folder: Path) -> None:
    """Closes the folder's files, and drops them from the page cache."""
    close_cached_file_handles()
    close_handles()
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def race(trials: Mapping[_Key, Trial], rounds: int) -> dict[_Key, float]:
    """Each trial's median, in microseconds. They take turns, so a slow spell of the machine hits all alike.

    Each turn is run twice and the second is counted, so no trial starts with another's processor caches.
    """
    times: dict[_Key, list[float]] = {name: [] for name in trials}
    for _ in range(rounds):
        for name, trial in trials.items():
            trial()
            times[name].append(trial())
    return {name: statistics.median(each) * 1e6 for name, each in times.items()}
