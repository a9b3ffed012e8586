"""The table on disk that the writer and the loader keep their large indexes in."""

import contextlib
from collections import defaultdict
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lhotse_chunkstore.storage import disk_table
from lhotse_chunkstore.storage.disk_table import DiskTable

KEYS = st.text("ab\0", max_size=3).map(str.encode) | st.binary(max_size=60)


@pytest.mark.parametrize("buckets", [1, 3, 1 << 20])
@given(st.lists(st.tuples(KEYS, st.binary(max_size=40))), st.lists(KEYS))
def test_it_gives_what_a_dict_of_lists_does(buckets, entries, other_keys):
    expected = defaultdict(list)
    with mock.patch.object(disk_table, "_BUCKETS", buckets), contextlib.closing(DiskTable()) as table:
        for key, value in entries:
            table.add(key, value)
            expected[key].append(value)
        for key in [*expected, *other_keys]:
            assert table.values(key) == expected[key]
