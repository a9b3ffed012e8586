"""Earlier releases, taken from git, meet the records that were added after them."""

import subprocess

import pytest

from lhotse_chunkstore.codec.table import RICE

from ..support.archives import store
from ..support.data import ROOT, logmel
from ..support.processes import python, run

READER = """
import os, sys
import lhotse_chunkstore
from lhotse_chunkstore import ChunkStoreReader, UnsupportedFormatError

assert lhotse_chunkstore.__file__.startswith(os.getcwd())
path, known_key, new_key = sys.argv[1:]
print(ChunkStoreReader(path).read(known_key).shape)
for window in [(0, None), (3, 9)]:
    try:
        ChunkStoreReader(path).read(new_key, *window)
    except UnsupportedFormatError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("commit", "new", "words"), [("45358ff", {"codec": RICE}, "codec 3"), ("be60026", {"time_axis": 1}, "flags 0x1")]
)
def test_it_asks_for_an_upgrade_and_still_reads_the_other_records(tmp_path, commit, new, words):
    if subprocess.run(["git", "cat-file", "-e", commit], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs a clone whose history has commit {commit}")
    run("git", "archive", "--output", tmp_path / "release.tar", commit, cwd=ROOT)
    run("tar", "xf", "release.tar", cwd=tmp_path)
    path = tmp_path / "a.lcs"
    keys = store(path, [logmel(100)]) + store(path, [logmel(100)], keep=True, **new)
    # Without its C code, which is not built here.
    settings = {"LHOTSE_CHUNKSTORE_KERNEL": "lilcom", "LHOTSE_CHUNKSTORE_NO_HOOK": "1"}
    shape, *errors = python(READER, path, *keys, cwd=tmp_path.resolve(), env=settings).stdout.splitlines()
    assert shape == "(100, 80)" and len(errors) == 2
    assert all(str(path) in error and words in error and "Upgrade lhotse-chunkstore" in error for error in errors)
