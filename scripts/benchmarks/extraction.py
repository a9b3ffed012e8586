"""``lhotse-chunkstore extract`` beside Lhotse's ``compute_and_store_features``, as whole programs on two jobs."""

import contextlib
import gzip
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

from . import extraction_steps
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
#: The limit: it reads the same samples with libsndfile, as Lhotse would, and does nothing with them.
_DECODING_PROGRAM = """
import gzip, itertools, json, multiprocessing, sys, soundfile
def decode(file):
    path, spans = file
    with soundfile.SoundFile(path) as audio:
        for start, duration in spans:
            audio.seek(round(start * 16000))
            audio.read(round(duration * 16000), dtype="float32")
cuts = map(json.loads, gzip.open(sys.argv[1]))
by_file = itertools.groupby(cuts, lambda cut: cut["recording"]["sources"][0]["source"])
files = ((path, [(cut["start"], cut["duration"]) for cut in group]) for path, group in by_file)
with multiprocessing.get_context("fork").Pool(2) as pool:
    list(pool.imap(decode, files, 32))
"""
_LHOTSE = [sys.executable, "-c", _LHOTSE_PROGRAM]
_EXTRACT = [str(Path(sys.executable).with_name("lhotse-chunkstore")), "extract", "-j", "2"]
_PROGRAMS = {
    "lhotse": _LHOTSE,
    "extract": _EXTRACT,
    "decoding": [sys.executable, "-c", _DECODING_PROGRAM],
    "importing": [sys.executable, "-c", "import lhotse"],
}
_OTHER_OPTIONS = {
    "extract --codec rice": [*_EXTRACT, "--codec", "rice"],
    "extract --batch-duration 100": [*_EXTRACT, "--batch-duration", "100"],
}
_TWELVE_HOURS = 12 * 3600
_SHORT_SECONDS, _SHORT_CUTS = 0.2, 20_000
_ROUNDS = 3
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
    cuts = distinct_speech(bench, bench.scaled(_TWELVE_HOURS))
    utterances, short_cuts = bench.folder / "speech.jsonl.gz", bench.scaled(_SHORT_CUTS)
    CutSet.from_cuts(cuts).to_file(utterances)
    windows = short_windows(bench, cuts, short_cuts)
    counts = (bench.scaled(count) for count in (4000, 40_000, 200_000, 1_000_000))
    return {
        "rounds": bench.scaled(_ROUNDS),
        "files": len(cuts),
        "hours": sum(cut.duration for cut in cuts) / 3600,
        "short_seconds": _SHORT_SECONDS,
        "short_cuts": short_cuts,
        "speech": take_turns(bench, _PROGRAMS | _OTHER_OPTIONS, utterances),
        "short": take_turns(bench, _PROGRAMS, windows),
        "fbank": extraction_steps.fbank(bench),
        "fallback": extraction_steps.fallback(bench, cuts[: len(bench.audio)]),
        "mp3": extraction_steps.mp3(bench),
        "coordinator": extraction_steps.coordinator(bench, windows, short_cuts),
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


def short_windows(bench: Bench, long_cuts: list[MonoCut], count: int) -> Path:
    """A manifest of so many windows, spread evenly over each of the long cuts that it takes."""
    manifest = bench.folder / f"short-{count}.jsonl.gz"
    each = -(-count // len(long_cuts))
    windows = (
        _labelled(cut.truncate(offset=round(float(start), 3), duration=_SHORT_SECONDS).with_id(f"{cut.id}-{number}"))
        for cut in long_cuts
        for number, start in enumerate(np.linspace(0, cut.duration - 2 * _SHORT_SECONDS, each))
    )
    with gzip.open(manifest, "wt") as file:
        file.writelines(json.dumps(cut.to_dict()) + "\n" for cut in itertools.islice(windows, count))
    return manifest


def take_turns(bench: Bench, programs: dict[str, list[str]], manifest: Path) -> Result:
    announce(manifest.name)
    rounds = range(bench.scaled(_ROUNDS))
    turns = [{name: measure(program, manifest) for name, program in programs.items()} for _ in rounds]
    return {
        name: {
            "seconds": statistics.median(turn[name].seconds for turn in turns),
            "bytes": turns[0][name].bytes_written,
        }
        for name in programs
    }


def many_cuts(bench: Bench, long_cuts: list[MonoCut], count: int) -> Result:
    announce(f"{count:,} short cuts")
    manifest = short_windows(bench, long_cuts, count)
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
