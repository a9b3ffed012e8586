"""Lilcom from one architecture reads right on the other, even where its values cannot show which wrote it."""

import numpy as np
import pytest
from lhotse import CutSet, Features, Mfcc, Recording
from lhotse.utils import fastcopy

from lhotse_chunkstore import PrecomputedWithFallback, export, migrate
from lhotse_chunkstore.codec import lilcom_stream

from ..support.cuts import feature_cuts
from ..support.data import shared
from ..support.manifests import save


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mfccs_from_arm():
    folder, cuts = shared("lilcom") / "mfcc-arm", []
    for number, path in enumerate(sorted(shared("speech").glob("*.flac"))[33:36]):
        whole = Recording.from_file(path).to_cut()
        cut = whole.truncate(offset=1, duration=min(12, whole.duration - 1))
        shape = lilcom_stream.read_header((folder / f"{number}.llc").read_bytes()).shape
        place = "lilcom_files", str(folder), f"{number}.llc"
        cuts.append(fastcopy(cut, features=Features("kaldi-mfcc", *shape, 0.01, 16000, 1, cut.duration, *place)))
    return cuts


def loaded(cuts):
    return [PrecomputedWithFallback(strict=True)(CutSet.from_cuts([cut]))[0][0].numpy() for cut in cuts]


def migrated(cuts):
    migrate(save("in.jsonl", cuts), "out.jsonl", "new", progress=False)
    return [cut.load_features() for cut in CutSet.from_file("out.jsonl")]


def exported(cuts):
    export(save("in.jsonl", cuts), "out.jsonl", "new", to="numpy_files", progress=False)
    return [cut.load_features() for cut in CutSet.from_file("out.jsonl")]


@pytest.mark.parametrize("read", [loaded, migrated, exported])
def test_mfccs_are_settled_from_their_audio(read):
    cuts = mfccs_from_arm()
    expected = [cut.compute_features(Mfcc()) for cut in cuts]
    streams = [(shared("lilcom") / f"mfcc-arm/{number}.llc").read_bytes() for number in range(3)]
    as_on_x86 = [lilcom_stream.decode(stream, fused=False) for stream in streams]
    assert 0.1 < max(np.abs(a - b).max() for a, b in zip(as_on_x86, expected, strict=True)) < 1000
    assert max(np.abs(a - b).max() for a, b in zip(read(cuts), expected, strict=True)) < 0.02


@pytest.mark.parametrize("source", ["lilcom_files", "chunkstore", "numpy_files"])
def test_exported_lilcom_reads_alike_in_both_arithmetics(tmp_path, source):
    (cut,) = feature_cuts(tmp_path / "feats", source, [1000])
    export(save("in.jsonl", [cut]), "out.jsonl", "new", to="lilcom_files", progress=False)
    (path,) = tmp_path.glob("new/**/*.llc")
    for fused in (False, True):
        assert np.abs(lilcom_stream.decode(path.read_bytes(), fused) - cut.load_features()).max() < 0.02
