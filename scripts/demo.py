"""Extracts features, reads them as training does, compares with lilcom_chunky, and migrates from HDF5."""

import argparse
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from benchmarks.harness import bits_per_value, race, reading, store
from benchmarks.tables import table
from lhotse import CutSet, Fbank
from lhotse.dataset import K2SpeechRecognitionDataset, SimpleCutSampler
from speech import load_cuts, synthesise

from lhotse_chunkstore import PrecomputedWithFallback

MOST_CUTS = 100


def command(folder: Path, *words: str) -> None:
    print("\n$ lhotse-chunkstore", *words, flush=True)
    subprocess.run([str(Path(sys.executable).with_name("lhotse-chunkstore")), *words], cwd=folder, check=True)


def demo(audio: CutSet, folder: Path) -> None:
    print(f"1. Extracting 80-bin fbank from {len(audio)} files, {sum(cut.duration for cut in audio) / 60:.1f} minutes.")
    audio.to_file(folder / "audio.jsonl.gz")
    command(folder, "extract", "--quiet", "audio.jsonl.gz", "cuts.jsonl.gz", "fbank", "-j", "2")
    command(folder, "info", "fbank")
    cuts = CutSet.from_file(folder / "cuts.jsonl.gz").with_features_path_prefix(folder)

    print("\n2. Reading batches in two DataLoader workers.")
    strategy = PrecomputedWithFallback()
    dataset = K2SpeechRecognitionDataset(input_strategy=strategy)
    sampler = SimpleCutSampler(cuts, max_duration=200)
    for batch in torch.utils.data.DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=2):
        print("   batch of shape", tuple(batch["inputs"].shape))
    print(f"   {strategy.counts()['stored']} cuts came from the archives.")

    print("\n3. Comparing with two of Lhotse's backends.\n")
    arrays = [cut.compute_features(Fbank()) for cut in audio]
    backends = "chunkstore_rice", "chunkstore", "lilcom_chunky", "numpy_files"
    stored = {name: store(folder / name, name, arrays) for name in backends}
    microseconds = race({name: reading(each) for name, each in stored.items()}, rounds=5)
    lines = [[name, f"{bits_per_value(folder / name, arrays):.2f}", f"{microseconds[name]:,.0f}"] for name in stored]
    print(table(["backend", "bits per value", "microseconds to read a cut"], lines))

    print("\n4. Migrating the same features from HDF5.")
    old = store(folder / "hdf5", "lilcom_hdf5", arrays)
    CutSet.from_cuts(old).to_file(folder / "old.jsonl.gz")
    command(folder, "migrate", "--quiet", "old.jsonl.gz", "new.jsonl.gz", "migrated")
    command(folder, "verify", "new.jsonl.gz")
    new = CutSet.from_file(folder / "new.jsonl.gz").with_features_path_prefix(folder)
    same = sum(np.array_equal(a.load_features(), b.load_features()) for a, b in zip(old, new, strict=True))
    print(f"\n{same} of {len(old)} migrated cuts load the same bits as before.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="?", type=Path, help=f"a folder of audio; its first {MOST_CUTS} files are used")
    given = parser.parse_args().audio
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", DeprecationWarning)  # from inside Lhotse's Fbank
    with tempfile.TemporaryDirectory() as name:
        speech = given.resolve() if given else synthesise(Path(name, "speech"), 30, (10, 16))
        demo(load_cuts(speech, MOST_CUTS), Path(name))


if __name__ == "__main__":
    main()
