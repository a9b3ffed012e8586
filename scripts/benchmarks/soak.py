"""Persistent DataLoader workers read 1,000 feature files, epoch after epoch, from a lazy manifest."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
from lhotse import CutSet, load_manifest_lazy
from lhotse.dataset import SimpleCutSampler
from lhotse.workarounds import Hdf5MemoryIssueFix
from torch.utils.data import DataLoader, Dataset, get_worker_info

from . import charts
from .corpus import many_files
from .harness import Bench, table

WORKERS, EPOCHS = 2, 11

_THREADS = """
import json, resource, sys, threading, psutil
from lhotse_chunkstore import Archive
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
features = [json.loads(line)["features"] for line in open(sys.argv[1])]
places = [(each["storage_path"], each["storage_key"]) for each in features]
expected, right = Archive(places[0][0]).read(places[0][1]), []
def read(turn):
    order = places[turn * 250:] + places[:turn * 250]
    right.append(all((Archive(path).read(key) == expected).all() for path, key in order))
before = psutil.Process().memory_info().rss
threads = [threading.Thread(target=read, args=[turn]) for turn in range(8)]
[each.start() for each in threads], [each.join() for each in threads]
print(sum(right) == 8, round((psutil.Process().memory_info().rss - before) / 1e6, 1), psutil.Process().num_fds())
"""


class Reads(Dataset[tuple[int, int, float, int]]):
    """Loads each cut, and reports on the worker that did."""

    def __init__(self, reset_interval: int) -> None:
        self.hdf5_fix = Hdf5MemoryIssueFix(reset_interval) if reset_interval else None

    def __getitem__(self, cuts: CutSet) -> tuple[int, int, float, int]:
        if self.hdf5_fix:
            self.hdf5_fix.update()
        for cut in cuts:
            cut.load_features()
        worker, process = get_worker_info(), psutil.Process()
        return worker.id if worker else 0, len(cuts), process.memory_full_info().uss / 1e6, process.num_fds()


def read_epochs(manifest: Path, reset_interval: int) -> list[list[tuple[float, float, float]]]:
    sampler = SimpleCutSampler(load_manifest_lazy(manifest), max_cuts=500, shuffle=True)
    # Spawned, so that a worker's memory is its own from the start.
    options = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = DataLoader(Reads(reset_interval), sampler=sampler, batch_size=None, **options)  # type: ignore[arg-type]
    samples: list[list[tuple[float, float, float]]] = [[] for _ in range(WORKERS)]
    reads = 0
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for worker, count, memory, descriptors in loader:
            reads += count
            samples[worker].append((reads, memory, descriptors))
    return samples


def run(bench: Bench) -> None:
    speech, series, rows = np.concatenate(bench.fbank()), {}, []
    manifest = many_files(bench.folder / "threads", "chunkstore", speech, 2000, 1, 300)
    row = subprocess.check_output([sys.executable, "-c", _THREADS, str(manifest)], text=True).split()
    table("2,000 archives, 8 threads, `ulimit -n 256`", ["values right", "RSS growth, MB", "descriptors"], [row])

    # K2SpeechRecognitionDataset closes every HDF5 file after each 100 batches. Other datasets do not.
    for backend, reset_interval in [("chunkstore", 0), ("lilcom_hdf5", 0), ("lilcom_hdf5", 100)]:
        name = backend + (f", closed every {reset_interval} batches" if reset_interval else "")
        manifest = many_files(bench.folder / backend, backend, speech, 1000, bench.scaled(100), 50)
        series[name] = workers = read_epochs(manifest, reset_interval)
        shutil.rmtree(manifest.parent)
        total = max(samples[-1][0] for samples in workers)
        for number, samples in enumerate(workers):
            warm = next(each for each in samples if each[0] >= total / EPOCHS)
            growth = max(each[1] for each in samples if each[0] >= warm[0]) - warm[1]
            peak_descriptors = max(each[2] for each in samples)
            rows.append([name, number, samples[0][1], warm[1], f"{growth:.1f}", peak_descriptors])
    header = [
        "backend",
        "worker",
        "MB at the first batch",
        "after one epoch",
        "growth after that",
        "descriptors",
    ]
    table(f"{total:,} reads in {EPOCHS} epochs: private memory", header, rows)
    if bench.charts:
        charts.soak(bench.charts / "soak.png", series)
