"""The teacher of docs/guide/fields.md: extracted, killed, resumed, and fed to the model's upper layers."""

import importlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jiwer
import numpy as np
import torch
import transformers
from lhotse import CutSet

from lhotse_chunkstore import ChunkStoreWriter, LosslessChunkStoreWriter, collate_custom_field

from .harness import Bench, announce, bits_per_value, size_of, store
from .results import Result

GUIDE = Path(__file__).resolve().parents[2] / "docs/guide/fields.md"
#: The first run is killed when its folder has this many bytes for each second of all the speech, which is about 40%.
KILL_AT_BYTES_PER_SECOND = 16_000


def run(bench: Bench) -> Result:
    (code,) = re.findall(r"^```py\n(# teacher\.py\n.*?)^```", GUIDE.read_text(), re.DOTALL | re.MULTILINE)
    (bench.folder / "teacher.py").write_text(code)
    audio = bench.audio.subset(first=max(4, bench.scaled(len(bench.audio))))
    counts = extract_with_a_kill(bench.folder, audio)
    cuts = list(CutSet.from_file(bench.folder / "cuts.jsonl.gz"))

    sys.path.insert(0, str(bench.folder))
    config = importlib.import_module("teacher").TeacherConfig()
    processor = transformers.Wav2Vec2Processor.from_pretrained(config.model)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(config.model).eval()
    announce("the upper layers")
    exact, stored, words, changed, tipped = [], [], 0, 0, 0
    with torch.inference_mode():
        for cut in cuts:
            samples = processor(cut.load_audio()[0], sampling_rate=cut.sampling_rate, return_tensors="pt")
            whole = model(samples.input_values, output_hidden_states=True)
            loaded = collate_custom_field([cut], "teacher", pad_value=0.0)[0]
            exact.append(whole.hidden_states[config.layers][0].numpy())
            stored.append(loaded[0].numpy())
            labels = torch.cat([whole.logits, upper_layers(model, config.layers, loaded)]).argmax(-1)
            reference, text = processor.batch_decode(labels)
            edits = jiwer.process_words(reference, text)
            words += len(reference.split())
            changed += edits.substitutions + edits.deletions + edits.insertions
            tipped += int((labels[0] != labels[1]).sum())

    bits = {"chunkstore_rice": bits_per_value(bench.folder / "teacher", exact)}
    for writer in (ChunkStoreWriter, LosslessChunkStoreWriter):
        store(bench.folder / writer.name, writer, exact)
        bits[writer.name] = bits_per_value(bench.folder / writer.name, exact)
    return counts | {
        "utterances": len(cuts),
        "model": config.model,
        "layer": config.layers,
        "transformers": transformers.__version__,
        "frames": sum(map(len, exact)),
        "width": exact[0].shape[1],
        "megabytes": size_of(bench.folder / "teacher") / 1e6,
        "bits": bits,
        "decibels": decibels(np.concatenate(exact), np.concatenate(stored)),
        "worst_decibels": min(map(decibels, exact, stored)),
        "largest_error": max(float(abs(one - other).max()) for one, other in zip(exact, stored, strict=True)),
        "words": words,
        "words_changed": changed,
        "frames_changed": tipped,
    }


def extract_with_a_kill(folder: Path, audio: CutSet) -> Result:
    """Runs the guide's command on two processes, kills all three, and runs it again. Returns that run's counts."""
    audio.to_file(folder / "audio.jsonl.gz")
    files = [folder / name for name in ("audio.jsonl.gz", "cuts.jsonl.gz", "teacher")]
    options = ["--field=teacher", "--import=teacher", "--extractor=Teacher", "--codec=rice", "-j2", "-q"]
    command = [str(Path(sys.executable).with_name("lhotse-chunkstore")), "extract", *map(str, files), *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    enough = KILL_AT_BYTES_PER_SECOND * sum(cut.duration for cut in audio)
    announce("an extraction that is killed")
    with subprocess.Popen(command, env=environment, start_new_session=True) as job:
        while sum(path.stat().st_size for path in files[2].glob("*.lcs")) < enough:
            if job.poll() is not None:
                raise SystemExit(f"The extraction ended with status {job.returncode} before it could be killed.")
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGKILL)
    announce("the same command again")
    summary = subprocess.check_output(command, env=environment, text=True)
    ((extracted, reused),) = re.findall(r"(\d+) extracted, (\d+) already there", summary)
    return {"extracted": int(extracted), "reused": int(reused)}


def upper_layers(model: Any, first: int, hidden: torch.Tensor) -> torch.Tensor:
    """The logits that the layers from ``first`` on give."""
    for layer in model.wav2vec2.encoder.layers[first:]:
        output = layer(hidden)
        hidden = output[0] if isinstance(output, tuple) else output
    logits: torch.Tensor = model.lm_head(hidden)
    return logits


def decibels(exact: np.ndarray, stored: np.ndarray) -> float:
    return float(10 * np.log10(np.square(exact, dtype=float).sum() / np.square(stored - exact, dtype=float).sum()))
