"""Batches of a custom field, through Lhotse's ``collate_custom_field`` and through ours.

An entrant is named "FUNCTION, BACKEND". The speech gives only the lengths: the values are synthetic.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from lhotse import MonoCut
from lhotse.dataset.collation import collate_custom_field as lhotses
from lhotse.features.io import get_writer

from lhotse_chunkstore import collate_custom_field

from .harness import BATCH_SIZE, Bench, announce, batching, bits_per_value, buckets, race
from .results import Result

FIELD, ROUNDS = "values", 15
FUNCTIONS = {"Lhotse": lhotses, "ours": collate_custom_field}
WIDTH, LARGE_CHANNELS, CODEBOOKS, CODES = 768, 8, 8, 1024


def embeddings(rng: np.random.Generator, frames: int) -> np.ndarray:
    """Gaussian, with a few large channels. No frame resembles the one before, so a codec can predict nothing."""
    channels = np.random.default_rng(0)
    scales = channels.lognormal(0, 0.3, WIDTH)
    scales[channels.choice(WIDTH, LARGE_CHANNELS, replace=False)] *= 20
    return (rng.normal(channels.normal(0, 0.5, WIDTH), 1, (frames, WIDTH)) * scales).astype(np.float32)


def tokens(rng: np.random.Generator, frames: int, dtype: type = np.int16) -> np.ndarray:
    """Every code is as likely as any other, so they cannot be compressed."""
    return rng.integers(0, CODES, (frames, CODEBOOKS)).astype(dtype)


class Kind(NamedTuple):
    make: Callable[[np.random.Generator, int], np.ndarray]
    frames_per_second: int
    #: Ours, beside ``numpy_hdf5``. Each stores integers in the same way.
    backends: list[str]


KINDS = {
    "embeddings": Kind(embeddings, 50, ["chunkstore_rice", "chunkstore", "chunkstore_lossless"]),
    "int16 tokens": Kind(tokens, 75, ["chunkstore_rice"]),
    "int64 tokens": Kind(functools.partial(tokens, dtype=np.int64), 75, ["chunkstore_rice"]),
}


def store_field(folder: Path, backend: str, arrays: list[np.ndarray], frames_per_second: int) -> list[MonoCut]:
    folder.mkdir(parents=True)
    with get_writer(backend)(folder / "field") as writer:
        manifests = [writer.store_array(f"{i:03}", each, 1 / frames_per_second, 0) for i, each in enumerate(arrays)]
    return [MonoCut(str(i), 0, each.duration, 0, custom={FIELD: each}) for i, each in enumerate(manifests)]


def measure(bench: Bench, name: str, kind: Kind, rounds: int) -> Result:
    announce(name)
    rng, folder = np.random.default_rng(1), bench.folder / name
    arrays = [kind.make(rng, round(cut.duration * kind.frames_per_second)) for cut in bench.audio]
    backends = ["numpy_hdf5", *kind.backends]
    stored = {each: buckets(store_field(folder / each, each, arrays, kind.frames_per_second)) for each in backends}
    trials = {
        f"{function}, {backend}": batching(
            functools.partial(FUNCTIONS[function], field=FIELD, pad_value=0), stored[backend]
        )
        for function, backend in [("Lhotse", "numpy_hdf5"), *(("ours", each) for each in backends)]
    }
    return {
        "bits_per_value": {each: bits_per_value(folder / each, arrays) for each in backends},
        "microseconds": race(trials, rounds),
    }


def run(bench: Bench) -> Result:
    rounds = bench.scaled(ROUNDS)
    kinds = {name: measure(bench, name, kind, rounds) for name, kind in KINDS.items()}
    return {"rounds": rounds, "batch_size": BATCH_SIZE, "kinds": kinds}
