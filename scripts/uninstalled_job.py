"""Loads the exports that ``installed_job.py`` left in a folder, with the package uninstalled."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
from lhotse import CutSet


def main(folder: Path) -> None:
    assert importlib.util.find_spec("lhotse_chunkstore") is None
    expected, manifests = np.load(folder / "expected.npy"), list(folder.glob("export-*.jsonl"))
    assert manifests
    for manifest in manifests:
        loaded = np.concatenate([cut.load_features() for cut in CutSet.from_file(manifest)])
        assert np.abs(loaded - expected).max() <= (1.01 / 64 if "lilcom" in manifest.name else 0), manifest


if __name__ == "__main__":
    main(Path(sys.argv[1]))
