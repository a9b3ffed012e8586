"""Size, error and speed beside the other backends, through ``cut.load_features()``.

Each quantity is timed in one race, which holds every entrant that any table compares on it.
"""

import functools
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from lhotse import CutSet, Mfcc, MfccConfig, MonoCut
from lhotse.dataset import PrecomputedFeatures
from lhotse.features.io import get_writer

from lhotse_chunkstore import migrate

from . import kernels
from .harness import (
    BATCH_SIZE,
    TEN_HOURS_OF_FRAMES,
    Bench,
    Trial,
    announce,
    batching,
    bits_per_value,
    buckets,
    forget_files,
    race,
    reading,
    store,
    windows,
)
from .results import Result

LILCOM = ["lilcom_chunky", "lilcom_files", "lilcom_hdf5", "chunked_lilcom_hdf5"]
LOSSY = ["chunkstore_rice", "chunkstore"]
BACKENDS = [*LOSSY, "chunkstore_lossless", *LILCOM, "numpy_files", "numpy_hdf5", "kaldiio"]
MAIN_PEERS = ["lilcom_chunky", "numpy_files"]
#: The rounds of a full run's races.
ROUNDS = {"read": 21, "write": 21, "write and close": 5, "long array": 101}
#: Each backend's cuts.
Stored = dict[str, list[MonoCut]]


def run(bench: Bench) -> Result:
    rounds = {name: bench.scaled(count) for name, count in ROUNDS.items()}
    arrays = bench.fbank()
    stored = {name: store(bench.folder / name, name, arrays) for name in BACKENDS}
    return {
        "rounds": rounds,
        "kernels": kernels.available(),
        "batch_size": BATCH_SIZE,
        "hook_microseconds": race({"hook": importing_the_hook(bench)}, rounds["read"])["hook"],
        "bits_per_value": {name: bits_per_value(bench.folder / name, arrays) for name in stored},
        "largest_error": {name: largest_error(cuts, arrays) for name, cuts in stored.items()},
        "microseconds": writes(bench, arrays, rounds) | reads(bench, stored, rounds["read"]),
        "batches": batches(stored, rounds["read"]),
        "other_features": other_features(bench, rounds["read"]),
        "long_array": long_array(bench, arrays, stored, rounds["long array"]),
        "two_cores": two_cores(stored["chunkstore"], rounds["read"]),
    }


def importing_the_hook(bench: Bench) -> Trial:
    """What a new Python process spends importing the hook that registers the backends."""
    command = [sys.executable, "-X", "importtime", "-c", "import _lhotse_chunkstore_hook"]
    # An installed module has cached bytecode, so this one gets it too, whatever the environment says.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bench.folder / "bytecode")}

    def trial() -> float:
        log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
        (microseconds,) = re.findall(r"(\d+) \| +_lhotse_chunkstore_hook$", log, re.MULTILINE)
        return int(microseconds) / 1e6

    return trial


def largest_error(cuts: list[MonoCut], arrays: list[np.ndarray]) -> float:
    return max(float(np.abs(cut.load_features() - array).max()) for cut, array in zip(cuts, arrays, strict=True))


def writing(folder: Path, backend: str, arrays: list[np.ndarray], with_close: bool = False) -> Trial:
    def trial() -> float:
        folder.mkdir()
        spent = 0.0
        with get_writer(backend)(folder / "feats") as writer:
            for i, array in enumerate(arrays):
                array, started = array.copy(), time.perf_counter()
                writer.write(f"{i:03}-utterance", array)
                spent += time.perf_counter() - started
            started = time.perf_counter()
        spent += (time.perf_counter() - started) * with_close
        shutil.rmtree(folder)
        return spent / len(arrays)

    return trial


def reading_cold(folder: Path, cuts: list[MonoCut]) -> Trial:
    """In shuffled order, with the files closed and dropped from the page cache."""

    def trial() -> float:
        forget_files(folder)
        return reading([cuts[i] for i in np.random.default_rng(0).permutation(len(cuts))])()

    return trial


def with_other_kernels(trials: dict[str, Trial]) -> dict[str, Trial]:
    """Enters the trials of our lossy backends again for each kernel but the one in use."""
    others = [kernel for kernel in kernels.available() if kernel != kernels.in_use()]
    return trials | {
        f"{name}, kernel {kernel}": kernels.using(kernel, trials[name]) for name in LOSSY for kernel in others
    }


