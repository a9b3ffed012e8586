"""``lhotse-chunkstore migrate`` beside ``lhotse copy-feats``, as whole commands."""

import shutil
import statistics
import subprocess
import sys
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
_COPY_FEATS = ["lhotse", "copy-feats", "-t", "lilcom_chunky", "-j", "1"]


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
        "many_cuts": [many_cuts(bench, speech, files) for files in (10, 100, 1000)],
    }


def measure(command: list[str], manifest: Path, keep: bool = False) -> Cost:
    """With ``keep``, the output stays for the next command to find."""
    out = manifest.with_name("out")
    program = str(Path(sys.executable).with_name(command[0]))
    paths = [str(manifest), str(manifest.with_name("out.jsonl")), str(out)]
    seconds, peak = subprocess.check_output([sys.executable, "-c", _MEASURE, program, *command[1:], *paths]).split()
    size = size_of(out)
    if not keep:
        shutil.rmtree(out)
        manifest.with_name("out.jsonl").unlink()
    return Cost(float(seconds), float(peak), size)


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
        measure(_MIGRATE, manifest, keep=True)
        second_runs = [measure(_MIGRATE, manifest, keep=True).seconds for _ in range(rounds)]
        sources[backend] = {
            "copy_feats_seconds": theirs.seconds,
            "migrate_seconds": ours.seconds,
            "second_run_seconds": statistics.median(second_runs),
            "source_bytes": source_bytes,
            "migrated_bytes": ours.bytes_written,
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
