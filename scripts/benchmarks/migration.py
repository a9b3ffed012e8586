"""``lhotse-chunkstore migrate`` beside ``lhotse copy-feats``, as whole commands."""

import gzip
import shutil
import statistics
import subprocess
import sys
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from lhotse import CutSet

from .corpus import many_files
from .harness import TEN_HOURS_OF_FRAMES, Bench, announce, size_of, store
from .results import Result

#: A child's peak memory starts at its parent's, so a small process runs the command and reports.
_MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - started, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024))
"""
_MIGRATE = ["lhotse-chunkstore", "migrate", "--quiet"]
_TO_RICE = ["--recompress", "--codec", "rice"]
_COPY_FEATS = ["lhotse", "copy-feats", "-t", "lilcom_chunky", "-j", "1"]
_CUTS_PER_SPLIT = 20
_SPLIT_CUT_FRAMES = 1000
#: A shell loop starts a command for each manifest, so this many show what it costs.
_LOOPED_SPLITS = 20


class Cost(NamedTuple):
    seconds: float
    peak_mb: float  # the resident memory of the command's largest process
    bytes_written: int


def run(bench: Bench) -> Result:
    arrays = bench.fbank()
    speech = np.concatenate(arrays)
    return {
        "whole_utterances": whole_utterances(bench, arrays),
        "long_matrix": long_matrix(bench, speech),
        "folder": folder_of_manifests(bench, speech),
        "trimming": trimming(bench, speech),
        "many_cuts": [many_cuts(bench, speech, files) for files in (10, 100, 1000)],
    }


def timed(command: list[str], *paths: Path) -> tuple[float, float]:
    """Its seconds and its peak in MB."""
    program = str(Path(sys.executable).with_name(command[0]))
    seconds, peak = subprocess.check_output([sys.executable, "-c", _MEASURE, program, *command[1:], *paths]).split()
    return float(seconds), float(peak)


def measure(command: list[str], manifest: Path, keep: bool = False) -> Cost:
    """With ``keep``, the output stays for the next command to find."""
    out = manifest.with_name("out")
    seconds, peak = timed(command, manifest, manifest.with_name("out.jsonl"), out)
    size = size_of(out)
    if not keep:
        shutil.rmtree(out)
        manifest.with_name("out.jsonl").unlink()
    return Cost(seconds, peak, size)


def whole_utterances(bench: Bench, arrays: list[np.ndarray]) -> Result:
    count, rounds, sources = bench.scaled(4200), bench.scaled(3), {}
    for backend in ("lilcom_hdf5", "chunked_lilcom_hdf5", "lilcom_chunky", "lilcom_files", "numpy_hdf5"):
        announce(f"{count:,} utterances from {backend}")
        folder = bench.folder / backend
        manifest = folder / "cuts.jsonl"
        # Rotated, or the writer would recognise the repeats and store each once.
        distinct = (np.roll(arrays[i % len(arrays)], i // len(arrays), axis=0) for i in range(count))
        cuts = store(folder, backend, distinct)
        source_bytes = size_of(folder)
        CutSet.from_cuts(cuts).to_file(manifest)

        pairs = [(measure(_COPY_FEATS, manifest), measure(_MIGRATE, manifest)) for _ in range(rounds)]
        pairs.sort(key=lambda pair: pair[0].seconds / pair[1].seconds)
        theirs, ours = pairs[rounds // 2]
        shrunk = measure([*_MIGRATE, *_TO_RICE], manifest)
        measure(_MIGRATE, manifest, keep=True)
        second_runs = [measure(_MIGRATE, manifest, keep=True).seconds for _ in range(rounds)]
        sources[backend] = {
            "copy_feats_seconds": theirs.seconds,
            "migrate_seconds": ours.seconds,
            "second_run_seconds": statistics.median(second_runs),
            "source_bytes": source_bytes,
            "migrated_bytes": ours.bytes_written,
            "rice_seconds": shrunk.seconds,
            "rice_bytes": shrunk.bytes_written,
        }
        shutil.rmtree(folder)
    return {"count": count, "rounds": rounds, "sources": sources}


def long_matrix(bench: Bench, speech: np.ndarray) -> Result:
    announce("one long matrix")
    matrix, sources = np.resize(speech, (bench.scaled(TEN_HOURS_OF_FRAMES), 80)), {}
    for backend in ("chunked_lilcom_hdf5", "numpy_hdf5"):
        folder = bench.folder / "long"
        (cut,) = store(folder, backend, [matrix])
        CutSet.from_cuts([cut]).to_file(folder / "cuts.jsonl")
        cost = measure(_MIGRATE, folder / "cuts.jsonl")
        sources[backend] = {"seconds": cost.seconds, "peak_mb": cost.peak_mb}
        shutil.rmtree(folder)
    return {"hours": cut.duration / 3600, "sources": sources}


def folder_of_manifests(bench: Bench, speech: np.ndarray) -> Result:
    """A manifest for each HDF5 file, and one more that repeats them all."""
    files, old, new = bench.scaled(1000), bench.folder / "fbank", bench.folder / "fbank_new"
    announce(f"a folder of {files:,} manifests")
    combined = many_files(old, "lilcom_hdf5", speech, files, _CUTS_PER_SPLIT, frames=_SPLIT_CUT_FRAMES)
    with open(combined) as lines:
        for number in range(files):
            with gzip.open(old / f"cuts-{number:04}.jsonl.gz", "wt") as split:
                split.writelines(islice(lines, _CUTS_PER_SPLIT))

    runs = {}
    for jobs in (1, 2):
        shutil.rmtree(new, ignore_errors=True)
        runs[f"migrate -j {jobs}"] = timed([*_MIGRATE, "-j", str(jobs)], old, new)
    runs["migrate -j 2, a second time"] = timed([*_MIGRATE, "-j", "2"], old, new)
    sizes = {"source_bytes": size_of(old), "migrated_bytes": size_of(new)}
    runs["verify -j 2"] = timed(["lhotse-chunkstore", "verify", "-q", "-j", "2"], old)
    runs["info"] = timed(["lhotse-chunkstore", "info", "-q"], old)
    export = ["lhotse-chunkstore", "export", "-q", "--to", "lilcom_hdf5", "-j", "2"]
    runs["export --to lilcom_hdf5 -j 2"] = timed(export, new, bench.folder / "back")

    splits, loop, loops = sorted(old.glob("cuts-*"))[:_LOOPED_SPLITS], bench.folder / "loop", {}
    for name, command in (("migrate", _MIGRATE), ("copy-feats", _COPY_FEATS)):
        (loop / name).mkdir(parents=True)
        turns = (timed(command, each, loop / name / each.name, loop / name / each.stem) for each in splits)
        loops[name] = statistics.fmean(seconds for seconds, _ in turns)
    for folder in (old, new, loop, bench.folder / "back"):
        shutil.rmtree(folder)
    return {
        "files": files,
        "cuts_per_file": _CUTS_PER_SPLIT,
        "cut_seconds": _SPLIT_CUT_FRAMES / 100,
        "runs": {name: {"seconds": seconds, "peak_mb": peak} for name, (seconds, peak) in runs.items()},
        "looped_splits": len(splits),
        "seconds_per_split": loops,
        **sizes,
    }


def trimming(bench: Bench, speech: np.ndarray) -> Result:
    """Each recording has two cuts, at random places, which use a tenth of it."""
    announce("trimming")
    rng, count, sources = np.random.default_rng(0), bench.scaled(100), {}
    for backend in ("chunked_lilcom_hdf5", "lilcom_chunky", "lilcom_hdf5", "numpy_hdf5"):
        folder = bench.folder / "recordings"
        recordings = store(folder, backend, (np.roll(speech, -517 * i, axis=0)[:9000] for i in range(count)))
        source_bytes = size_of(folder)
        CutSet.from_cuts(
            cut.truncate(offset=round(half * 45 + rng.uniform(0, 40), 3), duration=4.5)
            for cut in recordings
            for half in (0, 1)
        ).to_file(folder / "cuts.jsonl")
        options = {"exact": [], "rice": _TO_RICE}
        sources[backend] = {
            name: measure([*_MIGRATE, "--trim", *more], folder / "cuts.jsonl").bytes_written / source_bytes
            for name, more in options.items()
        }
        shutil.rmtree(folder)
    return {"recordings": count, "sources": sources}


def many_cuts(bench: Bench, speech: np.ndarray, files: int) -> Result:
    cuts_per_file = bench.scaled(1000)
    announce(f"{files * cuts_per_file:,} short cuts")
    manifest = many_files(bench.folder / "many", "lilcom_hdf5", speech, files, cuts_per_file, frames=20)
    cost = measure(_MIGRATE, manifest)
    # copy-feats needs more memory with every cut, so it is spared the largest corpus.
    their_peak = measure(_COPY_FEATS, manifest).peak_mb if files <= 100 else None
    shutil.rmtree(manifest.parent)
    return {
        "cuts": files * cuts_per_file,
        "files": files,
        "seconds": cost.seconds,
        "peak_mb": cost.peak_mb,
        "copy_feats_peak_mb": their_peak,
    }
