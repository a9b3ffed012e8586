"""``info`` and a dry run tell the size of other backends' arrays, and what Rice would take."""

import functools
import json
import os
import shlex
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Fbank
from lhotse.features.io import get_writer
from lhotse.utils import fastcopy

from lhotse_chunkstore import migrate
from lhotse_chunkstore.backends.base import ArrayReader, SourceArray
from lhotse_chunkstore.backends.table import backend_for
from lhotse_chunkstore.commands.estimate import ArrayToCopy, SizeEstimator

from ..support.corpora import fbank_folder, files_under, size_of, with_custom_arrays
from ..support.cuts import feature_cut, feature_cuts
from ..support.data import assert_within_half_tick, logmel, shared
from ..support.http import serving
from ..support.manifests import cli, save
from ..support.processes import python

BACKENDS = [
    "lilcom_chunky",
    "lilcom_hdf5",
    "chunked_lilcom_hdf5",
    "lilcom_files",
    "numpy_files",
    "numpy_hdf5",
    "kaldiio",
]
RICE = {"recompress": True, "codec": "rice"}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@functools.cache
def speech():
    return [Fbank().extract(*soundfile.read(path, dtype="float32")) for path in sorted(shared("speech").glob("*.flac"))]


def stored(arrays, backend="lilcom_chunky", name="feats"):
    Path("old").mkdir(exist_ok=True)
    with get_writer(backend)(f"old/{name}") as writer:
        return [feature_cut(f"{name}-{i}", array, writer) for i, array in enumerate(arrays)]


def info(*paths, status=0):
    return json.loads(cli("info", "--json", *paths, status=status).stdout)


def size_after(**options):
    migrate("old", "new", progress=False, **options)
    return sum(path.stat().st_size for path in Path("new").glob("*.lcs"))


def assert_foretold(cuts, within=0.05):
    save("old/cuts.jsonl", cuts)
    estimate = info("old")["other_backends"]["rice_bytes"]
    assert migrate("old", "new", dry_run=True, progress=False, **RICE).stored_bytes == estimate
    real = size_after(**RICE)
    print(f"ERROR {estimate / real - 1:+.2%}")
    assert estimate == pytest.approx(real, rel=within)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_speech_in_every_backend(backend):
    assert_foretold(stored(speech(), backend), within=0.02)
    files = [path for path in Path("old").rglob("*.*") if path.suffix not in (".jsonl", ".scp")]
    for path in ("old", "old/cuts.jsonl"):
        summary = info(path)
        assert summary["total_bytes"] == sum(each.stat().st_size for each in files)
        assert summary["other_backends"]["files"] == len(files)


def pieces(count, rows):
    joined, rng = np.concatenate(speech()), np.random.default_rng(0)
    return [joined[start : start + rows] for start in rng.integers(0, len(joined) - rows, count)]


def silence(rows, count=1):
    """No two are the same, or a writer would store them once."""
    arrays = np.full((count, rows, 80), -23.03, np.float32)
    arrays[:, 0, :4] += np.random.default_rng(0).uniform(0, 2, (count, 4))
    return list(arrays)


