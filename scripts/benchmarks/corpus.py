"""Large corpora, for the benchmarks in which the count matters and not the length."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from .harness import store


def many_files(
    folder: Path, backend: str, speech: np.ndarray, files: int, arrays: int, frames: int, field: str = ""
) -> Path:
    """One file is written and copied, since only its name makes it another to a reader. Returns the manifest.

    The cuts are in file order. With a ``field``, they hold the arrays there, and have no features.
    """
    starts = np.linspace(0, len(speech) - frames, arrays).astype(int)
    cuts = [cut.to_dict() for cut in store(folder, backend, (speech[start : start + frames] for start in starts))]
    first = Path(cuts[0]["features"]["storage_path"])
    stored = [cut.pop("features") for cut in cuts]
    with open(folder / "cuts.jsonl", "w") as manifest:
        for number in range(files):
            path = shutil.copy(first, first.with_stem(f"feats-{number}"))
            for i, cut in enumerate(cuts):
                features = stored[i] | {"storage_path": str(path)}
                holder = {"custom": {field: _as_field(features)}} if field else {"features": features}
                print(json.dumps(cut | {"id": f"{number}-{i}"} | holder), file=manifest)
    first.unlink()
    return folder / "cuts.jsonl"


def _as_field(features: dict[str, Any]) -> dict[str, Any]:
    array = {name: features[name] for name in ("storage_type", "storage_path", "storage_key")}
    array["shape"] = [features["num_frames"], features["num_features"]]
    return {"array": array, "temporal_dim": 0, "frame_shift": features["frame_shift"], "start": 0}
