"""Each backend of the table can be read with no job around it. tests/test_contract.py covers damage."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from lhotse import CutSet
from lhotse.features import io as lhotse_io

from lhotse_chunkstore import Archive, MigrationError, PrecomputedWithFallback
from lhotse_chunkstore.backends.base import ArrayReader, SourceArray
from lhotse_chunkstore.backends.table import BACKENDS, Finder
from lhotse_chunkstore.manifests.references import Address

from ..support.cuts import feature_cuts
from ..support.data import assert_same_bits
from ..support.manifests import cli, findings, lines, save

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
    os.remove(Path(cut.features.storage_path, cut.features.storage_key))
    assert run().reused == 1  # the files are still those of numpy_files, and so are known to be gone


def test_a_users_reader_gets_the_path_as_the_cut_has_it(tmp_path, monkeypatch):
    class Joining(lhotse_io.FeaturesReader):
        name = "joining"

        def __init__(self, storage_path):
            self._folder = storage_path

        def read(self, key, left_offset_frames=0, right_offset_frames=None):
            return np.load(self._folder / key)[left_offset_frames:right_offset_frames]

    (cut,) = feature_cuts(tmp_path / "feats", "numpy_files", [30])
    monkeypatch.setitem(lhotse_io.READER_BACKENDS, "joining", Joining)
    cut.features.storage_type, cut.features.storage_path = "joining", Path(cut.features.storage_path)
    assert_same_bits(PrecomputedWithFallback()(CutSet.from_cuts([cut]))[0][0].numpy(), cut.load_features())


def test_the_tasks_of_a_worker_share_one_index_of_kaldi_scripts():
    sent = pickle.dumps(Finder().backend("kaldiio"))
    assert pickle.loads(sent) is pickle.loads(sent)


def test_a_kaldi_script_that_is_a_named_pipe_is_not_waited_on(tmp_path, run):
    (cut,) = feature_cuts(tmp_path / "feats", "numpy_files", [30])
    os.mkfifo(tmp_path / "feats.scp")
    cut.features.storage_type, cut.features.storage_path = "kaldiio", str(tmp_path / "feats.scp")
    with pytest.raises(MigrationError, match="named pipe"):
        run([cut])
    assert "named pipe" in cli("verify", tmp_path / "in.jsonl", status=1).output


def test_a_kaldi_script_that_cannot_be_read_is_not_said_to_lack_the_key(tmp_path):
    (cut,) = feature_cuts(tmp_path / "feats", "numpy_files", [30])
    (tmp_path / "feats.scp").mkdir()
    cut.features.storage_type, cut.features.storage_path = "kaldiio", str(tmp_path / "feats.scp")
    (finding,) = findings(save(tmp_path / "cuts.jsonl", [cut]), status=1)["findings"]
    assert finding["kind"] == "unreadable" and "Is a directory" in finding["message"]


def test_a_signature_stays_out_of_the_copy_that_a_users_reader_makes(tmp_path, monkeypatch, run):
    (cut,) = feature_cuts(tmp_path / "feats", "numpy_files", [30])
    values = cut.load_features()

    class InMemory:
        def __init__(self, storage_path):
            pass

        def read(self, key):
            return values

    monkeypatch.setitem(lhotse_io.READER_BACKENDS, "lilcom_url", InMemory)
    cut.features.storage_type, cut.features.storage_path = "lilcom_url", "memory://bucket"
    cut.features.storage_key = "a.llc?Signature=SECRET"
    run([cut])
    (archive,) = (tmp_path / "new").glob("*.lcs")
    assert [record.name for record in Archive(archive)] == ["a.llc"]
