import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lhotse import CutSet

from lhotse_chunkstore import export

from ...support.cuts import feature_cuts
from ...support.data import assert_same_bits
from ...support.manifests import cli, save
from ...support.processes import python

#: It is killed as it writes its 300th array, which is in its second task.
KILLED = """
import itertools, os, signal, sys
from lhotse_chunkstore import export
from lhotse_chunkstore.commands.export import _TaskFiles
write, count = _TaskFiles.write, itertools.count(1)
_TaskFiles.write = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if next(count) == 300 else write(*given)
export("in.jsonl", "out.jsonl", "plain", to=sys.argv[1], progress=False)
"""
FULL_DISK = f"""
import resource, signal, sys
from lhotse_chunkstore.cli import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
sys.dont_write_bytecode = True  # the limit would cut a .pyc file off
resource.setrlimit({resource.RLIMIT_FSIZE}, (300_000, 300_000))
main(["export", "in.jsonl", "out.jsonl", "plain", "--to", sys.argv[1]])
"""


@pytest.fixture
def cuts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cuts = list(feature_cuts(tmp_path / "feats", "chunkstore", [10] * 400))
    save("in.jsonl", cuts)
    return cuts


def run(to, **options):
    return export("in.jsonl", "out.jsonl", "plain", to=to, progress=False, **options)


def assert_exported(cuts):
    for old, new in zip(cuts, CutSet.from_file("out.jsonl"), strict=True):
        assert_same_bits(new.load_features(), old.load_features())
    assert not list(Path("plain").glob(".*.partial"))


@pytest.mark.parametrize("to", ["numpy_hdf5", "lilcom_chunky", "numpy_files"])
@pytest.mark.slow
def test_a_killed_export_carries_on_and_clears_up(tmp_path, cuts, to):
    python(KILLED, to, cwd=tmp_path, status=-signal.SIGKILL)
    assert not os.path.exists("out.jsonl") and list(Path("plain").glob(".*.partial"))
    report = run(to)
    assert (report.reused, report.exported) == (256, 144)
    assert_exported(cuts)


@pytest.mark.parametrize("to", ["numpy_hdf5", "kaldiio"])
@pytest.mark.slow
def test_a_full_disk_stops_it_with_a_message(tmp_path, cuts, to):
    errors = python(FULL_DISK, to, cwd=tmp_path, status=2).stderr
    assert "cannot write the exported arrays" in errors and "Traceback" not in errors
    run(to)
    assert_exported(cuts)


@pytest.mark.parametrize("to", ["numpy_hdf5", "lilcom_chunky", "kaldiio"])
def test_a_damaged_copy_is_exported_again(cuts, to):
    run(to)
    path = max(Path("plain").glob("exported-*"), key=os.path.getsize)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert run(to).exported == 1
    assert_exported(cuts)


def test_on_an_executor(cuts):
    with ThreadPoolExecutor(2) as executor:
        assert run("lilcom_hdf5", executor=executor).exported == 400
    assert_exported(cuts)


def test_a_damaged_source_is_named_or_skipped(cuts):
    os.truncate("feats.lcs", os.path.getsize("feats.lcs") - 100)
    command = ["export", "in.jsonl", "out.jsonl", "plain", "--to", "lilcom_chunky"]
    assert "line 400, cut 'feats-399'" in cli(*command, status=2).output
    cli(*command, "--skip-errors", status=1)
    assert_exported(cuts[:-1])
