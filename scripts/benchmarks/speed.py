"""Size, error and speed beside the other backends, through ``cut.load_features()``."""

import functools
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import CutSet, MonoCut
from lhotse.dataset import PrecomputedFeatures
from lhotse.features.io import close_cached_file_handles, get_writer

from lhotse_chunkstore import PrecomputedWithFallback, close_handles, migrate
from lhotse_chunkstore.codec import engine

from . import charts
from .harness import BASELINE, Bench, race, reading, size_of, store, table, times, windows

LILCOM = [BASELINE, "lilcom_files", "lilcom_hdf5", "chunked_lilcom_hdf5"]
BACKENDS = ["chunkstore", "chunkstore_lossless", *LILCOM, "numpy_files", "numpy_hdf5", "kaldiio"]
Stored = dict[str, list[MonoCut]]


def run(bench: Bench) -> None:
    arrays = bench.fbank()
    stored = {name: store(bench.folder / name, name, arrays) for name in BACKENDS}
    compare_backends(bench, arrays, stored)
    batches(bench, stored)
    other_features(bench)
    ten_hours(bench, arrays, stored["chunkstore"])
    migrated(bench, stored)
    threads(bench, stored["chunkstore"])
    kernels(bench, arrays, stored)


def writing(folder: Path, backend: str, arrays: list[np.ndarray], with_close: bool = False) -> Callable[[], float]:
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


def reading_cold(folder: Path, cuts: list[MonoCut]) -> Callable[[], float]:
    """In shuffled order, with the files closed and dropped from the page cache."""

    def trial() -> float:
        close_cached_file_handles()
        close_handles()
        for path in filter(Path.is_file, folder.rglob("*")):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return reading([cuts[i] for i in np.random.default_rng(0).permutation(len(cuts))])()

    return trial if hasattr(os, "posix_fadvise") else lambda: float("nan")


def batching(strategy: Any, cuts: list[Any]) -> Callable[[], float]:
    ordered = sorted(cuts, key=lambda cut: cut.duration)
    buckets = [CutSet.from_cuts(ordered[i : i + 14]) for i in range(0, len(ordered), 14)]

    def trial() -> float:
        started = time.perf_counter()
        for bucket in buckets:
            strategy(bucket)
        return (time.perf_counter() - started) / len(cuts)

    return trial


def compare_backends(bench: Bench, arrays: list[np.ndarray], stored: Stored) -> None:
    rounds, scratch = bench.scaled(21), bench.folder / "scratch"
    bits = {name: size_of(bench.folder / name) * 8 / sum(each.size for each in arrays) for name in stored}
    error = {
        name: max(np.abs(cut.load_features() - array).max() for cut, array in zip(cuts, arrays, strict=True))
        for name, cuts in stored.items()
    }
    columns = {
        "write": race({name: writing(scratch, name, arrays) for name in stored}, bench.scaled(11)),
        "with close": race({name: writing(scratch, name, arrays, True) for name in stored}, bench.scaled(5)),
        "whole read": race({name: reading(cuts) for name, cuts in stored.items()}, rounds),
        "2 s window": race({name: reading(windows(cuts)) for name, cuts in stored.items()}, rounds),
        "batch": race({name: batching(PrecomputedFeatures(), cuts) for name, cuts in stored.items()}, rounds),
        "cold read": race({name: reading_cold(bench.folder / name, cuts) for name, cuts in stored.items()}, rounds),
    }
    rows: list[list[object]] = [
        [f"`{name}`", f"{bits[name]:.2f}", f"{error[name]:.3g}", *(each[name] for each in columns.values())]
        for name in stored
    ]
    ratios = [times(each[BASELINE] / each["chunkstore"]) for each in columns.values()]
    rows.append([f"`chunkstore` against `{BASELINE}`", f"{bits['chunkstore'] / bits[BASELINE]:.3f}x", "", *ratios])
    table("Microseconds an utterance", ["backend", "bits a value", "largest error", *columns], rows)
    if bench.charts:
        charts.size_against_time(bench.charts / "size-against-time.png", bits, columns["whole read"])


def batches(bench: Bench, stored: Stored) -> None:
    def half_mixed(cuts: list[MonoCut]) -> list[Any]:
        longest = max(cuts, key=lambda cut: cut.duration)
        return [
            cut.mix(longest.truncate(duration=cut.duration), snr=15) if i % 2 else cut for i, cut in enumerate(cuts)
        ]

    entrants = {
        f"`PrecomputedFeatures` on `{BASELINE}`": (PrecomputedFeatures(), BASELINE),
        "on `numpy_files`": (PrecomputedFeatures(), "numpy_files"),
        "`PrecomputedWithFallback` on `chunkstore`": (PrecomputedWithFallback(), "chunkstore"),
        "with 2 threads": (PrecomputedWithFallback(num_workers=2), "chunkstore"),
    }
    rows = []
    for label, mixed in [("plain", False), ("half mixed with noise", True)]:
        trials = {
            name: batching(strategy, half_mixed(stored[backend]) if mixed else stored[backend])
            for name, (strategy, backend) in entrants.items()
        }
        spent = list(race(trials, bench.scaled(21)).values())
        rows.append([label, *spent, times(spent[0] / spent[2])])
    table("Batches: microseconds a cut", ["batch", *entrants, "one thread's gain"], rows)


