"""Every command, and the loader, gives the same answer to "is this array damaged?" in every backend."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet, Fbank
from lhotse.features.io import close_cached_file_handles, get_writer
from lhotse.utils import fastcopy

from lhotse_chunkstore import ChunkStoreError, PrecomputedWithFallback, extract

from .support.cuts import audio_cuts, feature_cut
from .support.manifests import cli, findings, lines, save

pytestmark = pytest.mark.filterwarnings("ignore:.*an array has non-finite values")  # the writer's own

ANY_VALUE = ["chunkstore", "chunkstore_rice", "chunkstore_lossless", "numpy_files", "numpy_hdf5"]
FINITE_ONLY = ["kaldiio", "lilcom_chunky", "lilcom_files", "lilcom_hdf5", "chunked_lilcom_hdf5"]


def with_value(value):
    def spoil(array):
        array[40, 7] = value
        return array

    return spoil


#: What is stored in place of the right array.
FAULTS = {
    "NaN": with_value(np.nan),
    "infinite": with_value(-np.inf),
    "blown up": with_value(1e6),
    "too short": lambda array: array[:-20],
    "too narrow": lambda array: array[:, :40],
}
CASES = [(backend, fault) for backend in ANY_VALUE for fault in FAULTS]
CASES += [(backend, fault) for backend in FINITE_ONLY for fault in list(FAULTS)[2:]]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    close_cached_file_handles()


def corpus(backend, spoil=lambda array: array):
    """Three cuts in cuts.jsonl, with their true features. The second one's are stored as ``spoil`` leaves them."""
    cuts = list(audio_cuts(Path("audio").absolute(), 3))
    expected = [cut.compute_features(Fbank()) for cut in cuts]
    with get_writer(backend)(Path("feats").absolute()) as writer:
        for position, (cut, array) in enumerate(zip(cuts, expected, strict=True)):
            stored = feature_cut(cut.id, spoil(array.copy()) if position == 1 else array, writer).features
            cut.features = fastcopy(stored, num_frames=len(array), num_features=80, duration=cut.duration)
    save("cuts.jsonl", cuts)
    return cuts, expected


def assert_only_the_second_is_refused(cuts):
    (finding,) = findings("cuts.jsonl")["findings"]
    assert finding["name"] == cuts[1].id
    for command in ("migrate cuts.jsonl ours.jsonl ours", "export cuts.jsonl plain.jsonl plain --to numpy_files"):
        assert repr(cuts[1].id) in cli(*command.split(), status=2).output
        cli(*command.split(), "--skip-errors", status=1)
        assert [line["id"] for line in lines(Path(command.split()[2]))] == [cuts[0].id, cuts[2].id]
    with pytest.raises(ChunkStoreError, match=cuts[1].id):
        PrecomputedWithFallback(strict=True)(CutSet.from_cuts(cuts))


@pytest.mark.parametrize(("backend", "fault"), CASES)
def test_what_verify_finds_is_never_served_copied_or_kept(backend, fault):
    cuts, expected = corpus(backend, FAULTS[fault])
    assert_only_the_second_is_refused(cuts)

    strategy = PrecomputedWithFallback()
    served = strategy(CutSet.from_cuts(cuts))[0][1, : len(expected[1])]
    assert np.abs(served.numpy() - expected[1]).max() < 1e-3 and strategy.counts()["stored"] == 2

    report = extract("cuts.jsonl", "repaired.jsonl", "new", missing_only=True, progress=False)
    assert (report.kept, report.extracted) == (2, 1)
    assert np.abs(CutSet.from_file("repaired.jsonl")[1].load_features() - expected[1]).max() < 0.02
    cli("verify", "repaired.jsonl")


@pytest.mark.parametrize("backend", ANY_VALUE + FINITE_ONLY)
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_cut_that_lies_outside_its_features(backend, side):
    cuts, _ = corpus(backend)
    cuts[1].features.start = 0.5 if side == "before" else -0.5
    save("cuts.jsonl", cuts)
    assert_only_the_second_is_refused(cuts)
    assert "lies outside its features" in cli("verify", "cuts.jsonl", status=1).stdout


@pytest.mark.parametrize("backend", ["numpy_hdf5", "lilcom_hdf5"])
def test_a_missing_package_is_named_and_is_no_damage(monkeypatch, backend):
    cuts, _ = corpus(backend)
    monkeypatch.setitem(sys.modules, "h5py", None)
    for command in (
        "verify cuts.jsonl --bad out.jsonl",
        "migrate cuts.jsonl out.jsonl ours --skip-errors",
        "export cuts.jsonl out.jsonl plain --to numpy_files --skip-errors",
        "extract --missing-only cuts.jsonl out.jsonl new",
    ):
        assert re.search("h5py.*[Ii]nstall", cli(*command.split(), status=2).output)
        assert not Path("out.jsonl").exists()
    with pytest.raises(ChunkStoreError, match="h5py.*[Ii]nstall"):
        PrecomputedWithFallback(Fbank())(CutSet.from_cuts(cuts))
