"""The first release, taken from git, meets a Rice record."""

import subprocess

import pytest

from lhotse_chunkstore.codec.table import RICE

from ..support.archives import store
from ..support.data import ROOT, logmel
from ..support.processes import python, run

COMMIT = "45358ff"

READER = """
import os, sys
import lhotse_chunkstore
from lhotse_chunkstore import ChunkStoreReader, UnsupportedFormatError

assert lhotse_chunkstore.__file__.startswith(os.getcwd())
path, lilcom_key, rice_key = sys.argv[1:]
print(ChunkStoreReader(path).read(lilcom_key).shape)
for window in [(0, None), (3, 9)]:
    try:
        ChunkStoreReader(path).read(rice_key, *window)
    except UnsupportedFormatError as error:
        print(error)
"""


@pytest.mark.slow
def test_it_asks_for_an_upgrade_and_still_reads_the_other_records(tmp_path):
    if subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs a clone whose history has commit {COMMIT}")
    run("git", "archive", "--output", tmp_path / "release.tar", COMMIT, cwd=ROOT)
    run("tar", "xf", "release.tar", cwd=tmp_path)
    path = tmp_path / "a.lcs"
    keys = store(path, [logmel(100)]) + store(path, [logmel(100)], keep=True, codec=RICE)
    # Without its C code, which is not built here.
    settings = {"LHOTSE_CHUNKSTORE_KERNEL": "lilcom", "LHOTSE_CHUNKSTORE_NO_HOOK": "1"}
    shape, *errors = python(READER, path, *keys, cwd=tmp_path.resolve(), env=settings).stdout.splitlines()
    assert shape == "(100, 80)" and len(errors) == 2
    assert all(str(path) in error and "codec 3" in error and "Upgrade lhotse-chunkstore" in error for error in errors)
