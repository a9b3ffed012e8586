"""Makes a golden storage folder with the installed release: ``python -m tests.jobs.golden.make journal-N``.

It holds a journal and the archive that it describes. The sources were at /golden/old, and are made again by
``make_sources``.
"""

import contextlib
import json
import sqlite3
import sys
import tempfile
from pathlib import Path

import numpy as np

from lhotse_chunkstore import migrate

ARRAYS = [np.arange(8 * rows, dtype="f4").reshape(rows, 8) / 4 for rows in (3, 4, 5)]


def make_sources(folder):
    """Returns the path of their manifest."""
    (folder / "old").mkdir()
    with open(folder / "in.jsonl", "w") as manifest:
        for i, array in enumerate(ARRAYS):
            np.save(folder / f"old/{i}.npy", array)
            span = {"start": 0, "duration": len(array) / 100}
            features = {"type": "kaldi-fbank", "num_frames": len(array), "num_features": 8, "frame_shift": 0.01}
            features |= {"storage_type": "numpy_files", "storage_path": str(folder / "old"), "storage_key": f"{i}.npy"}
            cut = {"id": f"cut-{i}", "channel": 0, "supervisions": [], "type": "MonoCut", **span}
            print(json.dumps(cut | {"features": {"sampling_rate": 16000, **features, **span}}), file=manifest)
    return folder / "in.jsonl"


if __name__ == "__main__":
    golden = Path(__file__).parent / sys.argv[1]
    with tempfile.TemporaryDirectory() as name:
        migrate(make_sources(Path(name)), Path(name, "out.jsonl"), golden, progress=False)
    (golden / ".migration.lock").unlink()
    journal = sqlite3.connect(golden / ".migration.sqlite", isolation_level=None)
    with contextlib.suppress(sqlite3.OperationalError):  # version 1 has no such table
        journal.execute("DELETE FROM outputs")
    journal.executescript("UPDATE sources SET path = '/golden/old'; VACUUM")
