"""The commands, on arrays with time on another axis than 0."""

import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet, MonoCut, SupervisionSegment
from lhotse.array import TemporalArray
from lhotse.features.io import get_writer

from lhotse_chunkstore import Archive, ExportError, MigrationError, export, migrate
from lhotse_chunkstore.commands.show import show

from ..support.archives import damage
from ..support.cuts import feature_cuts
from ..support.data import assert_same_bits, logmel
from ..support.manifests import cli, findings

TOKENS = np.random.default_rng(0).integers(1024, size=(8, 3000))
FLOATS = np.ascontiguousarray(logmel(3000, 20).T)
#: The frames of each cut. The last loads all but one, as Lhotse's rounding often has it.
WINDOWS = [(0, 3000), (0, 100), (1000, 1200), (2900, 3000), (0, 2999)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(storage_type, array, axis=1, tell_the_writer=False, path="source"):
    """Returns a manifest and its values. A writer of ours that is not told the axis stores as 0.2.0 did."""
    with get_writer(storage_type)(path) as writer:
        if tell_the_writer:
            manifest = writer.store_array("a", array.copy(), 0.01, axis)
        else:
            manifest = TemporalArray(writer.store_array("a", array.copy()), axis, 0.01, 0)
    return manifest, manifest.array.load()


def save(manifest, windows=WINDOWS, path="in.jsonl"):
    cuts = [MonoCut(f"{a}-{b}", a / 100, (b - a) / 100, 0, custom={"tokens": manifest}) for a, b in windows]
    CutSet.from_cuts(cuts).to_file(path)


def assert_loads(path, whole, windows=WINDOWS, axis=1, error=0):
    for cut, window in zip(CutSet.from_file(path), windows, strict=True):
        values, expected = cut.load_tokens(), whole.take(range(*window), axis)
        assert (values.shape, values.dtype) == (expected.shape, expected.dtype)
        assert np.abs(values - expected).max() <= error


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize(
    ("storage_type", "array", "axis"),
    [
        ("numpy_hdf5", TOKENS, 1),
        ("numpy_files", TOKENS.reshape(2, 4, 3000), -1),
        ("chunkstore", TOKENS, 1),
        ("chunkstore", FLOATS, 1),
        ("chunkstore_rice", FLOATS.reshape(4, 3000, 5), 1),
        ("lilcom_files", FLOATS, 1),
        ("lilcom_chunky", FLOATS, 1),
    ],
)
def test_migrate_gives_an_exact_copy_that_is_cut_by_time(storage_type, array, axis, trim):
    manifest, whole = stored(storage_type, array, axis)
    windows = WINDOWS[1:4] if trim else WINDOWS
    save(manifest, windows)
    findings("--all-backends", "in.jsonl", status=0)
    report = migrate("in.jsonl", "out.jsonl", "new", trim=trim)
    assert_loads("out.jsonl", whole, windows, axis)
    assert any("lossless, which is larger" in note for note in report.notes) == (array.dtype.kind == "f")
    assert sum(cut.tokens.num_frames for cut in CutSet.from_file("out.jsonl")) == (416 if trim else 15000)
    findings("out.jsonl", "new", status=0)
    assert migrate("in.jsonl", "out.jsonl", "new", trim=trim).copied == 0


def test_recompressing_keeps_it_lossy():
    manifest, whole = stored("lilcom_chunky", FLOATS)
    save(manifest)
    migrate("in.jsonl", "out.jsonl", "new", recompress=True, codec="rice")
    assert_loads("out.jsonl", whole, error=1 / 64)
    assert CutSet.from_file("out.jsonl")[0].tokens.array.storage_type == "chunkstore_rice"


def test_a_record_that_has_the_axis_is_copied_chunk_for_chunk():
    manifest, whole = stored("chunkstore", FLOATS, tell_the_writer=True)
    save(manifest)
    migrate("in.jsonl", "out.jsonl", "new")
    assert CutSet.from_file("out.jsonl")[0].tokens.array.storage_key == manifest.array.storage_key
    save(manifest, WINDOWS[2:3])
    migrate("in.jsonl", "trimmed.jsonl", "trimmed", trim=True)
    assert_loads("trimmed.jsonl", whole, WINDOWS[2:3])
    (cut,) = CutSet.from_file("trimmed.jsonl")
    assert cut.tokens.array.storage_type == "chunkstore" and cut.tokens.num_frames < 1000


def test_a_record_in_the_folder_that_lacks_the_axis_is_copied():
    manifest, whole = stored("chunkstore", TOKENS, path="new/source")
    save(manifest)
    assert migrate("in.jsonl", "out.jsonl", "new").copied == 1
    assert_loads("out.jsonl", whole)


def test_each_axis_of_one_source_gets_a_copy_and_the_journal_tells_them_apart():
    manifest, whole = stored("numpy_files", TOKENS.reshape(120, 200), 0)
    save(manifest, [(10, 20)])
    migrate("in.jsonl", "first.jsonl", "new")
    (cut,) = CutSet.from_file("in.jsonl")
    cut.across = replace(manifest, temporal_dim=1)
    CutSet.from_cuts([cut]).to_file("both.jsonl")
    for copied in (1, 0):
        assert migrate("both.jsonl", "out.jsonl", "new").copied == copied
        (cut,) = CutSet.from_file("out.jsonl")
        assert_same_bits(cut.load_tokens(), whole[10:20])
        assert_same_bits(cut.load_across(), whole[:, 10:20])
        shutil.rmtree("source", ignore_errors=True)


@pytest.mark.parametrize("shape", [[8, 3001], [8, 1, 3000]])
def test_an_array_of_another_shape_is_refused(shape):
    manifest, _ = stored("numpy_files", TOKENS, -1)
    manifest.array.shape = shape
    save(manifest, WINDOWS[2:3])
    with pytest.raises(MigrationError, match=r"array has shape \(8, 3000\)"):
        migrate("in.jsonl", "out.jsonl", "new")
    with pytest.raises(ExportError, match=r"array has shape \(8, 3000\)"):
        export("in.jsonl", "out.jsonl", "new", to="numpy_files")


def test_a_temporary_file_that_fails_is_not_blamed_on_the_source(monkeypatch):
    save(stored("numpy_files", np.zeros((8, 200_000), "i8"))[0])
    monkeypatch.setattr(tempfile, "tempdir", "absent")
    with pytest.raises(MigrationError, match="absent.*temporary file") as caught:
        migrate("in.jsonl", "out.jsonl", "new", skip_errors=True)
    assert "Restore" not in str(caught.value)


def kinds_found():
    return {each["kind"] for each in findings("in.jsonl")["findings"]}


def test_ls_info_and_relocate_see_the_users_shape():
    save(stored("chunkstore", TOKENS, tell_the_writer=True, path="data/source")[0])
    assert " 8x3000 " in cli("ls", "in.jsonl").stdout
    assert json.loads(cli("info", "--json", "in.jsonl").stdout)["frames"] == 3000
    shutil.move("data", "moved")
    cli("relocate", "in.jsonl", "out.jsonl", "--from", "data", "--to", "moved")
    assert_loads("out.jsonl", TOKENS)


def test_verify_finds_damage_and_a_transposed_shape():
    manifest, _ = stored("chunkstore", TOKENS, tell_the_writer=True)
    save(replace(manifest, array=replace(manifest.array, shape=[3000, 8])))
    assert kinds_found() == {"manifest"}
    save(manifest)
    findings("in.jsonl", status=0)
    damage("source.lcs", manifest.array.storage_key)
    assert kinds_found() == {"corrupt"}


@pytest.mark.parametrize("to", ["numpy_hdf5", "lilcom_chunky", "lilcom_files"])
@pytest.mark.parametrize(("storage_type", "array"), [("chunkstore", FLOATS), ("numpy_files", TOKENS)])
def test_export_gives_each_cut_what_it_loaded(storage_type, array, to):
    manifest, whole = stored(storage_type, array, tell_the_writer=True)
    save(manifest)
    report = export("in.jsonl", "out.jsonl", "plain", to=to)
    assert report.max_error < 1 / 60
    assert_loads("out.jsonl", whole, error=report.max_error)
    assert export("in.jsonl", "out.jsonl", "plain", to=to).reused == len(WINDOWS)


def test_export_serves_tracks_supervisions_and_starts_between_frames():
    manifest, _ = stored("chunkstore", TOKENS, tell_the_writer=True)
    supervision = SupervisionSegment("s", "r", 0.5, 0.3, custom={"tokens": manifest})
    (cut,) = feature_cuts(Path("features"), "numpy_files", [300])
    cut = replace(cut, duration=1, supervisions=[supervision], custom={"tokens": manifest})
    cuts = [replace(cut, id=str(start), start=start) for start in (1.004, 1.006)]
    cuts.append(cuts[0].pad(duration=2, pad_value_dict={"tokens": -1}))
    CutSet.from_cuts(cuts).to_file("in.jsonl")
    export("in.jsonl", "out.jsonl", "plain", to="numpy_files")
    for before, after in zip(cuts, CutSet.from_file("out.jsonl"), strict=True):
        assert_same_bits(after.load_tokens(), before.load_tokens())
        assert_same_bits(after.supervisions[0].load_tokens(), TOKENS[:, 50:80])


def test_export_refuses_a_cut_with_fewer_frames_than_axis_0_has_rows():
    save(stored("chunkstore", TOKENS, tell_the_writer=True)[0], [(10, 17)])
    with pytest.raises(ExportError, match="stock Lhotse cuts axis 0.*time on axis 0"):
        export("in.jsonl", "out.jsonl", "plain", to="numpy_files")


def test_show_saves_a_window_in_the_users_order():
    stored("chunkstore", TOKENS, tell_the_writer=True)
    for start, stop in [(100, 200), (5, 5)]:
        show("source.lcs", Archive("source.lcs")[0].key, "a.npy", start, stop, True, "")
        assert_same_bits(np.load("a.npy"), TOKENS[:, start:stop])


@pytest.mark.parametrize(("array", "axis"), [(TOKENS, 1), (TOKENS.reshape(2, 4, 3000), -1), (FLOATS, 1)])
def test_lhotse_loads_the_right_window_of_a_record_that_lacks_the_axis(array, axis):
    manifest, whole = stored("chunkstore", array, axis)
    windows = [*WINDOWS, (1, 3), (0, 8)]
    save(manifest, windows)
    assert_loads("in.jsonl", whole, windows, axis)
    assert "another axis" not in cli("verify", "in.jsonl").output


def test_the_manifests_axis_holds_against_the_records():
    manifest, whole = stored("chunkstore", TOKENS, tell_the_writer=True)
    save(replace(manifest, temporal_dim=0), [(2, 5)])
    assert_loads("in.jsonl", whole, [(2, 5)], axis=0)


def test_verify_names_the_cuts_that_need_migrating():
    save(stored("numpy_hdf5", TOKENS)[0])
    assert "5 cuts have an array that Lhotse would cut along another axis" in cli("verify", "in.jsonl").output
    migrate("in.jsonl", "out.jsonl", "new")
    assert "another axis" not in cli("verify", "out.jsonl").output


def test_cuts_are_not_skipped_while_a_copy_without_the_axis_is_all_that_is_left():
    manifest, _ = stored("numpy_files", TOKENS, 0)
    save(manifest)
    migrate("in.jsonl", "out.jsonl", "new")  # the journal is now as 0.2.0 left it, whatever the axis
    before = Path("out.jsonl").read_text()
    save(replace(manifest, temporal_dim=1))
    shutil.rmtree("source")
    with pytest.raises(MigrationError, match=r"copied it to migrated-.*output manifest"):
        migrate("in.jsonl", "out.jsonl", "new", skip_errors=True)
    assert Path("out.jsonl").read_text() == before


def test_a_shar_member_that_lhotse_cut_along_the_wrong_axis_is_refused():
    manifest, _ = stored("numpy_hdf5", TOKENS)
    cut = MonoCut("a", 0.05, 0.25, 0, custom={"tokens": manifest})
    Path("shar").mkdir()
    CutSet.from_cuts([cut]).to_shar("shar", {"tokens": "numpy"})
    assert "has shape (3, 3000)" in cli("verify", "shar", status=1).output
    with pytest.raises(MigrationError, match=r"has shape \(3, 3000\)"):
        migrate("shar", "new")
