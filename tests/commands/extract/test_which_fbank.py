"""Which implementation of Fbank an extraction runs, and that the choice leaves no trace in what it can resume."""

import json
import subprocess

import lhotse
import pytest

from lhotse_chunkstore import ExtractionError, Fbank, extract

from ...support import processes
from ...support.archives import damage
from ...support.data import ROOT, assert_same_bits, nearest_multiples
from ...support.manifests import lines
from .results import output

#: So fine that the stored values show which implementation gave them.
FINE = {"codec": "rice", "tick_power": -18}


def assert_stored(cuts, folder, extractor):
    for old, new in zip(cuts, output(folder), strict=True):
        assert_same_bits(new.load_features(), nearest_multiples(old.compute_features(extractor), FINE["tick_power"]))


@pytest.mark.parametrize("options", [{}, {"batch_duration": 5}])
@pytest.mark.parametrize("extractor", [None, "Fbank", lhotse.Fbank(), Fbank()])
def test_a_lossy_extraction_runs_ours(tmp_path, run, cuts, extractor, options):
    run(extractor=extractor, **FINE, **options)
    assert_stored(cuts, tmp_path, Fbank())


def test_a_subclass_is_run_as_it_is(tmp_path, run, cuts):
    run(extractor=type("Mine", (lhotse.Fbank,), {})(), **FINE)
    assert_stored(cuts, tmp_path, lhotse.Fbank())


@pytest.mark.parametrize("extractor", [None, lhotse.Fbank(), Fbank()])
def test_a_lossless_extraction_and_its_repair_run_lhotses(tmp_path, run, cuts, extractor):
    run(extractor=extractor, codec="lossless")
    stored = output(tmp_path)
    damage(stored[0].features.storage_path, stored[0].features.storage_key)
    assert run(stored, extractor=extractor, missing_only=True).extracted == 1
    for old, new in zip(cuts, output(tmp_path), strict=True):
        assert_same_bits(new.load_features(), old.compute_features(lhotse.Fbank()))


@pytest.mark.parametrize("codec", ["lilcom", "lossless"])
def test_ours_has_the_settings_of_lhotses(tmp_path, run, cuts, codec):
    config = lhotse.FbankConfig(low_freq=300)
    run(extractor=lhotse.Fbank(config), codec=codec)
    before = lines(tmp_path / "out.jsonl")
    assert run(extractor=Fbank(config), codec=codec).reused == len(cuts)
    assert lines(tmp_path / "out.jsonl") == before
    (saved,) = (tmp_path / "new").glob("*.yaml")
    assert "custom" not in saved.read_text()


def test_ours_is_refused_for_audio_at_another_rate_before_any_work(run, cuts):
    with pytest.raises(ExtractionError, match="the extractor is for 8000 Hz"):
        run(extractor=Fbank(lhotse.FbankConfig(sampling_rate=8000)))


EARLIER_JOBS = """
import json, os, sys
import lhotse, lhotse_chunkstore

assert lhotse_chunkstore.__file__.startswith(os.getcwd())
folder, jobs = sys.argv[1], json.loads(sys.argv[2])
for name, options in jobs.items():
    extractor = lhotse.Fbank() if name == "given" else None
    paths = (f"{folder}/{each}" for each in ("in.jsonl", f"{name}.jsonl", "new"))
    lhotse_chunkstore.extract(*paths, extractor=extractor, **options)
"""
OPTIONS = {"default": {}, "given": {"codec": "rice", "tick_power": -12}, "batched": {"batch_duration": 5}}


@pytest.mark.slow
@pytest.mark.parametrize("commit", [pytest.param("af8d82c", id="0.2.0"), pytest.param("65d4bc0", id="before ours")])
def test_what_an_earlier_release_extracted_with_lhotses_is_reused(tmp_path, cuts, commit):
    if subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs a clone whose history has commit {commit}")
    release = (tmp_path / "release").resolve()
    release.mkdir()
    processes.run("git", "archive", "--output", release / "release.tar", commit, "lhotse_chunkstore", cwd=ROOT)
    processes.run("tar", "xf", "release.tar", cwd=release)
    # Without its C code, which is not built here.
    settings = {"LHOTSE_CHUNKSTORE_KERNEL": "lilcom", "LHOTSE_CHUNKSTORE_NO_HOOK": "1"}
    processes.python(EARLIER_JOBS, tmp_path, json.dumps(OPTIONS), cwd=release, env=settings)
    for name, options in OPTIONS.items():
        manifest = tmp_path / f"{name}.jsonl"
        before, extractor = lines(manifest), Fbank() if name == "given" else None
        report = extract(tmp_path / "in.jsonl", manifest, tmp_path / "new", extractor=extractor, **options)
        assert (report.reused, report.extracted) == (len(cuts), 0) and lines(manifest) == before
