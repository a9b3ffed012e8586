"""Each backend of the table can be read with no job around it. tests/test_contract.py covers damage."""

import pickle

import numpy as np
import pytest
from lhotse.features import io as lhotse_io

from lhotse_chunkstore.backends.base import ArrayReader, SourceArray
from lhotse_chunkstore.backends.table import BACKENDS, Finder
from lhotse_chunkstore.manifests.references import Address

from ..support.cuts import feature_cuts
from ..support.data import assert_same_bits
from ..support.manifests import lines

#: Shar has no writer of this kind, and that of lilcom_url needs a URL.
WRITABLE = [name for name in BACKENDS if name in lhotse_io.WRITER_BACKENDS and name != "lilcom_url"]


@pytest.mark.parametrize("storage_type", WRITABLE)
def test_a_backend_gives_what_lhotse_loads(tmp_path, storage_type):
    cuts, finder = feature_cuts(tmp_path / "feats", storage_type, [1, 30, 1200], bins=8), Finder()
    with ArrayReader() as reader:
        for cut in cuts:
            address = finder.canonical(Address(storage_type, str(cut.features.storage_path), cut.features.storage_key))
            assert finder.state(address).stamp
            source = SourceArray(finder.backend(storage_type), finder.path_to_open(address), address.key)
            array, expected = reader.open(pickle.loads(pickle.dumps(source))), cut.load_features()
            assert_same_bits(np.concatenate(list(array.blocks())), expected)
            assert_same_bits(array.window(20, 700), expected[20:700])


def test_a_users_reader_under_one_of_lhotses_names_is_the_one_that_a_command_uses(tmp_path, monkeypatch, run):
    class Halving(lhotse_io.NumpyFilesReader):
        def read(self, *arguments, **options):
            return super().read(*arguments, **options) / 2

    (cut,) = feature_cuts(tmp_path / "feats", "numpy_files", [30])
    monkeypatch.setitem(lhotse_io.READER_BACKENDS, "numpy_files", Halving)
    run([cut])
    (copy,) = lines(tmp_path / "out.jsonl")
    assert_same_bits(type(cut.features).from_dict(copy["features"]).load(), cut.load_features())
