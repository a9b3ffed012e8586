"""The benchmarks behind docs/reference/performance.md. Run them with nothing else on the machine."""

import argparse
import importlib
import os
import sys
import tempfile
from pathlib import Path

# One thread, set before NumPy and torch start theirs.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS = {
    "speed": "size, error and speed, beside Lhotse's backends",
    "loading": "batches and a whole loader, beside Lhotse's input strategy, also on slow storage",
    "fields": "batches of embeddings and of tokens, beside Lhotse's `collate_custom_field`",
    "extraction": "`lhotse-chunkstore extract`, beside `compute_and_store_features`",
    "migration": "`lhotse-chunkstore migrate`, beside `lhotse copy-feats`",
    "soak": "memory and file descriptors over a long run of reads",
    "precision": "what each tick does to Whisper's output",
    "teacher": "a layer of wav2vec 2.0 through `extract --field`, killed and resumed, and what its rounding changes",
}

# The imports below are inside the functions: spawned workers import this file, and the soak measures their memory.


def measure(arguments: argparse.Namespace) -> int:
    from benchmarks import charts, harness, report, results
    from speech import load_cuts

    name = arguments.command
    for folder in filter(None, [arguments.save, arguments.charts]):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as work:
        bench = harness.Bench(load_cuts(arguments.speech), Path(work), arguments.scale)
        result = bench.conditions() | importlib.import_module(f"benchmarks.{name}").run(bench)
        results.save(arguments.save, name, result)
    print(f"Saved the result in {results.path(arguments.save, name)}\n", flush=True)

    saved = results.load(arguments.save, name)
    print(report.render(name, saved))
    if arguments.charts and name in charts.FILE_NAMES:
        charts.draw(name, saved, arguments.charts)
    return 0


def render(arguments: argparse.Namespace) -> int:
    from benchmarks import docs, results

    folder = arguments.root / docs.RESULTS
    saved = {name: results.load(folder, name) for name in BENCHMARKS if results.path(folder, name).exists()}
    problems = [f"{results.path(folder, name)} is missing." for name in BENCHMARKS if name not in saved]
    if arguments.check:
        stale = docs.stale_files(arguments.root, saved)
        problems += [f"{path} differs from the saved results. Run: scripts/benchmark.sh render" for path in stale]
    else:
        docs.update(arguments.root, saved)
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in BENCHMARKS.items():
        command = commands.add_parser(name, help=f"measure {summary}")
        command.add_argument("speech", type=Path, help="a folder of real speech, in utterances of about 13 s")
        command.add_argument(
            "--save",
            type=Path,
            default=ROOT / "build/benchmarks",
            help=f"a folder to save {name}.json in (default: build/benchmarks; the docs use docs/results)",
        )
        command.add_argument("--charts", type=Path, help="a folder to draw the charts in")
        command.add_argument("--work", type=Path, help="a folder on the disk to measure (default: the temporary one)")
        command.add_argument("--scale", type=float, default=1, help="under 1 for a shorter, rougher run")
        command.set_defaults(function=measure)

    command = commands.add_parser("render", help="write the figures in docs/results into the docs, measuring nothing")
    command.add_argument("--check", action="store_true", help="change nothing, and fail if the docs are out of date")
    command.add_argument("--root", type=Path, default=ROOT, help="the folder that holds README.md and docs")
    command.set_defaults(function=render)

    arguments = parser.parse_args()
    status: int = arguments.function(arguments)
    return status


if __name__ == "__main__":
    sys.exit(main())
