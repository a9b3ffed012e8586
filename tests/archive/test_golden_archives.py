"""What a release stored opens, whole, in every later one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from lhotse_chunkstore import Archive

from ..support.archives import store
from ..support.data import assert_same_bits

GOLDEN = Path(__file__).with_name("golden")


@pytest.mark.parametrize(
    ("name", "codecs"),
    [
        ("format-1", {"lossless", "lilcom", "lilcom-fused"}),
        ("format-1-rice", {"rice"}),
        ("format-1-time-axis", {"lossless", "lilcom", "rice"}),
    ],
)
def test_a_golden_archive_lists_reads_and_takes_an_append(tmp_path, kernel, name, codecs):
    path = shutil.copy(GOLDEN / f"{name}.lcs", tmp_path)
    store(path, [np.arange(3)], keep=True)
    *records, added = Archive(path)
    with np.load(GOLDEN / f"{name}.npz") as expected:
        assert [f"{record.key} {record.name}" for record in records] == list(expected)
        for record, values in zip(records, expected.values(), strict=True):
            assert_same_bits(record.read(), values)
    assert {record.codec for record in records} == codecs
    assert added.read().tolist() == [0, 1, 2]
