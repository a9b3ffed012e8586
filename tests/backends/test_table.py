"""Each format can be read with no job around it. The tests of migration cover damaged and unusual files."""

import contextlib
import pickle
import sqlite3

import lilcom
import numpy as np
import pytest

from lhotse_chunkstore.backends.base import Values
from lhotse_chunkstore.backends.files import OpenFile
from lhotse_chunkstore.backends.finder import Finder
from lhotse_chunkstore.manifests.references import Address

from ..support.cuts import feature_cuts
from ..support.data import assert_same_bits

LILCOM = ["lilcom_chunky", "lilcom_files", "lilcom_hdf5", "chunked_lilcom_hdf5"]
PLAIN = ["numpy_files", "numpy_hdf5", "kaldiio"]


@pytest.mark.parametrize("storage_type", LILCOM + PLAIN)
def test_a_format_gives_what_lhotse_loads(tmp_path, storage_type):
    cuts = feature_cuts(tmp_path / "feats", storage_type, [1, 30, 1200], bins=8)
    with contextlib.closing(sqlite3.connect(":memory:")) as scratch, OpenFile() as open_file:
        finder = Finder(scratch)
        for cut in cuts:
            address = finder.canonical(Address(storage_type, str(cut.features.storage_path), cut.features.storage_key))
            assert finder.state(address).stamp
            source = pickle.loads(pickle.dumps(finder.source_array(address)))
            opened = source.format.open(source.path, source.key, open_file)
            assert isinstance(opened, Values) == (storage_type in PLAIN)
            if storage_type in PLAIN:
                array = opened.read_rows(0, opened.shape[0])
            else:
                array = np.concatenate([lilcom.decompress(stream) for stream in opened.read(0, len(opened))])
            assert_same_bits(array, cut.load_features())
