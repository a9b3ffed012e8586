"""The figures in the docs are those of the results in docs/results."""

import json
import shutil
import sys

import pytest

from ..support.cuts import audio_cuts
from ..support.data import ROOT
from ..support.processes import run

pytestmark = pytest.mark.slow

ROUGH = "A rough run"


def benchmark(*arguments, **options):
    return run(sys.executable, ROOT / "scripts/benchmark.py", *arguments, **options)


@pytest.fixture
def clone(tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    return tmp_path


def test_the_docs_show_the_saved_results():
    benchmark("render", "--check")


def test_a_new_figure_reaches_every_table_and_the_chart(clone):
    path = clone / "docs/results/speed.json"
    result = json.loads(path.read_text())
    result["microseconds"]["whole read"]["lilcom_chunky"] = 987_654
    path.write_text(json.dumps(result))

    stale = benchmark("render", "--check", "--root", clone, status=1).stderr
    assert "README.md" in stale and "performance.md" in stale and "size-against-time.png" in stale
    assert "soak.png" not in stale

    benchmark("render", "--root", clone)
    benchmark("render", "--check", "--root", clone)
    assert (clone / "README.md").read_text().count("987,654") == 1
    assert (clone / "docs/reference/performance.md").read_text().count("987,654") == 1


def test_a_figure_edited_by_hand_is_noticed(clone):
    readme = clone / "README.md"
    readme.write_text(readme.read_text().replace("| size, in bits per value", "| size, in bits per value | 1.00"))
    assert "README.md differs" in benchmark("render", "--check", "--root", clone, status=1).stderr


def test_a_missing_result_is_reported(clone):
    (clone / "docs/results/migration.json").unlink()
    assert "migration.json is missing" in benchmark("render", "--root", clone, status=1).stderr


@pytest.mark.parametrize("name", ["speed", "loading"])
def test_a_rough_run_prints_what_the_docs_would_show_and_is_labelled(clone, name):
    audio_cuts(clone / "speech", 3, seconds=(3.0, 4.0))
    printed = benchmark(name, clone / "speech", "--scale", "0.001", "--save", clone / "docs/results").stdout
    section = printed[printed.index(ROUGH) :]
    assert "3 utterances" in section

    benchmark("render", "--root", clone)
    assert section in (clone / "docs/reference/performance.md").read_text()
    assert f"{ROUGH}, at 0.001 of the full scale" in (clone / "README.md").read_text()


def test_a_rough_run_of_the_fields_has_every_entrant(tmp_path):
    audio_cuts(tmp_path / "speech", 3, seconds=(1.0, 2.0))
    printed = benchmark("fields", tmp_path / "speech", "--scale", "0.001", "--save", tmp_path).stdout
    assert ROUGH in printed and printed.count("| Lhotse's ") == 3 and printed.count("| ours ") == 8
