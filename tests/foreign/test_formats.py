"""Each format can be read with no job around it. The tests of migration cover damaged and unusual files."""

import pickle

import lilcom
import numpy as np
import pytest

from lhotse_chunkstore.foreign.base import Values
from lhotse_chunkstore.foreign.files import OpenFile, look_at
from lhotse_chunkstore.foreign.formats import format_for

from ..support.cuts import feature_cuts
from ..support.data import assert_same_bits

LILCOM = ["lilcom_chunky", "lilcom_files", "lilcom_hdf5", "chunked_lilcom_hdf5"]
PLAIN = ["numpy_files", "numpy_hdf5", "kaldiio"]


@pytest.mark.parametrize("storage_type", LILCOM + PLAIN)
def test_a_format_gives_what_lhotse_loads(tmp_path, storage_type):
    cuts = feature_cuts(tmp_path / "feats", storage_type, [1, 30, 1200], bins=8)
    reader = pickle.loads(pickle.dumps(format_for(storage_type)))
    with OpenFile() as open_file:
        for cut in cuts:
            path, key = str(cut.features.storage_path), cut.features.storage_key
            assert reader.state(path, key, look_at).stamp
            opened = reader.open(path, key, open_file)
            assert isinstance(opened, Values) == (storage_type in PLAIN)
            if storage_type in PLAIN:
                array = opened.read_rows(0, opened.shape[0])
            else:
                streams = opened.read(0, len(opened))
                array = np.concatenate([lilcom.decompress(stream, dtype=np.float32) for stream in streams])
            assert_same_bits(array, cut.load_features().astype(np.float32))
