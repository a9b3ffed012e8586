"""A training loop shaped like an icefall recipe, on your audio or on audio that it makes.

python scripts/train_example.py [FOLDER_OF_AUDIO]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from lhotse import CutSet, Fbank, combine, load_manifest, load_manifest_lazy
from lhotse.cut import Cut
from lhotse.dataset import CutMix, DynamicBucketingSampler, SpecAugment
from speech import load_cuts, synthesise
from torch.utils.data import DataLoader

from lhotse_chunkstore import K2SpeechRecognitionDataset, PrecomputedWithFallback, RiceChunkStoreWriter

MOST_CUTS = 100


def prepare(folder: Path, audio: Path | None = None) -> None:
    """What a recipe's compute_fbank_*.py does."""

    def extract(cuts: CutSet, name: str) -> CutSet:
        return cuts.compute_and_store_features(
            Fbank(), folder / name, storage_type=RiceChunkStoreWriter, progress_bar=False
        )

    parts = load_cuts(audio or synthesise(folder / "speech", 24, (2, 5)), MOST_CUTS).split(3)
    combine(extract(part, f"speech-{i}") for i, part in enumerate(parts)).to_file(folder / "cuts_train.jsonl.gz")
    noise = load_cuts(synthesise(folder / "noise", 4, (6, 7), seed=1)).drop_supervisions().to_eager()
    extract(noise, "noise").to_file(folder / "cuts_noise.jsonl.gz")


class AsrDataModule:
    """What a recipe's asr_datamodule.py does."""

    def __init__(self, folder: Path, workers: int = 2, start_method: str | None = None) -> None:
        self.folder, self.workers, self.start_method = folder, workers, start_method
        # The dataset needs no strategy. This one names the extractor, and allows for the archive that is deleted.
        self.input_strategy = PrecomputedWithFallback(Fbank(), max_failure_rate=0.5)

    def is_long_enough(self, cut: Cut) -> bool:
        return self.input_strategy.num_frames(cut) >= 100

    def train_dataloader(self) -> DataLoader[None]:
        cuts = load_manifest_lazy(self.folder / "cuts_train.jsonl.gz")
        cuts = cuts.filter(self.is_long_enough)
        noise = load_manifest(self.folder / "cuts_noise.jsonl.gz")
        dataset = K2SpeechRecognitionDataset(
            input_strategy=self.input_strategy,
            cut_transforms=[CutMix(cuts=noise, p=0.5, snr=(10, 20), preserve_id=True, pad_to_longest=False)],
            input_transforms=[SpecAugment(time_warp_factor=20, num_frame_masks=4, frames_mask_size=20)],
        )
        sampler = DynamicBucketingSampler(cuts, max_duration=16, num_buckets=2, shuffle=True)
        return DataLoader(
            dataset,
            sampler=sampler,
            batch_size=None,
            num_workers=self.workers,
            persistent_workers=True,
            multiprocessing_context=self.start_method,
        )


class TinyModel(torch.nn.Sequential):
    def __init__(self) -> None:
        super().__init__(torch.nn.Conv1d(80, 32, 5, stride=4), torch.nn.ReLU(), torch.nn.Conv1d(32, 128, 1))
        self.optimiser = torch.optim.Adam(self.parameters(), 3e-3)


def train_epoch(model: TinyModel, loader: DataLoader[None], epoch: int) -> tuple[float, list[list[int]]]:
    """Returns the mean CTC loss, and the shape of each batch."""
    loader.sampler.set_epoch(epoch)  # type: ignore[attr-defined]
    losses, shapes = [], []
    for batch in loader:
        labels = batch["supervisions"]
        scores = model(batch["inputs"].transpose(1, 2) / 10).permute(2, 0, 1).log_softmax(-1)
        targets = torch.tensor([list(text.encode()) for text in labels["text"]])
        lengths = (labels["num_frames"] - 5) // 4 + 1, torch.tensor([len(text) for text in labels["text"]])
        loss = torch.nn.functional.ctc_loss(scores, targets, *lengths)
        model.optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        model.optimiser.step()
        losses.append(loss.item())
        shapes.append(list(batch["inputs"].shape))
    return sum(losses) / len(losses), shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="?", type=Path, help=f"a folder of audio; its first {MOST_CUTS} files are used")
    audio = parser.parse_args().audio
    if not audio:
        print("The audio is synthetic. Name a folder to use your own.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder, audio)
        module, model = AsrDataModule(folder), TinyModel()
        loader = module.train_dataloader()
        for epoch in range(3):
            loss, shapes = train_epoch(model, loader, epoch)
            counts = {cause: count for cause, count in module.input_strategy.counts().items() if count}
            print(f"epoch {epoch}: {len(shapes)} batches, loss {loss:.2f}, tracks so far {counts}")
            if epoch == 0:
                print("Deleting an archive. Training goes on from the audio.")
                (folder / "speech-1.lcs").unlink()


if __name__ == "__main__":
    main()
