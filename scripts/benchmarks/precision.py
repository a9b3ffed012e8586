"""What a tick does to a pretrained model: Whisper transcribes the speech from exact features, and from stored ones."""

from collections import Counter
from typing import Any

import jiwer
import numpy as np
import torch
import transformers

from lhotse_chunkstore import ChunkStoreWriter, LosslessChunkStoreWriter, RiceChunkStoreWriter

from .harness import Bench, announce, bits_per_value, store
from .results import Result

MODEL = "openai/whisper-base"
TICK_POWERS = [-3, -4, -5, -6, -7, -8, -10]
_RATE = 16000
_PROMPT = {"language": "en", "task": "transcribe"}


def run(bench: Bench) -> Result:
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL).eval()
    audio = [cut.load_audio()[0] for cut in bench.audio.subset(first=bench.scaled(len(bench.audio)))]
    # Whisper pads its input to 30 s. Only the frames of the audio are stored, as by Lhotse's WhisperFbank.
    padded = [processor(samples, sampling_rate=_RATE).input_features[0].T for samples in audio]
    hop = processor.feature_extractor.hop_length
    arrays = [frames[: len(samples) // hop] for frames, samples in zip(padded, audio, strict=True)]

    def stored(writer: type[ChunkStoreWriter], tick_power: int) -> tuple[list[Any], float]:
        folder = bench.folder / f"{writer.name}{tick_power}"
        cuts = store(folder, writer.with_precision(tick_power), arrays)
        return cuts, bits_per_value(folder, arrays)

    rice = {power: stored(RiceChunkStoreWriter, power) for power in TICK_POWERS}
    lilcom_bits = {power: stored(ChunkStoreWriter, power)[1] for power in TICK_POWERS}
    _, lossless_bits = stored(LosslessChunkStoreWriter, 0)

    totals: dict[int, Counter[str]] = {power: Counter() for power in TICK_POWERS}
    for number, exact in enumerate(padded):
        announce(f"utterance {number + 1} of {len(padded)}")
        read_back = [cuts[number].load_features() for cuts, _ in rice.values()]
        versions = [exact, *(np.concatenate([frames, exact[len(frames) :]]) for frames in read_back)]
        for total, changes in zip(totals.values(), compare(model, processor, versions), strict=True):
            total.update(changes)

    ticks = [
        {
            "tick_power": power,
            "rice_bits": rice[power][1],
            "lilcom_bits": lilcom_bits[power],
            "words_changed": total["words changed"],
            "log_probability_change": total["change"] / total["tokens"],
            "log_probability_distance": total["distance"] / total["tokens"],
        }
        for power, total in totals.items()
    ]
    counts = totals[TICK_POWERS[0]]
    return {
        "utterances": len(audio),
        "model": MODEL,
        "transformers": transformers.__version__,
        "words": counts["words"],
        "tokens": counts["tokens"],
        "log_probability": counts["exact"] / counts["tokens"],
        "lossless_bits": lossless_bits,
        "ticks": ticks,
    }


@torch.inference_mode()
def compare(model: Any, processor: Any, versions: list[np.ndarray]) -> list[dict[str, float]]:
    """How the model's output for each version of an utterance's features differs from that for the first."""
    encoded = model.get_encoder()(torch.from_numpy(np.stack(versions)).transpose(1, 2))
    tokenizer = processor.tokenizer
    tokenizer.set_prefix_tokens(**_PROMPT, predict_timestamps=False)
    texts = tokenizer.batch_decode(model.generate(encoder_outputs=encoded, **_PROMPT), skip_special_tokens=True)

    # Every version scores the same tokens: those of the first one's transcript, and its end.
    tokens = torch.tensor(tokenizer(texts[0]).input_ids).expand(len(versions), -1)
    logits = model(encoder_outputs=encoded, decoder_input_ids=tokens[:, :-1]).logits
    scores = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[:, len(tokenizer.prefix_tokens) - 1 :, 0]

    reference, *others = map(tokenizer.basic_normalize, texts)
    edits = [jiwer.process_words(reference, text) for text in others]
    return [
        {
            "words": len(reference.split()),
            "words changed": edit.substitutions + edit.deletions + edit.insertions,
            "tokens": len(score),
            "exact": scores[0].sum().item(),
            "change": (score - scores[0]).sum().item(),
            "distance": (score - scores[0]).abs().sum().item(),
        }
        for edit, score in zip(edits, scores[1:], strict=True)
    ]
