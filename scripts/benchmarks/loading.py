"""What a trainer waits for: batches from each input strategy and dataset, a whole loader, and slow storage.

An entrant is named "STRATEGY, BACKEND" or "DATASET, BACKEND".
"""

import contextlib
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lhotse.dataset
from lhotse import CutSet, MonoCut, SupervisionSegment, load_manifest_lazy
from lhotse.cut import MixedCut
from lhotse.dataset import CutMix, DynamicBucketingSampler, PrecomputedFeatures, SpecAugment
from lhotse.utils import fastcopy
from torch.utils.data import DataLoader

from lhotse_chunkstore import K2SpeechRecognitionDataset, PrecomputedWithFallback

from .harness import BATCH_SIZE, Bench, Trial, announce, batching, buckets, forget_files, race, store, windows
from .results import Result

STRATEGIES: dict[str, Callable[[], Any]] = {
    "Lhotse": PrecomputedFeatures,
    "ours": PrecomputedWithFallback,
    "ours with 2 threads": lambda: PrecomputedWithFallback(num_workers=2),
}
DATASETS: dict[str, Callable[..., Any]] = {
    "Lhotse": lhotse.dataset.K2SpeechRecognitionDataset,
    "Lhotse with our strategy": lambda **options: DATASETS["Lhotse"](
        input_strategy=PrecomputedWithFallback(), **options
    ),
    "ours": K2SpeechRecognitionDataset,
}
OLD_BACKENDS = ["lilcom_chunky", "lilcom_files", "lilcom_hdf5", "numpy_files"]
BACKENDS = ["chunkstore_rice", "chunkstore", *OLD_BACKENDS]
BATCH_ENTRANTS = [
    *((strategy, backend) for backend in OLD_BACKENDS for strategy in ("Lhotse", "ours")),
    ("ours", "chunkstore"),
    ("ours", "chunkstore_rice"),
    ("ours with 2 threads", "chunkstore_rice"),
]
DATASET_ENTRANTS = [
    ("Lhotse", "lilcom_chunky"),
    ("Lhotse with our strategy", "lilcom_chunky"),
    ("ours", "lilcom_chunky"),
    ("ours", "chunkstore"),
    ("ours", "chunkstore_rice"),
]
SLOW_ENTRANTS = [("Lhotse", "chunkstore_rice"), ("ours", "chunkstore_rice"), ("ours", "lilcom_chunky")]
ROUNDS = {"batches": 21, "loader": 7, "slow storage": 5}
#: As in icefall's recipes, whose noise is cut into windows of this length.
NOISE_SECONDS, WORKERS, BATCH_SECONDS = 10, 2, 200
#: The sampler needs a cut for each, also in a rough run.
BUCKETS = 5
#: The speech is stored this many times for a loader's epoch, and for windows that lie far apart.
COPIES = 20
#: Each batch goes through CutMix this many times, so that near half of the cuts are mixed.
MIXINGS = 5
WINDOWS, LATENCY_SECONDS = 64, 0.05


def run(bench: Bench) -> Result:
    rounds = {name: bench.scaled(count) for name, count in ROUNDS.items()}
    arrays = bench.fbank()
    stored = {name: store(bench.folder / name, name, arrays) for name in BACKENDS}
    corpus = {
        name: store(bench.folder / f"corpus-{name}", name, arrays * max(BUCKETS, bench.scaled(COPIES)))
        for name in dict.fromkeys(backend for _, backend in DATASET_ENTRANTS)
    }
    mixed = [cut for batch in mixed_buckets(stored["chunkstore"]) for cut in batch]
    return {
        "rounds": rounds,
        "batch_size": BATCH_SIZE,
        "mixed_cuts": [sum(isinstance(cut, MixedCut) for cut in mixed), len(mixed)],
        "batches": batches(bench, stored, rounds["batches"]),
        "dataset": datasets(stored, rounds["batches"]),
        "loader": whole_loader(bench, corpus, stored, rounds["loader"]),
        "slow_storage": slow_storage(corpus, rounds["slow storage"]),
    }


def cut_mix(cuts: list[MonoCut]) -> CutMix:
    """With the same seed, each backend gets the same mixes."""
    noise = CutSet.from_cuts(cut.truncate(duration=min(cut.duration, NOISE_SECONDS)) for cut in cuts)
    return CutMix(noise, p=0.5, snr=(10, 20), preserve_id=True)


def mixed_buckets(cuts: list[MonoCut]) -> list[CutSet]:
    return list(map(cut_mix(cuts), buckets(cuts) * MIXINGS))


