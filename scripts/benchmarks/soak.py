"""Persistent DataLoader workers read 1,000 files of features or of tokens, epoch after epoch, from a lazy manifest."""

import functools
import json
import multiprocessing
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from lhotse import CutSet, Fbank, MonoCut, load_manifest_lazy
from lhotse.dataset import OnTheFlyFeatures, SimpleCutSampler
from lhotse.dataset.collation import collate_custom_field as lhotses_collate
from lhotse.workarounds import Hdf5MemoryIssueFix
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lhotse_chunkstore import PrecomputedWithFallback, collate_custom_field

from .corpus import many_files
from .fields import FIELD, tokens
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


class Loader(NamedTuple):
    """One way to read one backend."""

    backend: str
    #: Whether it reads through our strategy or our ``collate_custom_field``, and not as Lhotse does.
    our_strategy: bool = False
    #: The batches after which every HDF5 file is closed, or 0.
    close_every: int = 0
    #: The custom field that it collates, or "" if it loads features.
    field: str = ""


LOADERS = {
    "chunkstore": Loader("chunkstore"),
    "lilcom_hdf5, through our strategy": Loader("lilcom_hdf5", our_strategy=True),
    "lilcom_hdf5": Loader("lilcom_hdf5"),
    # K2SpeechRecognitionDataset does that. Other datasets do not.
    "lilcom_hdf5, closed every 100 batches": Loader("lilcom_hdf5", close_every=100),
    "numpy_hdf5 field, through our function": Loader("numpy_hdf5", our_strategy=True, field=FIELD),
    "numpy_hdf5 field, through Lhotse's": Loader("numpy_hdf5", field=FIELD),
}


class Reads(Dataset[tuple[int, int, float, int]]):
    """Loads each cut, and reports on the worker that did."""

    def __init__(self, loader: Loader) -> None:
        self.load_batch: Callable[[CutSet], object] | None = None
        if loader.field:
            collate = collate_custom_field if loader.our_strategy else lhotses_collate
            self.load_batch = functools.partial(collate, field=loader.field, pad_value=0)
        elif loader.our_strategy:
            self.load_batch = PrecomputedWithFallback(strict=True)
        self.hdf5_fix = Hdf5MemoryIssueFix(loader.close_every) if loader.close_every else None

    def __getitem__(self, cuts: CutSet) -> tuple[int, int, float, int]:
        if self.hdf5_fix:
            self.hdf5_fix.update()
        if self.load_batch:
            self.load_batch(cuts)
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
    codes = tokens(np.random.default_rng(0), len(speech))
    for name, loader in LOADERS.items():
        announce(name)
        backend, values = loader.backend, codes if loader.field else speech
        manifest = many_files(bench.folder / backend, backend, values, FILES, cuts_per_file, 50, loader.field)
        workers = read_epochs(manifest, Reads(loader))
        shutil.rmtree(manifest.parent)
        reads = max(samples[-1].reads for samples in workers)
        loaders[name] = loader._asdict() | {"workers": [summarise(samples, reads // EPOCHS) for samples in workers]}
    return {
        "files": FILES,
        "epochs": EPOCHS,
        "batch_size": BATCH_SIZE,
        "reads": reads,
        "loaders": loaders,
        "many_threads": threads,
        "random_speeds": random_speeds(bench),
    }
