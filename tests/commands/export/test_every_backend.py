import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet, Features, MonoCut
from lhotse.features.io import WRITER_BACKENDS

from lhotse_chunkstore import ChunkStoreError, ChunkStoreWriter, LosslessChunkStoreWriter, export, migrate
from lhotse_chunkstore.backends.table import BACKENDS, exportable_types

from ...support.corpora import assert_same_custom_arrays, fbank_folder, size_of, with_custom_arrays
from ...support.cuts import feature_cut, feature_cuts
from ...support.data import assert_same_bits, logmel
from ...support.lilcom_files import lilcom_files
from ...support.manifests import cli, save
from ...support.processes import python
from ...support.versions import needs_lhotse_1_33

LILCOM = [name for name in exportable_types() if BACKENDS[name].takes_a_tick]
#: All but lilcom_url, which has the files of lilcom_files.
LOCAL = [name for name in exportable_types() if name != "lilcom_url"]
URL = pytest.param("lilcom_url", marks=needs_lhotse_1_33("whose reader of URLs takes a path without smart_open"))

#: Loads every array of some manifests where this package cannot be imported. check_install.sh uninstalls it instead.
WITHOUT_THE_PACKAGE = """
import sys, numpy
sys.modules["lhotse_chunkstore"] = None
from lhotse import CutSet
from lhotse.features.io import get_reader
assert get_reader("chunkstore") is None
for manifest in sys.argv[1:]:
    arrays = [cut.load_features() for cut in CutSet.from_file(manifest)]
    numpy.savez(manifest + ".npz", *arrays, *(cut.load_tokens() for cut in CutSet.from_file(manifest)))
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(cuts, to, **options):
    report = export(save("in.jsonl", cuts), "out.jsonl", "plain", to=to, progress=False, **options)
    return report, list(CutSet.from_file("out.jsonl"))


def largest_error(old, new):
    return max(np.abs(a.load_features() - b.load_features()).max() for a, b in zip(old, new, strict=True))


def test_every_file_writer_of_lhotse_is_a_target():
    own = {name for name, writer in WRITER_BACKENDS.items() if writer.__module__.startswith("lhotse.")}
    assert set(exportable_types()) == {name for name in own if "memory" not in name}


@pytest.mark.parametrize("to", [*LOCAL, URL])
def test_each_array_once_with_the_error_that_is_stated(tmp_path, to):
    cuts = with_custom_arrays(list(feature_cuts(tmp_path / "feats", "chunkstore_rice", [2, 500, 1234])), tmp_path)
    report, new = exported([*cuts, cuts[-1].truncate(offset=4.5, duration=2)], to)
    assert (report.cuts, report.arrays, report.exported) == (4, 9, 9)
    assert {cut.features.storage_type for cut in new} == {to}
    assert largest_error(cuts, new[:3]) == report.max_error <= 1.01 / 64
    assert (report.max_error > 0) == (to in LILCOM) == (f"{report.max_error:.6g} to each" in report.notes[0])
    assert_same_custom_arrays(CutSet.from_file("in.jsonl"), "out.jsonl")
    assert any("6 arrays that" in note for note in report.notes) == (not to.startswith("numpy"))
    again = exported(CutSet.from_file("in.jsonl").to_eager(), to)[0]
    assert (again.exported, again.reused, again.notes) == (0, 9, report.notes)
    cli("verify", "--all-backends", "out.jsonl")


@pytest.mark.slow
def test_the_results_load_without_this_package(tmp_path):
    cuts = with_custom_arrays(list(feature_cuts(tmp_path / "store/feats", "chunkstore", [30, 700])), tmp_path / "store")
    expected = [cut.load_features() for cut in cuts] + [cut.load_tokens() for cut in cuts]
    errors = {to: export(save("in.jsonl", cuts), f"{to}.jsonl", to, to=to).max_error for to in LOCAL}
    shutil.rmtree("store")
    manifests = [f"{to}.jsonl" for to in LOCAL]
    python(WITHOUT_THE_PACKAGE, *manifests, cwd=tmp_path, env={"LHOTSE_CHUNKSTORE_NO_HOOK": "1"})
    for to, error in errors.items():
        for old, new in zip(expected, np.load(f"{to}.jsonl.npz").values(), strict=True):
            assert (new.dtype, new.shape) == (old.dtype, old.shape) and np.abs(new - old).max() <= error


@pytest.mark.parametrize("backend", ["lilcom_chunky", "chunked_lilcom_hdf5", "lilcom_hdf5", "lilcom_files"])
def test_the_way_back_to_the_first_backend_adds_half_a_tick_and_only_once(tmp_path, backend):
    cuts = feature_cuts(tmp_path / "old/feats", backend, [1, 500, 1234])
    migrate(save("old.jsonl", cuts), "new.jsonl", "new", progress=False)
    report, back = exported(CutSet.from_file("new.jsonl"), backend)
    assert report.max_error == largest_error(cuts, back) <= 0.505 / 32
    migrate(save("back.jsonl", back), "newer.jsonl", "newer", progress=False)
    report = export("newer.jsonl", "again.jsonl", "again", to=backend, progress=False)
    assert report.max_error == largest_error(back, CutSet.from_file("again.jsonl")) == 0
    assert "No error was added" in report.notes[0]


@pytest.mark.parametrize("machine", ["x86", "arm"])
def test_streams_of_either_architecture_read_right_in_stock_lhotse_here(machine):
    values = np.load(lilcom_files() / f"written-on-{machine}.npy")
    seconds, storage = len(values) / 100, ("lilcom_files", str(lilcom_files()), f"written-on-{machine}.llc")
    cut = MonoCut("a", 0, seconds, 0, features=Features("fbank", *values.shape, 0.01, 16000, 0, seconds, *storage))
    report, (new,) = exported([cut], "lilcom_files")
    assert np.abs(new.load_features() - values).max() == report.max_error <= 1.01 / 64


def test_many_cuts_of_one_recording_take_its_space_once(tmp_path):
    (cut,) = feature_cuts(tmp_path / "store/feats", "chunkstore", [9000])
    exported([cut.truncate(offset=start, duration=8) for start in range(0, 80, 8)], "lilcom_chunky")
    assert size_of("plain") < 1.5 * size_of("store")


def with_late_nan():
    values = logmel(20_000)
    values[-1, 0] = np.nan
    return values


@pytest.mark.parametrize("to", ["lilcom_chunky", "chunked_lilcom_hdf5", "lilcom_files"])
@pytest.mark.parametrize(
    "make",
    [with_late_nan, lambda: logmel(50) * 1e9, lambda: logmel(50) / 1e9, lambda: logmel(50).astype(np.float16)],
    ids=["nan", "huge", "tiny", "float16"],
)
def test_features_that_lilcom_would_spoil_stay_exact(tmp_path, to, make):
    with LosslessChunkStoreWriter("feats") as writer:
        cuts = [feature_cut("odd", make(), writer), feature_cut("usual", logmel(50), writer)]
    cuts[0].features.type = "embedding"
    report, (odd, usual) = exported(cuts, to)
    assert (odd.features.storage_type, usual.features.storage_type) == (BACKENDS[to].stand_in, to)
    assert_same_bits(odd.load_features(), cuts[0].load_features())
    assert largest_error(cuts[1:], [usual]) == report.max_error


def test_an_array_keeps_its_own_tick_unless_told():
    with ChunkStoreWriter("feats", tick_power=-10) as writer:
        cuts = [feature_cut("a", logmel(700), writer)]
    assert 2**-12 < exported(cuts, "lilcom_chunky")[0].max_error < 2**-10
    assert 2**-4 < exported(cuts, "lilcom_chunky", tick_power=-2)[0].max_error < 2**-2
    refusal = cli("export", "in.jsonl", "out.jsonl", "plain", "--to", "numpy_files", "--tick-power", "-2", status=2)
    assert "keeps every bit" in refusal.output


def test_kaldi_finds_each_cuts_own_frames_under_its_id(tmp_path):
    kaldi = pytest.importorskip("kaldi_native_io")
    first, second = feature_cuts(tmp_path / "feats", "chunkstore", [900, 100])
    cuts = [
        first.truncate(offset=start, duration=2).with_id(name) for name, start in [("b", 1.234), ("B", 7), ("a", 0)]
    ]
    cuts += [second.with_id("é/x"), second.with_id("with space"), second.pad(2)]
    report, new = exported(cuts, "kaldiio")
    assert report.exported == 2 and largest_error(cuts, new) == 0
    assert "2 cuts have no line" in report.notes[-1]
    with kaldi.SequentialFloatMatrixReader("scp:plain/out.scp") as reader:
        found = {key: np.array(values) for key, values in reader}
    assert list(found) == ["B", "a", "b", "é/x"]
    for cut in cuts[:4]:
        assert_same_bits(found[cut.id], cut.load_features())


def test_a_cut_that_starts_just_before_its_features_gets_its_own_rows(tmp_path):
    (cut,) = feature_cuts(tmp_path / "feats", "chunkstore", [900])
    cut.features.start, cut.start, cut.duration = 1.2340625, 1.234, 2
    exported([cut], "kaldiio")
    assert Path("plain/out.scp").read_text().endswith("[0:199]\n")


def test_text_goes_where_it_can(tmp_path):
    (cut,) = feature_cuts(tmp_path / "feats", "chunkstore", [10])
    cut.words = WRITER_BACKENDS["numpy_files"]("words").store_array("words", np.array(["a", "bc"]))
    report, (new,) = exported([cut], "numpy_hdf5")
    assert list(new.load_words()) == ["a", "bc"] and "went to numpy_files" in report.notes[-1]


def test_two_manifests_never_share_a_script_file():
    cuts = fbank_folder(backend="chunkstore")
    save("data/fbank/cuts_dev.json", cuts["cuts_train.jsonl.gz"])
    assert "would write it" in cli("export", "data/fbank", "plain", "--to", "kaldiio", status=2).output


def test_a_script_file_of_the_users_is_not_replaced(tmp_path):
    cuts = save("in.jsonl", feature_cuts(tmp_path / "feats", "chunkstore", [10]))
    Path("feats.scp").write_text("a raw_fbank.1.ark:2\n")
    assert "feats.scp: it exists" in cli("export", cuts, "feats.jsonl", ".", "--to", "kaldiio", status=2).output
    assert Path("feats.scp").read_text() == "a raw_fbank.1.ark:2\n"


def test_a_folder():
    cuts = fbank_folder(backend="chunkstore")
    assert "5 manifests, 10 cuts, 5 arrays" in cli("export", "data/fbank", "plain", "--to", "kaldiio", "-j", 2).stdout
    for name, each in cuts.items():
        assert largest_error(each, CutSet.from_file(f"plain/{name}")) == 0
    scripts = {
        str(path.relative_to("plain")): len(path.read_text().splitlines()) for path in Path("plain").rglob("*.scp")
    }
    assert scripts == {"cuts_dev.scp": 1, "cuts_train.scp": 4, "split/cuts_train.1.scp": 2, "split/cuts_train.2.scp": 2}


def test_the_manifest_that_was_migrated_from_is_not_replaced(tmp_path):
    old = save("old.jsonl", feature_cuts(tmp_path / "old/feats", "lilcom_chunky", [10]))
    migrate(old, "new.jsonl", "new", progress=False)
    assert "--overwrite" in cli("export", "new.jsonl", old, "old", "--to", "lilcom_chunky", status=2).output
    assert os.listdir("old") == ["feats.lca"] and "feats.lca" in json.dumps(Path(old).read_text())


def test_an_ark_is_keyed_by_cut_id(tmp_path):
    kaldi = pytest.importorskip("kaldi_native_io")
    cuts = [cut.with_id(f"utt{i}") for i, cut in enumerate(feature_cuts(tmp_path / "feats", "chunkstore", [30, 40]))]
    exported(cuts, "kaldiio")
    (ark,) = Path("plain").glob("*.ark")
    with kaldi.SequentialFloatMatrixReader(f"ark:{ark}") as reader:
        assert {key: len(values) for key, values in reader} == {"utt0": 30, "utt1": 40}


@pytest.mark.parametrize("to", ["lilcom_chunky", "numpy_files", "kaldiio"])
@pytest.mark.parametrize("folder", ["file://{}/plain", " lead", "in side", "a:1", "| pipe", "a[1]", "a\nb", "a.tar"])
def test_an_export_loads_or_its_folder_is_refused_untouched(tmp_path, to, folder):
    cuts = feature_cuts(tmp_path / "feats", "chunkstore_rice", [30])
    save("in.jsonl", cuts)
    try:
        export("in.jsonl", "out.jsonl", folder.format(tmp_path), to=to, progress=False)
    except ChunkStoreError:
        assert folder[0] == "a" and sorted(os.listdir()) == ["feats.lcs", "in.jsonl"]
    else:
        assert largest_error(cuts, CutSet.from_file("out.jsonl")) < 0.02
