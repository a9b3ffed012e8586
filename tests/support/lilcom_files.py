"""One array as the real lilcom package wrote and decoded it, on x86 and on ARM."""

from .data import ROOT, shared

#: The synthetic files are in every clone, made by tests/codec/golden/make.py. The speech is in the shared data.
SAMPLES = ["synthetic", "speech"]


def lilcom_files(sample="synthetic"):
    """A folder with original.npy, and written-on-MACHINE.llc and .npy for the machines x86 and arm."""
    return ROOT / "tests/codec/golden" if sample == "synthetic" else shared("lilcom")
