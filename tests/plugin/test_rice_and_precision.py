"""The Rice writer, and writers of another precision, as Lhotse uses them."""

import os
import pickle

import cloudpickle
import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Fbank, Mfcc, MfccConfig
from lhotse.features.io import get_writer

from lhotse_chunkstore import (
    Archive,
    ChunkStoreReader,
    ChunkStoreWarning,
    ChunkStoreWriter,
    PrecomputedWithFallback,
    RiceChunkStoreWriter,
)

from ..support.cuts import audio_cuts
from ..support.data import assert_same_bits, logmel, nearest_multiples, shared
from ..support.manifests import cli, save
from ..support.processes import python

WRITERS = pytest.mark.parametrize("base", [ChunkStoreWriter, RiceChunkStoreWriter])


class OwnWriter(RiceChunkStoreWriter):
    def __init__(self, storage_path, mode="w", **options):
        super().__init__(storage_path, mode=mode, **options)


def test_rice_from_extraction_to_a_batch_and_the_commands(tmp_path):
    audio = audio_cuts(tmp_path / "audio", 2)
    cuts = CutSet.from_cuts(audio).compute_and_store_features(
        Fbank(), tmp_path / "feats", storage_type=get_writer("chunkstore_rice"), progress_bar=False
    )
    strategy = PrecomputedWithFallback(strict=True)
    batch, lengths = strategy(cuts)
    for cut, row, length in zip(cuts, batch.numpy(), lengths, strict=True):
        expected = nearest_multiples(cut.compute_features(Fbank()))
        assert cut.features.storage_type == "chunkstore_rice"
        assert_same_bits(cut.load_features(), expected)
        assert_same_bits(cut.truncate(offset=0.2, duration=0.5).load_features(), expected[20:70])
        assert_same_bits(row[:length], expected)
    assert strategy.counts()["stored"] == 2
    cli("verify", save(tmp_path / "cuts.jsonl", cuts))
    assert "rice" in cli("info", tmp_path / "feats.lcs").stdout


def test_rice_keeps_other_dtypes_and_warns_as_chunkstore_does(tmp_path):
    with RiceChunkStoreWriter(tmp_path / "a", tick_power=-5) as writer:

        def round_trip(array):
            return ChunkStoreReader(writer.storage_path).read(writer.write("name", array))

        for dtype in ("f2", "c8", "i4", "?"):
            assert_same_bits(round_trip(logmel(9).astype(dtype)), logmel(9).astype(dtype))
        for array in (logmel(70).T, logmel(70)[::-2, ::3], np.array(1.01), np.zeros((0, 3)), np.zeros((3, 0))):
            assert_same_bits(round_trip(array), nearest_multiples(array))
        with pytest.warns(ChunkStoreWarning, match="non-finite"):
            assert_same_bits(round_trip(np.array([1.01, -np.inf])), np.array([1, -np.inf]))


@WRITERS
def test_with_precision_is_a_writer_class_with_another_default(tmp_path, base):
    fine = base.with_precision(np.int64(-10))
    assert fine is base.with_precision(-10) and issubclass(fine, base) and fine.name == base.name
    for writer in (
        lambda: fine(tmp_path / "a"),
        lambda: fine(storage_path=tmp_path / "a", mode="a"),
        lambda: fine(tmp_path / "a", -7, "a"),
        lambda: fine.with_precision(-8)(tmp_path / "a", mode="a"),
        lambda: base(tmp_path / "a", mode="a"),
    ):
        with writer() as opened:
            opened.write("name", logmel(9))
    assert [record.tick_power for record in Archive(tmp_path / "a")] == [-10, -10, -7, -8, -5]


def test_with_precision_reaches_through_a_users_own_constructor(tmp_path):
    with OwnWriter.with_precision(-9)(tmp_path / "a") as writer:
        assert isinstance(writer, OwnWriter) and writer.tick_power == -9


@pytest.mark.parametrize("tick_power", [-21, 0.5, "-5", None])
def test_with_precision_refuses_a_bad_tick_at_once(tick_power):
    with pytest.raises(ValueError, match="tick_power must be a whole number from -20 to 20"):
        ChunkStoreWriter.with_precision(tick_power)


@pytest.mark.parametrize("base", [ChunkStoreWriter, OwnWriter, RiceChunkStoreWriter.with_precision(3)])
def test_the_class_is_pickled_by_name(base):
    fine = base.with_precision(-10)
    assert pickle.loads(cloudpickle.dumps(fine)) is fine
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert pickle.loads(pickle.dumps(fine, protocol)) is fine


@pytest.mark.slow
def test_a_new_process_unpickles_the_class():
    pickled = pickle.dumps(RiceChunkStoreWriter.with_precision(-10)).hex()
    code = (
        "import inspect, pickle, sys; w = pickle.loads(bytes.fromhex(sys.argv[1])); print(w.name, inspect.signature(w))"
    )
    printed = python(code, pickled).stdout
    assert printed.startswith("chunkstore_rice") and "tick_power: int = -10" in printed


@pytest.mark.slow
@WRITERS
def test_lhotses_worker_processes_extract_with_it(tmp_path, base):
    cuts = CutSet.from_cuts(audio_cuts(tmp_path / "audio", 4)).compute_and_store_features(
        Fbank(), tmp_path / "feats", num_jobs=2, storage_type=base.with_precision(-10), progress_bar=False
    )
    errors = [np.abs(cut.load_features() - cut.compute_features(Fbank())).max() for cut in cuts]
    assert len(errors) == 4 and min(errors) > 2.0**-12 and max(errors) < 2.0**-10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extractor", "most"),
    [
        (Fbank(), {"chunkstore_rice": 0.755, "chunkstore": 0.82}),
        (Mfcc(MfccConfig(num_filters=40, num_ceps=40)), {"chunkstore_rice": 0.98, "chunkstore": 1}),
    ],
    ids=["80 bins", "40 MFCCs"],
)
def test_sizes_against_lilcom_chunky_on_real_speech(tmp_path, extractor, most):
    arrays = [
        extractor.extract(soundfile.read(path, dtype="float32")[0], 16000) for path in shared("speech").rglob("*.flac")
    ]

    def size(backend):
        with get_writer(backend)(tmp_path / backend) as writer:
            for array in arrays:
                writer.write("1234-567890-1234", array.copy())
        return os.path.getsize(writer.storage_path)

    theirs = size("lilcom_chunky")
    assert {backend: ratio for backend in most if (ratio := size(backend) / theirs) > most[backend]} == {}
