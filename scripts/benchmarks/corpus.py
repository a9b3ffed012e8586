"""Large corpora, for the benchmarks in which the count matters and not the length."""

import json
import shutil
from pathlib import Path

import numpy as np

from .harness import store


def many_files(folder: Path, backend: str, speech: np.ndarray, files: int, arrays: int, frames: int) -> Path:
    """One file is written and copied, since only its name makes it another to a reader. Returns the manifest.

    The cuts are in file order.
    """
    starts = np.linspace(0, len(speech) - frames, arrays).astype(int)
    cuts = [cut.to_dict() for cut in store(folder, backend, (speech[start : start + frames] for start in starts))]
    first = Path(cuts[0]["features"]["storage_path"])
    with open(folder / "cuts.jsonl", "w") as manifest:
        for number in range(files):
            path = shutil.copy(first, first.with_stem(f"feats-{number}"))
            for i, cut in enumerate(cuts):
                features = cut["features"] | {"storage_path": str(path)}
                print(json.dumps(cut | {"id": f"{number}-{i}", "features": features}), file=manifest)
    first.unlink()
    return folder / "cuts.jsonl"