SKEWED = {
    "a long one after many short": lambda: [*pieces(1500, 10), np.concatenate(speech() * 2)],
    "a long one that starts silent": lambda: [np.concatenate([*silence(30_000), *speech()])],
    "every other one silent": lambda: [
        each for pair in zip(pieces(1024, 64), silence(64, 1024), strict=True) for each in pair
    ],
    "a few of speech before much silence": lambda: [*pieces(200, 100), *silence(100, 2000)],
    "single frames": lambda: pieces(2000, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("corpus", SKEWED)
def test_a_skewed_corpus(corpus):
    assert_foretold(stored(SKEWED[corpus]()))


def test_exact_arrays_shared_arrays_and_our_own_archives():
    cuts = [*stored([logmel(200, seed=i) for i in range(4)]), *stored([logmel(300)], "chunkstore", "ours")]
    cuts = with_custom_arrays(cuts, Path("old"), "numpy_files")
    respelt = fastcopy(cuts[0].features, storage_path=os.path.abspath(cuts[0].features.storage_path))
    assert_foretold([*cuts, cuts[1].truncate(duration=1), fastcopy(cuts[0], id="again", features=respelt)], within=0.01)
    summary = info("old")
    assert summary["other_backends"]["arrays"] == {"lilcom_chunky": 4, "numpy_files": 10} and summary["arrays"] == 1
    assert summary["total_bytes"] == size_of("old") - os.path.getsize("old/cuts.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"codec": "lossless"}, {"codec": "rice", "tick_power": -2}, {"codec": "rice", "trim": True}]
)
def test_a_dry_run_goes_by_its_options(options):
    (whole,) = stored([np.concatenate(speech())])
    save("old/cuts.jsonl", [whole.truncate(offset=offset, duration=20) for offset in (10, 100)])
    estimate = migrate("old", "new", dry_run=True, progress=False, recompress=True, **options).stored_bytes
    real = size_after(recompress=True, **options)
    print(f"ERROR {estimate / real - 1:+.2%}")
    assert estimate == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize("path", ["my data/", "my data/cuts_train.jsonl.gz", "."])
def test_the_command_that_info_gives_runs_as_written(tmp_path, monkeypatch, path):
    Path("recipe").mkdir()
    monkeypatch.chdir("recipe")
    cuts = fbank_folder("my data", "lilcom_chunky")["cuts_train.jsonl.gz"]
    before = files_under(".")
    text = cli("info", path).stdout
    assert files_under(".") == before
    (command,) = [shlex.split(line) for line in text.splitlines() if "lhotse-chunkstore migrate" in line]
    size = text.partition("with Rice       about ")[2].partition(",")[0]
    assert f"Encoded with the rice codec, they would take about {size}," in cli(*command[1:], "--dry-run").stdout
    cli(*command[1:])
    output = Path(command[3])
    manifest = output if output.is_file() else next(output.rglob("cuts_train.jsonl.gz"))
    for old, new in zip(cuts, CutSet.from_file(manifest), strict=True):
        assert new.features.storage_type == "chunkstore_rice"
        assert_within_half_tick(new.load_features(), old.load_features(), slack=1e-5)
    assert "with Rice" not in cli("info", output).stdout


def test_a_subset_is_not_taken_for_a_saving():
    cuts = stored([logmel(100, seed=i) for i in range(10)])
    text = cli("info", save("few.jsonl", cuts[:2])).stdout
    assert "the rest of their files is other arrays" in text
    assert info("few.jsonl")["other_backends"]["bytes_before_rice"] == pytest.approx(size_of("old") / 5, rel=0.05)


@pytest.mark.parametrize("options", [RICE, {"trim": True}, RICE | {"trim": True}])
def test_a_dry_run_of_a_subset_starts_from_the_size_that_the_real_run_does(options):
    cuts = stored([logmel(3000, seed=i) for i in range(10)])
    few = save("few.jsonl", [cut.truncate(offset=offset, duration=2) for cut in cuts[:2] for offset in (1, 22)])
    plan, real = (migrate(few, "new.jsonl", "new", progress=False, dry_run=dry, **options) for dry in (True, False))
    assert plan.source_bytes == pytest.approx(real.source_bytes, rel=0.02)


def test_bits_per_value_are_those_of_the_manifests_own_arrays():
    cuts = stored([logmel(1000, seed=i) for i in range(10)], "numpy_hdf5")
    assert "bits per value  32.0" in cli("info", save("few.jsonl", cuts[:2])).stdout


def test_info_advises_trimming_only_where_it_would_help():
    (whole,) = stored([logmel(1000)])
    assert "--trim" not in cli("info", save("whole.jsonl", [whole])).stdout
    assert "--trim" in cli("info", save("part.jsonl", [whole.truncate(duration=2)])).stdout


def test_manifests_that_share_cuts_count_them_once_and_each_get_a_command():
    cuts = stored([logmel(100, seed=i) for i in range(3)])
    summary = info(save("all.jsonl", cuts), save("few.jsonl", cuts[:2]))
    assert summary["cuts"] == 3
    assert [shlex.split(each)[2] for each in summary["other_backends"]["rice_commands"]] == ["all.jsonl", "few.jsonl"]


def test_a_missing_file_is_named_and_left_out():
    kept, lost = stored([logmel(100), logmel(200)]), stored([logmel(500)], name="lost")
    save("old/cuts.jsonl", kept + lost)
    os.remove("old/lost.lca")
    assert "old/lost.lca" in cli("info", "old", status=1).stderr
    estimate = info("old", status=1)["other_backends"]["rice_bytes"]
    assert estimate == pytest.approx(size_after(skip_errors=True, **RICE), rel=0.01)


def test_damage_in_the_sample_is_reported_and_does_not_shrink_the_estimate():
    save("old/cuts.jsonl", stored([logmel(100, seed=i) for i in range(10)]))
    intact = info("old")["other_backends"]["rice_bytes"]
    os.truncate("old/feats.lca", os.path.getsize("old/feats.lca") * 55 // 100)
    assert info("old", status=1)["other_backends"]["rice_bytes"] == pytest.approx(intact, rel=0.02)
    for text in (
        cli("info", "old", status=1).stderr,
        cli("migrate", "old", "new", "--recompress", "--dry-run").stdout,
    ):
        assert "5 of 10 sampled arrays could not be read" in text and "feats.lca" in text
    Path("old/feats.lca").write_bytes(bytes(100_000))
    result = cli("info", "old", status=1)
    assert "There is no estimate" in result.stderr and "100 kB" in result.stdout and "Rice" not in result.stdout


@pytest.mark.parametrize("backend, file", [("lilcom_chunky", "old/feats.lca"), ("lilcom_hdf5", "old/feats.h5")])
def test_files_with_no_manifest(backend, file):
    stored([logmel(100)], backend)
    for path in ("old", file):
        assert info(path)["total_bytes"] == os.path.getsize(file)
        assert "to see what Rice would take" in cli("info", path).stdout


def test_a_copied_folder_is_sized_as_a_copy():
    save("old/cuts.jsonl", stored([logmel(100)]))
    assert "relocate" not in cli("info", "old").stdout
    shutil.move("old", "copy")
    assert info("copy")["other_backends"]["bytes"] == os.path.getsize("copy/feats.lca")
    assert "`relocate` first" in cli("info", "copy").stdout


def test_no_url_is_fetched_and_no_command_run(tmp_path):
    at_url, piped, unknown = feature_cuts(tmp_path / "old/a", "lilcom_files", [50] * 3)
    with serving(tmp_path) as server:
        at_url.features.storage_type, at_url.features.storage_path = "lilcom_url", f"{server.url}/old/a"
        piped.features.storage_type, piped.features.storage_path = "kaldiio", "touch ran |"
        unknown.features.storage_type = "unheard_of"
        text = cli("info", save("cuts.jsonl", [at_url, piped, unknown])).stdout
        assert not server.requests and not os.path.exists("ran")
    assert "not counted     3 arrays" in text and "0 B" not in text


@pytest.mark.slow
def test_info_imports_neither_lhotse_nor_torch(tmp_path):
    save("old/cuts.jsonl", [*stored([logmel(100)]), *stored([logmel(100)], "chunkstore", "ours")])
    code = "import sys; from lhotse_chunkstore.cli import main; main(standalone_mode=False); print(*sys.modules)"
    printed = python(code, "info", "old", cwd=tmp_path).stdout
    assert "with Rice" in printed and not {"lhotse", "torch"} & set(printed.split())


@pytest.mark.slow
def test_the_work_does_not_grow_with_the_corpus(monkeypatch):
    opened, open_array = [], ArrayReader.open
    monkeypatch.setattr(ArrayReader, "open", lambda *given: opened.append(given[1].key) or open_array(*given))
    save("old/cuts.jsonl", stored([logmel(2)] * 3000))
    assert info("old")["other_backends"]["rice_bytes"] and 500 < len(opened) <= 1024

    def memory(count):
        estimator, backend = SizeEstimator(), backend_for("lilcom_chunky")
        tracemalloc.start()
        for number in range(count):
            estimator.add(ArrayToCopy(SourceArray(backend, "feats.lca", str(number)), 0, 80_000))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert memory(40_000) < 1.5 * memory(4000)
