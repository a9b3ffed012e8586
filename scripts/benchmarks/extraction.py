"""``lhotse-chunkstore extract`` beside Lhotse's ``compute_and_store_features``, as whole programs on two jobs."""

import contextlib
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import soundfile
from lhotse import CutSet, MonoCut, Recording, SupervisionSegment

from .harness import Bench, announce, size_of
from .results import Result

#: What icefall's scripts do.
_LHOTSE_PROGRAM = """
import sys, torch
from lhotse import CutSet, Fbank, LilcomChunkyWriter
torch.set_num_threads(1)
torch.set_num_interop_threads(1)
cuts = CutSet.from_file(sys.argv[1])
cuts = cuts.compute_and_store_features(Fbank(), sys.argv[3], num_jobs=2, storage_type=LilcomChunkyWriter)
cuts.to_file(sys.argv[2])
"""
_LHOTSE = [sys.executable, "-c", _LHOTSE_PROGRAM]
_EXTRACT = [str(Path(sys.executable).with_name("lhotse-chunkstore")), "extract", "-j", "2"]
_PROGRAMS = {
    "lhotse": _LHOTSE,
    "extract": _EXTRACT,
    "extract --codec rice": [*_EXTRACT, "--codec", "rice"],
    "extract --batch-duration 100": [*_EXTRACT, "--batch-duration", "100"],
}
_SIX_HOURS = 6 * 3600
_SHORT_SECONDS = 0.2
#: Lhotse needs more memory with every cut, so it is spared larger corpora.
_MOST_CUTS_FOR_LHOTSE = 40_000
_SECONDS_BETWEEN_LOOKS = 0.1


class Cost(NamedTuple):
    seconds: float
    bytes_written: int
    #: Summed over the program's processes. They are 0 unless it was watched.
    peak_mb: float
    peak_descriptors: int


def run(bench: Bench) -> Result:
    cuts = distinct_speech(bench, bench.scaled(_SIX_HOURS))
    counts = (bench.scaled(count) for count in (4000, 40_000, 200_000, 1_000_000))
    return {
        "speech": whole_utterances(bench, cuts),
        "short_seconds": _SHORT_SECONDS,
        "many_cuts": [many_cuts(bench, cuts, count) for count in counts],
    }


def distinct_speech(bench: Bench, seconds: float) -> list[MonoCut]:
    """FLAC files. Each repeat is rotated, or our writer would recognise its features and store them once."""
    originals = [cut.load_audio()[0] for cut in bench.audio]
    cuts: list[MonoCut] = []
    while seconds > 0:
        repeat, original = divmod(len(cuts), len(originals))
        path = bench.folder / f"{len(cuts)}.flac"
        soundfile.write(path, np.roll(originals[original], 1001 * repeat), 16000)
        cuts.append(_labelled(Recording.from_file(path).to_cut()))
        seconds -= cuts[-1].duration
    return cuts


def whole_utterances(bench: Bench, cuts: list[MonoCut]) -> Result:
    announce(f"{len(cuts):,} utterances")
    manifest, rounds = bench.folder / "speech.jsonl.gz", bench.scaled(5)
    CutSet.from_cuts(cuts).to_file(manifest)
    turns = [{name: measure(program, manifest) for name, program in _PROGRAMS.items()} for _ in range(rounds)]
    programs = {
        name: {
            "seconds": statistics.median(turn[name].seconds for turn in turns),
            "bytes": turns[0][name].bytes_written,
        }
        for name in _PROGRAMS
    }
    return {"files": len(cuts), "hours": sum(cut.duration for cut in cuts) / 3600, "rounds": rounds, **programs}


def many_cuts(bench: Bench, long_cuts: list[MonoCut], count: int) -> Result:
    announce(f"{count:,} short cuts")
    manifest = bench.folder / "short.jsonl"
    each = -(-count // len(long_cuts))
    windows = (
        _labelled(cut.truncate(offset=round(float(start), 3), duration=_SHORT_SECONDS).with_id(f"{cut.id}-{number}"))
        for cut in long_cuts
        for number, start in enumerate(np.linspace(0, cut.duration - 2 * _SHORT_SECONDS, each))
    )
    with open(manifest, "w") as file:
        file.writelines(json.dumps(cut.to_dict()) + "\n" for cut in itertools.islice(windows, count))
    ours = measure(_EXTRACT, manifest, watch=True)
    theirs = measure(_LHOTSE, manifest, watch=True) if count <= bench.scaled(_MOST_CUTS_FOR_LHOTSE) else None
    return {"cuts": count, "extract": ours._asdict(), "lhotse": theirs and theirs._asdict()}


def measure(program: list[str], manifest: Path, watch: bool = False) -> Cost:
    out = manifest.with_name("out")
    out.mkdir()
    command = [*program, str(manifest), str(out / "cuts.jsonl.gz"), str(out / "feats")]
    peak_bytes = peak_descriptors = 0
    started = time.perf_counter()
    with open(out / "log", "w") as log, psutil.Popen(command, stdout=log, stderr=log) as process:
        while watch and process.poll() is None:
            with contextlib.suppress(psutil.Error):  # one has just ended
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
                peak_descriptors = max(peak_descriptors, sum(each.num_fds() for each in family))
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    seconds = time.perf_counter() - started
    if process.returncode:
        raise subprocess.SubprocessError((out / "log").read_text())
    cost = Cost(seconds, size_of(out / "feats"), peak_bytes / 1e6, peak_descriptors)
    shutil.rmtree(out)
    return cost


def _labelled(cut: MonoCut) -> MonoCut:
    cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="HELLO WORLD")]
    return cut