def cold(folder: Path, trial: Trial) -> Trial:
    def cold_trial() -> float:
        forget_files(folder)
        return trial()

    return cold_trial


def batches(bench: Bench, stored: dict[str, list[MonoCut]], rounds: int) -> Result:
    announce("batches")
    races: dict[str, dict[str, Trial]] = {"plain": {}, "CutMix": {}, "cold": {}}
    for strategy, backend in BATCH_ENTRANTS:
        name, cuts = f"{strategy}, {backend}", stored[backend]
        races["plain"][name] = batching(STRATEGIES[strategy](), buckets(cuts))
        races["CutMix"][name] = batching(STRATEGIES[strategy](), mixed_buckets(cuts))
        races["cold"][name] = cold(bench.folder / backend, races["plain"][name])
    if not hasattr(os, "posix_fadvise"):
        del races["cold"]
    return {kind: race(trials, rounds) for kind, trials in races.items()}


def icefalls_dataset(name: str, noise: list[MonoCut]) -> Any:
    augment = SpecAugment(time_warp_factor=80, num_frame_masks=10, features_mask_size=27, frames_mask_size=100)
    return DATASETS[name](cut_transforms=[cut_mix(noise)], input_transforms=[augment], return_cuts=True)


def supervised(cuts: list[MonoCut]) -> list[MonoCut]:
    return [fastcopy(cut, supervisions=[SupervisionSegment(cut.id, cut.id, 0, cut.duration, text="A")]) for cut in cuts]


def datasets(stored: dict[str, list[MonoCut]], rounds: int) -> Result:
    announce("datasets")
    trials = {
        f"{name}, {backend}": batching(
            icefalls_dataset(name, stored[backend]).__getitem__, buckets(supervised(stored[backend])) * MIXINGS
        )
        for name, backend in DATASET_ENTRANTS
    }
    return race(trials, rounds)


def loading_an_epoch(manifest: Path, dataset: Any) -> Trial:
    sampler = DynamicBucketingSampler(
        load_manifest_lazy(manifest), max_duration=BATCH_SECONDS, num_buckets=BUCKETS, shuffle=True
    )
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=WORKERS, persistent_workers=True)

    def trial() -> float:
        started = time.perf_counter()
        cuts = sum(len(batch["inputs"]) for batch in loader)
        return (time.perf_counter() - started) / cuts

    return trial


def whole_loader(
    bench: Bench, corpus: dict[str, list[MonoCut]], noise: dict[str, list[MonoCut]], rounds: int
) -> Result:
    announce("a whole loader")
    for backend, cuts in corpus.items():
        CutSet.from_cuts(supervised(cuts)).to_file(bench.folder / f"{backend}.jsonl.gz")
    trials = {
        f"{name}, {backend}": loading_an_epoch(
            bench.folder / f"{backend}.jsonl.gz", icefalls_dataset(name, noise[backend])
        )
        for name, backend in DATASET_ENTRANTS
    }
    return {
        "workers": WORKERS,
        "batch_seconds": BATCH_SECONDS,
        "cuts": len(cuts),
        "cuts_per_second": {name: 1e6 / spent for name, spent in race(trials, rounds).items()},
    }


@contextlib.contextmanager
def served_slowly(cuts: list[MonoCut]) -> Iterator[CutSet]:
    """The cuts, which share one file, with its URL. The server is another process, so it shares no GIL."""
    file = Path(cuts[0].features.storage_path)
    command = [sys.executable, Path(__file__).with_name("slow_server.py"), file.parent, str(LATENCY_SECONDS)]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            url = f"http://127.0.0.1:{int(server.stdout.readline())}/{file.name}"
            yield CutSet.from_cuts(fastcopy(cut, features=fastcopy(cut.features, storage_path=url)) for cut in cuts)
        finally:
            server.terminate()


def slow_storage(corpus: dict[str, list[MonoCut]], rounds: int) -> Result:
    announce("slow storage")
    trials = {}
    with contextlib.ExitStack() as servers:
        for strategy, backend in SLOW_ENTRANTS:
            candidates = windows(corpus[backend])
            cuts = random.Random(0).sample(candidates, min(WINDOWS, len(candidates)))
            batch = servers.enter_context(served_slowly(cuts))
            trials[f"{strategy}, {backend}"] = batching(STRATEGIES[strategy](), [batch])
        seconds = {name: spent * len(cuts) / 1e6 for name, spent in race(trials, rounds).items()}
    return {"windows": len(cuts), "latency_seconds": LATENCY_SECONDS, "seconds": seconds}
