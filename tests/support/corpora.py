"""Folders as icefall leaves them, and cuts with every kind of array."""

from pathlib import Path

import numpy as np
from lhotse import CutSet
from lhotse.features.io import get_writer

from .cuts import feature_cuts
from .data import assert_same_bits
from .manifests import save


def fbank_folder(top="data/fbank", backend="lilcom_hdf5"):
    """Two splits, a manifest that repeats them, a dev set, and some other things. Returns the cuts by manifest."""
    top = Path(top)
    splits = {
        f"split/cuts_train.{i}.jsonl.gz": list(feature_cuts(top / f"split/feats_{i}", backend, [120, 130], seed=i * 9))
        for i in (1, 2)
    }
    cuts = {**splits, "cuts_dev.jsonl.gz": list(feature_cuts(top / "feats_dev", backend, [140], seed=50))}
    cuts["cuts_train.jsonl.gz"] = [cut for split in splits.values() for cut in split]
    for name, each in cuts.items():
        save(top / name, each)
    (top / "supervisions.jsonl").write_text('{"id": "s", "recording_id": "r", "start": 0, "duration": 1}\n')
    (top / "config.yaml").write_text("num_filters: 80\n")
    (top / ".librispeech.done").touch()
    return cuts


def with_custom_arrays(cuts, folder, backend="chunkstore_lossless"):
    """Gives each cut tokens, at 50 a second, and an embedding whose values are small."""
    rng = np.random.default_rng(0)
    with get_writer(backend)(folder / "custom") as writer:
        for cut in cuts:
            tokens = rng.integers(0, 1024, (round(cut.duration * 50), 4), np.int16)
            cut.tokens = writer.store_array(f"{cut.id}-t", tokens, frame_shift=0.02, temporal_dim=0)
            cut.embedding = writer.store_array(f"{cut.id}-e", rng.normal(size=64).astype(np.float32) / 100)
    return cuts


def assert_same_custom_arrays(cuts, manifest):
    for old, new in zip(cuts, CutSet.from_file(manifest), strict=True):
        assert_same_bits(new.load_tokens(), old.load_tokens())
        assert_same_bits(new.load_embedding(), old.load_embedding())


def files_under(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
