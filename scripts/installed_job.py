"""The main job against an installed package, for check_install.sh: ``installed_job.py {c,lilcom} FOLDER``.

It leaves exports in the folder, which ``uninstalled_job.py`` loads once the package is gone.
"""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from lhotse import CutSet, Fbank
from lhotse.dataset import K2SpeechRecognitionDataset
from lhotse.features.io import get_writer
from speech import load_cuts, synthesise


def main(folder: Path, compiled: bool) -> None:
    writer = get_writer("chunkstore")
    assert writer is not None, "the start-up hook did not register the backend"
    import lhotse_chunkstore

    package = Path(lhotse_chunkstore.__file__).parent
    assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()

    audio = load_cuts(synthesise(folder / "speech", 3, (2, 3)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cuts = audio.compute_and_store_features(Fbank(), folder / "feats", storage_type=writer, progress_bar=False)
    assert sum("without its C codec" in str(each.message) for each in caught) == (0 if compiled else 1)
    assert all(np.abs(cut.load_features() - cut.compute_features(Fbank())).max() <= 1 / 64 for cut in cuts)
    rice_writer = get_writer("chunkstore_rice")
    rice = audio.compute_and_store_features(Fbank(), folder / "rice", storage_type=rice_writer, progress_bar=False)
    assert all(np.array_equal(cut.load_features(), np.rint(cut.compute_features(Fbank()) * 32) / 32) for cut in rice)
    batch = K2SpeechRecognitionDataset(input_strategy=lhotse_chunkstore.PrecomputedWithFallback())[cuts]
    assert batch["inputs"].shape == (3, max(cut.num_frames for cut in cuts), 80)

    old = audio.compute_and_store_features(
        Fbank(), folder / "old", storage_type=get_writer("lilcom_hdf5"), progress_bar=False
    )
    old.to_file(folder / "old.jsonl")
    subprocess.run(
        ["lhotse-chunkstore", "migrate", "-q", "old.jsonl", "new.jsonl", folder / "new"], cwd=folder, check=True
    )
    new = CutSet.from_file(folder / "new.jsonl")
    assert all(np.array_equal(a.load_features(), b.load_features()) for a, b in zip(old, new, strict=True))
    info = json.loads(subprocess.check_output(["lhotse-chunkstore", "info", "--json", folder]))
    assert info["arrays"] == 9 and (info["kernel"] != "lilcom") == compiled

    np.save(folder / "expected.npy", np.concatenate([cut.load_features() for cut in rice]))
    rice.to_file(folder / "rice.jsonl")
    for to in ("lilcom_chunky", "lilcom_files", "lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_files", "numpy_hdf5"):
        lhotse_chunkstore.export(
            folder / "rice.jsonl", folder / f"export-{to}.jsonl", folder / "plain", to=to, progress=False
        )


if __name__ == "__main__":
    main(Path(sys.argv[2]), sys.argv[1] == "c")
