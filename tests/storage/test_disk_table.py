"""The table on disk that the writer and the loader keep their large indexes in."""

from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lhotse_chunkstore.storage.disk_table import DiskTable

from ..support import tuning

KEYS = st.text("ab\0", max_size=3).map(str.encode) | st.binary(max_size=60)


@pytest.mark.parametrize("buckets", [1, 3, 1 << 20])
@given(st.lists(st.tuples(KEYS, st.binary(max_size=40))), st.lists(KEYS))
def test_it_gives_what_a_dict_of_lists_does(buckets, entries, other_keys):
    expected = defaultdict(list)
    with pytest.MonkeyPatch.context() as patch:
        tuning.tune(patch.setattr, table_buckets=buckets)
        table = DiskTable()
        for key, value in entries:
            table.add(key, value)
            expected[key].append(value)
        for key in [*expected, *other_keys]:
            assert table.values(key) == expected[key]
        table.close()