def migrated(bench: Bench, backend: str, cuts: list[MonoCut]) -> list[MonoCut]:
    folder = bench.folder / f"from-{backend}"
    folder.mkdir()
    CutSet.from_cuts(cuts).to_file(folder / "in.jsonl")
    migrate(folder / "in.jsonl", folder / "out.jsonl", folder / "new", progress=False)
    return list(CutSet.from_file(folder / "out.jsonl"))


def writes(bench: Bench, arrays: list[np.ndarray], rounds: dict[str, int]) -> Result:
    announce("writes")
    scratch = bench.folder / "scratch"
    without_close = {name: writing(scratch, name, arrays) for name in BACKENDS}
    with_close = {name: writing(scratch, name, arrays, with_close=True) for name in BACKENDS}
    return {
        "write": race(with_other_kernels(without_close), rounds["write"]),
        "write and close": race(with_close, rounds["write and close"]),
    }


def reads(bench: Bench, stored: Stored, rounds: int) -> Result:
    announce("reads")
    whole = {name: reading(cuts) for name, cuts in stored.items()}
    whole |= {f"migrated from {name}": reading(migrated(bench, name, stored[name])) for name in LILCOM}
    races = {
        "whole read": with_other_kernels(whole),
        "2 s window": with_other_kernels({name: reading(windows(cuts)) for name, cuts in stored.items()}),
    }
    if hasattr(os, "posix_fadvise"):
        races["cold read"] = {name: reading_cold(bench.folder / name, cuts) for name, cuts in stored.items()}
    return {quantity: race(trials, rounds) for quantity, trials in races.items()}


def batches(stored: Stored, rounds: int) -> Result:
    announce("batches")
    return race({name: batching(PrecomputedFeatures(), buckets(cuts)) for name, cuts in stored.items()}, rounds)


def other_features(bench: Bench, rounds: int) -> Result:
    def with_silence(audio: np.ndarray) -> np.ndarray:
        return np.where(np.arange(audio.shape[1]) % 48000 < 16000, np.float32(0), audio)

    announce("other features")
    cases = {f"{bins} bins": functools.partial(bench.fbank, bins) for bins in (23, 40, 128)}
    cases["3 s utterances"] = functools.partial(bench.fbank, edit=lambda audio: audio[:, :48000])
    cases["1 s of digital silence in every 3 s"] = functools.partial(bench.fbank, edit=with_silence)
    mfcc = Mfcc(MfccConfig(num_filters=40, num_ceps=40))
    cases["40 MFCCs"] = functools.partial(bench.extract, mfcc)
    figures = {}
    for label, extract in cases.items():
        arrays, folder = extract(), bench.folder / label
        stored = {name: store(folder / name, name, arrays) for name in (*LOSSY, *MAIN_PEERS)}
        figures[label] = {
            "bits_per_value": {name: bits_per_value(folder / name, arrays) for name in stored},
            "whole read": race({name: reading(cuts) for name, cuts in stored.items()}, rounds),
        }
    return figures


def long_array(bench: Bench, arrays: list[np.ndarray], stored: Stored, rounds: int) -> Result:
    """Only the ratios are kept, since ``reads`` gives the time of an utterance's window."""
    announce("windows of a long array")
    matrix = np.resize(np.concatenate(arrays), (bench.scaled(TEN_HOURS_OF_FRAMES), 80))
    ratios = {}
    for name in LOSSY:
        (long,) = store(bench.folder / f"long-{name}", name, [matrix])
        short = stored[name]
        spent = race({"short": reading(windows(short)), "long": reading(windows([long] * len(short)))}, rounds)
        ratios[name] = spent["long"] / spent["short"]
    return {"hours": long.duration / 3600, "window_time_ratio": ratios}


def _read_ten_times(cuts: list[MonoCut]) -> None:
    reading(cuts * 10)()


def two_cores(cuts: list[MonoCut], rounds: int) -> Result:
    """The throughput of two readers, against one. Processes share no GIL, so they show what a second core is worth."""

    def trial(pool: Executor, count: int) -> float:
        started = time.perf_counter()
        list(pool.map(_read_ten_times, [cuts] * count))
        return (time.perf_counter() - started) / (count * 10 * len(cuts))

    announce("two cores")
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) as threads, ProcessPoolExecutor(2, spawn, spawn.Barrier(2).wait) as processes:
        trial(processes, 2)  # both processes start, and import Lhotse
        pools = {"threads": threads, "processes": processes}
        trials = {(name, n): functools.partial(trial, pool, n) for name, pool in pools.items() for n in (1, 2)}
        spent = race(trials, rounds)
    return {name: spent[name, 1] / spent[name, 2] for name in pools}
