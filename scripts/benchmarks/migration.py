"""``lhotse-chunkstore migrate`` beside ``lhotse copy-feats``, as whole commands."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from lhotse import CutSet

from .corpus import many_files
from .harness import Bench, size_of, store, table, times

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


def measure(command: list[str], manifest: Path, keep: bool = False) -> tuple[float, float, int]:
    """Seconds, the largest process's peak RSS in MB, and bytes written."""
    out = manifest.with_name("out")
    program = str(Path(sys.executable).with_name(command[0]))
    paths = [str(manifest), str(manifest.with_name("out.jsonl")), str(out)]
    seconds, peak = subprocess.check_output([sys.executable, "-c", _MEASURE, program, *command[1:], *paths]).split()
    size = size_of(out)
    if not keep:
        shutil.rmtree(out)
        manifest.with_name("out.jsonl").unlink()
    return float(seconds), float(peak), size


def run(bench: Bench) -> None:
    arrays = bench.fbank()
    speech = np.concatenate(arrays)
    utterances(bench, arrays)
    long_matrix(bench, speech)
    rows = []
    for files in (10, 100, 1000):
        count = bench.scaled(1000)
        manifest = many_files(bench.folder / "many", "lilcom_hdf5", speech, files, count, 20)
        seconds, peak, _ = measure(_MIGRATE, manifest)
        theirs = measure(_COPY_FEATS, manifest)[1] if files <= 100 else "not run"
        rows.append(
            [
                f"{files * count:,} in {files:,} files",
                f"{seconds:.1f}",
                seconds / (files * count) * 1e6,
                peak,
                theirs,
            ]
        )
        shutil.rmtree(manifest.parent)
    header = ["cuts", "seconds", "microseconds a cut", "peak RSS, MB", "of `copy-feats`"]
    table("Scale: cuts of 0.2 s in `lilcom_hdf5`", header, rows)


def utterances(bench: Bench, arrays: list[np.ndarray]) -> None:
    rows, count = [], bench.scaled(4200)
    for backend in ("lilcom_hdf5", "chunked_lilcom_hdf5", "lilcom_chunky", "lilcom_files", "numpy_hdf5"):
        folder = bench.folder / backend
        # Rotated, or the writer would recognise the repeats and store each once.
        distinct = (np.roll(arrays[i % len(arrays)], i // len(arrays), axis=0) for i in range(count))
        cuts, size = store(folder, backend, distinct), size_of(folder)
        CutSet.from_cuts(cuts).to_file(folder / "cuts.jsonl")
        runs = [
            (measure(_COPY_FEATS, folder / "cuts.jsonl"), measure(_MIGRATE, folder / "cuts.jsonl")) for _ in range(3)
        ]
        theirs, ours = sorted(runs, key=lambda pair: pair[0][0] / pair[1][0])[1]
        again = [measure(_MIGRATE, folder / "cuts.jsonl", keep=True)[0] for _ in range(4)][1:]
        rows.append(
            [
                f"`{backend}`",
                f"{theirs[0]:.1f}",
                f"{ours[0]:.1f}",
                times(theirs[0] / ours[0]),
                f"{ours[2] / size:.3f}x",
                f"{sorted(again)[1]:.1f}",
            ]
        )
        shutil.rmtree(folder)
    table(
        f"{count:,} utterances, one job: seconds",
        ["source", "`copy-feats`", "`migrate`", "gain", "size", "run again"],
        rows,
    )


def long_matrix(bench: Bench, speech: np.ndarray) -> None:
    rows, matrix = [], np.resize(speech, (bench.scaled(3_600_000), 80))
    for backend in ("chunked_lilcom_hdf5", "numpy_hdf5"):
        folder = bench.folder / "long"
        CutSet.from_cuts(store(folder, backend, [matrix])).to_file(folder / "cuts.jsonl")
        seconds, peak, _ = measure(_MIGRATE, folder / "cuts.jsonl")
        rows.append([f"`{backend}`", f"{seconds:.1f}", peak])
        shutil.rmtree(folder)
    table(f"One matrix of {len(matrix) / 360_000:.3g} hours", ["source", "seconds", "peak RSS, MB"], rows)
