"""The README's three cases: loads .lca files faster, shrinks them, and extracts anew."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import lhotse.dataset
import numpy as np
import torch
from benchmarks.harness import Trial, race
from lhotse import CutSet, Fbank, LilcomChunkyWriter
from speech import load_cuts, synthesise

from lhotse_chunkstore import K2SpeechRecognitionDataset

MOST_CUTS = 100


def command(line: str) -> None:
    print("\n$ lhotse-chunkstore", line, flush=True)
    subprocess.run([str(Path(sys.executable).with_name("lhotse-chunkstore")), *line.split()], check=True)


def cuts_in(folder: str) -> CutSet:
    return CutSet.from_file(f"{folder}/cuts.jsonl.gz").to_eager()


def size_in(folder: str, pattern: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).glob(pattern))


def loading(dataset_class: type[lhotse.dataset.K2SpeechRecognitionDataset], folder: str) -> Trial:
    """A trial that gives the seconds for each cut of the folder, in batches with SpecAugment."""
    dataset = dataset_class(input_transforms=[lhotse.dataset.SpecAugment()])
    cuts = cuts_in(folder).sort_by_duration()
    batches = list(lhotse.dataset.SimpleCutSampler(cuts, max_duration=200))

    def trial() -> float:
        started = time.perf_counter()
        for batch in batches:
            dataset[batch]
        return (time.perf_counter() - started) / len(cuts)

    return trial


def compare_loading(folder: str) -> None:
    """Prints how long Lhotse's dataset takes on the .lca files, and ours on the folder."""
    trials = {
        "Lhotse's dataset on data/fbank": loading(lhotse.dataset.K2SpeechRecognitionDataset, "data/fbank"),
        f"our dataset on {folder}": loading(K2SpeechRecognitionDataset, folder),
    }
    print("\nMicroseconds to load a cut and apply SpecAugment, on one thread:")
    for name, microseconds in race(trials, rounds=5).items():
        print(f"  {name:32}{microseconds:8,.0f}")


def demo(audio: CutSet) -> None:
    """Works in the current folder."""
    minutes = sum(cut.duration for cut in audio) / 60
    print(f"Lhotse stores 80-bin Fbank of {minutes:.1f} minutes of audio in data/fbank, as an icefall recipe would.")
    Path("data/fbank").mkdir(parents=True)
    audio.to_file("audio_cuts.jsonl.gz")
    audio.compute_and_store_features(
        Fbank(), "data/fbank/feats", storage_type=LilcomChunkyWriter, progress_bar=False
    ).to_file("data/fbank/cuts.jsonl.gz")

    print("\n1. Keep the .lca files, and load them faster.")
    print("\n>>> from lhotse_chunkstore import K2SpeechRecognitionDataset")
    compare_loading("data/fbank")

    print("\n2. Shrink them.")
    command("info data/fbank")
    command("migrate data/fbank data/fbank_rice --recompress --codec rice --quiet")
    before, after = size_in("data/fbank", "*.lca"), size_in("data/fbank_rice", "*.lcs")
    pairs = zip(cuts_in("data/fbank"), cuts_in("data/fbank_rice"), strict=True)
    moved = max(np.abs(old.load_features() - new.load_features()).max() for old, new in pairs)
    print(f"\nBefore: {before:,} bytes. After: {after:,} bytes, or {after / before:.0%} of that.")
    print(f"No value moved by more than {moved:.6f}.")
    compare_loading("data/fbank_rice")

    print("\n3. Or extract anew.")
    command("extract audio_cuts.jsonl.gz data/new/cuts.jsonl.gz data/new --codec rice -j 2 --quiet")
    command("verify data/new --quiet")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="?", type=Path, help=f"a folder of audio; its first {MOST_CUTS} files are used")
    given = parser.parse_args().audio
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", DeprecationWarning)  # from inside Lhotse's Fbank
    if not given:
        print("The audio is synthetic, so sizes differ from those of speech. Name a folder to use your own.\n")
    with tempfile.TemporaryDirectory() as name:
        audio = load_cuts(given.resolve() if given else synthesise(Path(name, "speech"), 30, (10, 16)), MOST_CUTS)
        home = Path.cwd()
        os.chdir(name)
        try:
            demo(audio)
        finally:
            os.chdir(home)


if __name__ == "__main__":
    main()
