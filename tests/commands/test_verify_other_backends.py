import os
from pathlib import Path

import numpy as np
import pytest
from lhotse import Features, MonoCut
from lhotse.features.io import get_writer

from lhotse_chunkstore.codec.lilcom_stream import machine_is_fused

from ..support.corpora import fbank_folder
from ..support.cuts import feature_cut, feature_cuts
from ..support.data import logmel
from ..support.lilcom_files import lilcom_files
from ..support.manifests import cli, findings, lines, save

BACKENDS = [
    "lilcom_chunky",
    "lilcom_files",
    "lilcom_hdf5",
    "chunked_lilcom_hdf5",
    "numpy_files",
    "numpy_hdf5",
    "kaldiio",
]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(backend, *arrays):
    with get_writer(backend)("feats") as writer:
        return save("cuts.jsonl", [feature_cut(f"cut-{i}", array, writer) for i, array in enumerate(arrays)])


def found(*arguments):
    return [(each["name"], each["kind"]) for each in findings("--all-backends", *arguments)["findings"]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_array_is_read_once_or_said_to_be_unchecked(backend):
    fbank_folder(backend=backend)
    report = findings("data/fbank", "--all-backends", "-j", 2, status=0)
    assert (report["arrays"], report["unchecked_arrays"], report["cuts"]) == (5, 0, 9)
    assert findings("data/fbank", status=0) == report
    assert "nothing was checked" in cli("verify", "data/fbank", "--archives-only", status=2).output


def test_a_truncated_lca_names_its_cuts():
    manifest = stored("lilcom_chunky", *(logmel(600, seed=seed) for seed in range(4)))
    os.truncate("feats.lca", os.path.getsize("feats.lca") * 6 // 10)
    assert found(manifest, "--sound", "sound.jsonl") == [("cut-2", "truncated"), ("cut-3", "truncated")]
    assert [cut["id"] for cut in lines(Path("sound.jsonl"))] == ["cut-0", "cut-1"]
    assert "2 cuts affected: 'cut-2', 'cut-3'" in cli("verify", "--all-backends", manifest, status=1).stdout


def test_whatever_fails_or_blows_up_in_lhotse_is_found(tmp_path):
    cuts = list(feature_cuts(tmp_path / "feats", "lilcom_chunky", [600] * 40))
    data, rng = bytearray(Path("feats.lca").read_bytes()), np.random.default_rng(0)
    for cut in cuts[1::2]:
        offset, size, _ = map(int, cut.features.storage_key.split(","))
        data[offset + rng.integers(20, size)] ^= 1 << rng.integers(8)
    Path("feats.lca").write_bytes(data)

    def fails(cut):
        try:
            return not np.abs(cut.load_features()).max() < 1000
        except (ValueError, RuntimeError):
            return True

    failing = [cut.id for cut in cuts if fails(cut)]
    assert len(failing) > 5 and found(save("cuts.jsonl", cuts)) == [(name, "corrupt") for name in failing]


@pytest.mark.parametrize(
    ("backend", "file", "harm", "kind"),
    [
        ("lilcom_files", "feats/cut/cut-0.llc", os.remove, "missing"),
        ("numpy_files", "feats/cut/cut-0.npy", lambda path: os.truncate(path, 500), "corrupt"),
        ("numpy_hdf5", "feats.h5", lambda path: os.truncate(path, 500), "corrupt"),
        ("kaldiio", "feats/feats.ark", lambda path: os.truncate(path, 500), "corrupt"),
    ],
)
def test_damage_in_other_backends(backend, file, harm, kind):
    manifest = stored(backend, logmel(100))
    harm(file)
    assert found(manifest) == [("cut-0", kind)]


def test_an_overwritten_file_shows_in_its_shapes():
    manifest = Path(stored("numpy_hdf5", logmel(100))).rename("first.jsonl")
    stored("numpy_hdf5", logmel(70))
    assert found(manifest) == [("cut-0", "manifest")]


def test_values_that_blew_up_before_they_were_copied():
    assert found(stored("numpy_files", logmel(50), logmel(50) * 1e20)) == [("cut-1", "corrupt")]


def test_files_from_the_other_architecture_are_said_to_be_so():
    cuts, other = [], "x86" if machine_is_fused() else "arm"
    for machine in ("x86", "arm"):
        shape = np.load(lilcom_files() / f"written-on-{machine}.npy").shape
        seconds, storage = shape[0] / 100, ("lilcom_files", str(lilcom_files()), f"written-on-{machine}.llc")
        features = Features("fbank", *shape, 0.01, 16000, 0, seconds, *storage)
        cuts.append(MonoCut(machine, 0, seconds, 0, features=features))
    assert found(save("cuts.jsonl", cuts)) == [(other, "architecture")]
    summary = cli("verify", "--all-backends", "cuts.jsonl", status=1).stdout
    assert "the other architecture" in summary and "To repair" not in summary


@pytest.mark.parametrize("backend", ["numpy_hdf5", "chunkstore", "chunkstore_rice", "chunkstore_lossless"])
@pytest.mark.filterwarnings("ignore:.*an array has non-finite values")  # the writer's own
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_values_that_are_not_finite_are_damage_in_log_mel_and_a_note_elsewhere(backend, value):
    odd = logmel(50)
    odd[30, 3] = value
    manifest = Path(stored(backend, logmel(50), odd))
    assert [(each["kind"], each["name"]) for each in findings(manifest)["findings"]] == [("corrupt", "cut-1")]
    manifest.write_text(manifest.read_text().replace("kaldi-fbank", "embedding"))
    (note,) = findings(manifest, status=0)["notes"]
    assert "NaN or infinite" in note and note.endswith(": 'cut-1'.")
    if backend.startswith("chunkstore"):
        assert "1 record holds NaN" in cli("verify", "feats.lcs").stdout


def test_a_backend_with_no_reader_is_not_called_damage():
    manifest = Path(stored("numpy_hdf5", logmel(10)))
    manifest.write_text(manifest.read_text().replace("numpy_hdf5", "in_house"))
    assert "--import" in cli("verify", "--all-backends", manifest, status=2).output