def other_features(bench: Bench) -> None:
    def with_silence(audio: np.ndarray) -> np.ndarray:
        return np.where(np.arange(audio.shape[1]) % 48000 < 16000, np.float32(0), audio)

    cases = {f"{bins} bins": functools.partial(bench.fbank, bins) for bins in (23, 40, 128)}
    cases["3 s utterances"] = functools.partial(bench.fbank, edit=lambda audio: audio[:, :48000])
    cases["1 s of digital silence in every 3"] = functools.partial(bench.fbank, edit=with_silence)
    rows = []
    for label, extract in cases.items():
        arrays, names = extract(), (BASELINE, "numpy_files", "chunkstore")
        spent = race(
            {name: reading(store(bench.folder / label / name, name, arrays)) for name in names},
            bench.scaled(21),
        )
        rows.append([label, *spent.values(), times(spent[BASELINE] / spent["chunkstore"])])
    table(
        "Other features: microseconds a whole read",
        ["features", *(f"`{name}`" for name in names), "gain"],
        rows,
    )


def ten_hours(bench: Bench, arrays: list[np.ndarray], short: list[MonoCut]) -> None:
    (long,) = store(
        bench.folder / "long",
        "chunkstore",
        [np.resize(np.concatenate(arrays), (bench.scaled(3_600_000), 80))],
    )
    spent = race({"short": reading(windows(short)), "long": reading(windows([long] * len(short)))}, bench.scaled(101))
    header = ["of an utterance", f"of {long.duration / 3600:.3g} hours", "ratio"]
    table("A 2 s window: microseconds", header, [[*spent.values(), times(spent["long"] / spent["short"])]])


def migrated(bench: Bench, stored: Stored) -> None:
    rows = []
    for name in LILCOM:
        folder = bench.folder / f"from-{name}"
        folder.mkdir()
        CutSet.from_cuts(stored[name]).to_file(folder / "in.jsonl")
        migrate(folder / "in.jsonl", folder / "out.jsonl", folder / "new", progress=False)
        copies = list(CutSet.from_file(folder / "out.jsonl"))
        spent = race({"source": reading(stored[name]), "copy": reading(copies)}, bench.scaled(21))
        size = size_of(folder / "new") / size_of(bench.folder / name)
        rows.append([f"`{name}`", *spent.values(), times(spent["source"] / spent["copy"]), f"{size:.3f}x"])
    table(
        "Chunks that migration copied: microseconds a whole read",
        ["source", "before", "after", "gain", "size"],
        rows,
    )


def _read_ten_times(cuts: list[MonoCut]) -> None:
    reading(cuts * 10)()


def threads(bench: Bench, cuts: list[MonoCut]) -> None:
    """Processes share no GIL, so they show what the machine's second core is worth."""

    def trial(pool: Executor, count: int) -> float:
        started = time.perf_counter()
        list(pool.map(_read_ten_times, [cuts] * count))
        return (time.perf_counter() - started) / (count * 10 * len(cuts))

    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) as shared, ProcessPoolExecutor(2, spawn, spawn.Barrier(2).wait) as apart:
        trial(apart, 2)  # both processes start, and import Lhotse
        pools = {"threads": shared, "processes": apart}
        trials = {(name, n): functools.partial(trial, pool, n) for name, pool in pools.items() for n in (1, 2)}
        spent = race(trials, bench.scaled(21))
    rows = [[name, spent[name, 1], spent[name, 2], times(spent[name, 1] / spent[name, 2])] for name in pools]
    table("Two cores: microseconds a whole read", ["readers", "one", "two", "throughput"], rows)


def kernels(bench: Bench, arrays: list[np.ndarray], stored: Stored) -> None:
    def under(kernel: str, trial: Callable[[], float]) -> float:
        engine.use_kernel(chosen if kernel in stored else kernel)
        return trial()

    chosen, columns = engine.kernel_name(), []
    entrants = dict.fromkeys(engine.available_kernels(), "chunkstore") | {
        name: name for name in (BASELINE, "numpy_files")
    }
    makers: list[Callable[[str], Callable[[], float]]] = [
        lambda backend: writing(bench.folder / "scratch", backend, arrays),
        lambda backend: reading(stored[backend]),
        lambda backend: reading(windows(stored[backend])),
    ]
    for make in makers:
        trials = {name: functools.partial(under, name, make(backend)) for name, backend in entrants.items()}
        columns.append(race(trials, bench.scaled(11)))
    rows = [[f"`{name}`", *(column[name] for column in columns)] for name in entrants]
    table("Kernels, and two peers: microseconds", ["kernel", "write", "whole read", "2 s window"], rows)
