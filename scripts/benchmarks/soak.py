"""Persistent DataLoader workers read 1,000 feature files, epoch after epoch, from a lazy manifest."""

import json
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from lhotse import CutSet, Fbank, MonoCut, load_manifest_lazy
from lhotse.dataset import OnTheFlyFeatures, SimpleCutSampler
from lhotse.workarounds import Hdf5MemoryIssueFix
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lhotse_chunkstore import PrecomputedWithFallback

from .corpus import many_files
from .harness import Bench, announce
from .results import Result

WORKERS, EPOCHS, FILES, BATCH_SIZE = 2, 11, 1000, 500
#: A worker's curve is saved as this many stretches or so, which keeps the result small.
_STRETCHES = 50


class Sample(NamedTuple):
    """A worker's state after one batch."""

    reads: int  # by all the workers, so far
    megabytes: float
    descriptors: int


class Reads(Dataset[tuple[int, int, float, int]]):
    """Loads each cut, and reports on the worker that did."""

    def __init__(self, reset_interval: int, our_strategy: bool) -> None:
        self.strategy = PrecomputedWithFallback(strict=True) if our_strategy else None
        self.hdf5_fix = Hdf5MemoryIssueFix(reset_interval) if reset_interval else None

    def __getitem__(self, cuts: CutSet) -> tuple[int, int, float, int]:
        if self.hdf5_fix:
            self.hdf5_fix.update()
        if self.strategy:
            self.strategy(cuts)
        else:
            for cut in cuts:
                cut.load_features()
        worker, process = get_worker_info(), psutil.Process()
        return worker.id if worker else 0, len(cuts), process.memory_full_info().uss / 1e6, process.num_fds()


def read_epochs(manifest: Path, reads_of_a_batch: Reads) -> list[list[Sample]]:
    sampler = SimpleCutSampler(load_manifest_lazy(manifest), max_cuts=BATCH_SIZE, shuffle=True)
    # Spawned, so that a worker's memory is its own from the start.
    options = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = DataLoader(reads_of_a_batch, sampler=sampler, batch_size=None, **options)  # type: ignore[arg-type]
    samples: list[list[Sample]] = [[] for _ in range(WORKERS)]
    reads = 0
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for worker, count, memory, descriptors in loader:
            reads += count
            samples[worker].append(Sample(reads, memory, descriptors))
    return samples


def summarise(samples: list[Sample], reads_per_epoch: int) -> Result:
    later = [sample for sample in samples if sample.reads >= reads_per_epoch]
    return {
        "first_batch_mb": samples[0].megabytes,
        "one_epoch_mb": later[0].megabytes,
        "later_peak_mb": max(sample.megabytes for sample in later),
        "peak_descriptors": max(sample.descriptors for sample in samples),
        "curve": curve(samples),
    }


def curve(samples: list[Sample]) -> Result:
    """Enough samples to draw: the two ends, and each stretch's extremes of memory and of descriptors."""
    kept, length = {samples[0], samples[-1]}, max(1, len(samples) // _STRETCHES)
    for start in range(0, len(samples), length):
        stretch = samples[start : start + length]
        for extreme in (min, max):
            kept.add(extreme(stretch, key=lambda sample: sample.megabytes))
            kept.add(extreme(stretch, key=lambda sample: sample.descriptors))
    reads, megabytes, descriptors = zip(*sorted(kept), strict=True)
    return {"reads": reads, "megabytes": [round(each, 1) for each in megabytes], "descriptors": descriptors}


def many_threads(bench: Bench, speech: np.ndarray) -> Result:
    announce("many threads on many archives")
    manifest = many_files(bench.folder / "threads", "chunkstore", speech, bench.scaled(2000), arrays=1, frames=300)
    program = Path(__file__).with_name("many_threads.py")
    figures: Result = json.loads(subprocess.check_output([sys.executable, program, manifest]))
    return figures


def _growth_over_speeds(cut: MonoCut, factors: list[float], our_strategy: bool) -> float:
    """In MB, from after the first factor."""
    strategy, megabytes = (PrecomputedWithFallback if our_strategy else OnTheFlyFeatures)(Fbank()), []
    for factor in factors:
        strategy(CutSet.from_cuts([cut.perturb_speed(factor)]))
        megabytes.append(psutil.Process().memory_full_info().uss / 1e6)
    return float(max(megabytes) - megabytes[0])


def random_speeds(bench: Bench) -> Result:
    announce("random speed factors")
    cut = next(iter(bench.audio)).truncate(duration=2)
    factors = (np.random.default_rng(0).permutation(np.arange(890, 1110))[: bench.scaled(220)] / 1000).tolist()
    growth = {}
    for name in ("ours", "Lhotse"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            growth[name] = process.submit(_growth_over_speeds, cut, factors, name == "ours").result()
    return {"factors": len(factors), "growth_mb": growth}


def run(bench: Bench) -> Result:
    speech, cuts_per_file = np.concatenate(bench.fbank()), bench.scaled(100)
    threads, loaders = many_threads(bench, speech), {}
    # K2SpeechRecognitionDataset closes every HDF5 file after each 100 batches. Other datasets do not.
    for backend, close_every, our_strategy in [
        ("chunkstore", 0, False),
        ("lilcom_hdf5", 0, True),
        ("lilcom_hdf5", 0, False),
        ("lilcom_hdf5", 100, False),
    ]:
        name = backend + (f", closed every {close_every} batches" if close_every else "")
        name += ", through our strategy" if our_strategy else ""
        announce(name)
        manifest = many_files(bench.folder / backend, backend, speech, FILES, cuts_per_file, frames=50)
        workers = read_epochs(manifest, Reads(close_every, our_strategy))
        shutil.rmtree(manifest.parent)
        reads = max(samples[-1].reads for samples in workers)
        loaders[name] = {
            "backend": backend,
            "close_every": close_every,
            "our_strategy": our_strategy,
            "workers": [summarise(samples, reads // EPOCHS) for samples in workers],
        }
    return {
        "files": FILES,
        "epochs": EPOCHS,
        "batch_size": BATCH_SIZE,
        "reads": reads,
        "loaders": loaders,
        "many_threads": threads,
        "random_speeds": random_speeds(bench),
    }
