"""The steps of an extraction, each beside its peer in one process: Fbank, the coordinator, MP3, and the fallback."""

import random
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import lhotse
import numpy as np
import soundfile
from lhotse import CutSet, MonoCut, Recording
from lhotse.dataset import OnTheFlyFeatures

from lhotse_chunkstore import Fbank, PrecomputedWithFallback, export, extract, migrate

from . import kernels
from .harness import Bench, Trial, announce, batching, buckets, race
from .results import Result

_ROUNDS = 21
#: The rounds of the steps that take seconds.
_FEW_ROUNDS = 3
_MP3_SEGMENTS, _MP3_SEGMENT_SECONDS, _MP3_SECONDS_APART = 240, 4, 4.5


def fbank(bench: Bench) -> Result:
    announce("Fbank")
    audio = [cut.load_audio() for cut in bench.audio]
    theirs, ours = lhotse.Fbank(), Fbank()
    trials = {"Lhotse": _for_each(partial(theirs.extract, sampling_rate=16000), audio)}
    for kernel in kernels.available():
        if kernel != "lilcom":  # with no compiler it is Lhotse's
            trials[kernel] = kernels.using(kernel, _for_each(partial(ours.extract, sampling_rate=16000), audio))
    errors = np.concatenate([np.abs(ours.extract(each, 16000) - theirs.extract(each, 16000)) for each in audio])
    rounds = bench.scaled(_ROUNDS)
    return {"rounds": rounds, "microseconds": race(trials, rounds), "largest_error": float(errors.max())}


def fallback(bench: Bench, cuts: list[MonoCut]) -> Result:
    announce("the fallback")
    trials = {
        "OnTheFlyFeatures": batching(OnTheFlyFeatures(lhotse.Fbank()), buckets(cuts)),
        "OnTheFlyFeatures with our Fbank": batching(OnTheFlyFeatures(Fbank()), buckets(cuts)),
        "PrecomputedWithFallback": batching(PrecomputedWithFallback(), buckets(cuts)),
        "decoding": _for_each(_decode, [cut.recording.sources[0].source for cut in cuts]),
    }
    return race(trials, bench.scaled(_ROUNDS))


def coordinator(bench: Bench, manifest: Path, cuts: int) -> Result:
    """Microseconds of this process's processor time for each cut. That counts its threads, and not its workers."""
    announce("the coordinator")
    out = bench.folder / "coordinated"
    extracted = out / "cuts.jsonl.gz"
    options: dict[str, Any] = {"jobs": 2, "progress": False}
    steps: dict[str, Callable[[], object]] = {
        "extract": lambda: extract(manifest, extracted, out / "feats", **options),
        "extract, a second time": lambda: extract(manifest, extracted, out / "feats", **options),
        "Lhotse": lambda: CutSet.from_file(extracted).to_file(out / "copy.jsonl.gz"),
        "migrate": lambda: migrate(extracted, out / "migrated.jsonl.gz", out / "migrated", **options),
        "export": lambda: export(extracted, out / "exported.jsonl.gz", out / "exported", to="lilcom_chunky", **options),
    }
    seconds = _take_turns(steps, bench.scaled(_FEW_ROUNDS), time.process_time, out)
    return {name: spent / cuts * 1e6 for name, spent in seconds.items()}


def mp3(bench: Bench) -> Result:
    """Shuffled segments of one long MP3, on one job."""
    announce("segments of an MP3")
    segments = bench.scaled(_MP3_SEGMENTS)
    path, manifest, out = bench.folder / "long.mp3", bench.folder / "mp3.jsonl.gz", bench.folder / "from-mp3"
    speech = np.concatenate([cut.load_audio()[0] for cut in bench.audio])
    soundfile.write(path, np.resize(speech, round(segments * _MP3_SECONDS_APART * 16000)), 16000)
    whole = Recording.from_file(path).to_cut()
    cuts = [whole.truncate(offset=i * _MP3_SECONDS_APART, duration=_MP3_SEGMENT_SECONDS) for i in range(segments)]
    random.Random(0).shuffle(cuts)
    CutSet.from_cuts(cuts).to_file(manifest)
    steps: dict[str, Callable[[], object]] = {
        "extract": lambda: extract(manifest, out / "cuts.jsonl.gz", out / "feats", progress=False),
        "Lhotse": lambda: CutSet.from_file(manifest).compute_and_store_features(
            lhotse.Fbank(), out / "lhotse", storage_type=lhotse.LilcomChunkyWriter, progress_bar=False
        ),
        "decoding": lambda: _decode(path),
    }
    return {
        "segments": segments,
        "segment_seconds": _MP3_SEGMENT_SECONDS,
        "minutes": whole.duration / 60,
        "seconds": _take_turns(steps, bench.scaled(_FEW_ROUNDS), time.perf_counter, out),
    }


def _decode(path: str | Path) -> object:
    return soundfile.read(path, dtype="float32")


def _for_each(function: Callable[..., object], items: Sequence[object]) -> Trial:
    def trial() -> float:
        started = time.perf_counter()
        for item in items:
            function(item)
        return (time.perf_counter() - started) / len(items)

    return trial


def _take_turns(
    steps: dict[str, Callable[[], object]], rounds: int, clock: Callable[[], float], out: Path
) -> dict[str, float]:
    """Each step's median seconds. They write to ``out``, which is removed after each round."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            started = clock()
            step()
            times[name].append(clock() - started)
        shutil.rmtree(out)
    return {name: statistics.median(each) for name, each in times.items()}
