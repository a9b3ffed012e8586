"""The benchmarks behind docs/performance.md. Run them with nothing else on the machine."""

import argparse
import os
import tempfile
from pathlib import Path

# One thread, set before NumPy and torch start theirs.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["speed", "migration", "soak"])
    parser.add_argument("speech", type=Path, help="a folder of real speech, in utterances of about 13 s")
    parser.add_argument("--charts", type=Path, help="a folder to draw the charts in")
    parser.add_argument("--work", type=Path, help="a folder on the disk to measure (default: the temporary one)")
    parser.add_argument("--scale", type=float, default=1, help="under 1 for a shorter, rougher run")
    arguments = parser.parse_args()

    from benchmarks import harness, migration, soak, speed
    from speech import load_cuts

    print(harness.describe_machine())
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        bench = harness.Bench(load_cuts(arguments.speech), Path(folder), arguments.scale, arguments.charts)
        {"speed": speed, "migration": migration, "soak": soak}[arguments.which].run(bench)


if __name__ == "__main__":
    main()
