"""With no tick given nothing is ruined, in any way of storing. A tick that is given is obeyed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet, Fbank, FeatureSet, Mfcc, Recording, RecordingSet, Spectrogram, SpectrogramConfig

from lhotse_chunkstore import Archive, ChunkStoreWriter, LosslessChunkStoreWriter, RiceChunkStoreWriter, export, migrate
from lhotse_chunkstore.codec.precision import tick_for_array, tick_for_blocks

from ..support.corpora import with_custom_arrays
from ..support.cuts import feature_cut, feature_cuts, recordings
from ..support.data import assert_same_bits, logmel, nearest_multiples, shared
from ..support.manifests import save
from ..support.processes import program, run

RNG = np.random.default_rng(0)
LOGITS = np.exp(RNG.normal(size=(200, 500)) * 3)
ARRAYS = {
    "spectrogram": np.exp(logmel(200)),
    "embedding": RNG.normal(size=(1, 192)) / 192**0.5,
    "posteriors": LOGITS / LOGITS.sum(axis=1, keepdims=True),
    "hidden states": RNG.normal(size=(100, 768)) / 3,
    "one loud row": np.vstack([np.full((1, 80), 5e3), RNG.normal(size=(99, 80)) / 100]),
    "mostly zeros": np.maximum(RNG.normal(size=(100, 80)) - 1, 0) / 10,
}
WRITERS = [ChunkStoreWriter, RiceChunkStoreWriter]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_not_ruined(got, original):
    original = original.astype(np.float64)
    error = np.abs(got - original)
    assert np.square(error).sum() <= 1e-4 * np.square(original).sum()  # 40 dB
    if original.any():
        assert np.median(error[original != 0] / np.abs(original[original != 0])) < 0.02


def of_no_known_type(array, writer):
    cut = feature_cut("a", array, writer)
    cut.features.type = "my-own"
    return cut


def recompressed(cuts, storage, **options):
    save("in.jsonl", cuts)
    if storage == "export":
        export("in.jsonl", "out.jsonl", "new", to="lilcom_chunky", progress=False, **options)
    else:
        migrate("in.jsonl", "out.jsonl", "new", recompress=True, codec=storage, progress=False, **options)
    return list(CutSet.from_file("out.jsonl"))


@pytest.mark.parametrize("name", ARRAYS)
@pytest.mark.parametrize("storage", [*WRITERS, "lilcom", "rice", "export"])
def test_no_way_of_storing_ruins_an_array(name, storage):
    array = ARRAYS[name].astype(np.float32)
    with (storage if storage in WRITERS else LosslessChunkStoreWriter)("feats") as writer:
        cut = of_no_known_type(array, writer)
    if storage not in WRITERS:
        (cut,) = recompressed([cut], storage)
    assert_not_ruined(cut.load_features(), array)


@given(st.integers(0, 2**32), st.integers(1, 5000), st.floats(-25, 15), st.floats(0, 6), st.floats(-3, 3))
def test_the_tick_suits_values_of_any_scale_and_spread(seed, count, scale, spread, offset):
    rng = np.random.default_rng(seed)
    array = (2.0**scale * (offset + rng.normal(size=count) * np.exp(spread * rng.normal(size=count)))).astype("f4")
    tick_power = tick_for_array(array)
    assert tick_power == tick_for_blocks(np.array_split(array, 3))
    if tick_power is not None:
        assert tick_power <= -5
        assert_not_ruined(nearest_multiples(array, tick_power), array)


@pytest.mark.parametrize("writer_type", WRITERS)
@pytest.mark.parametrize("extractor", [Fbank, Mfcc])
def test_log_mel_and_mfcc_of_real_speech_keep_their_tick(writer_type, extractor):
    with writer_type("feats") as writer:
        for path in sorted(shared("speech").glob("*.flac")):
            writer.write(path.stem, Recording.from_file(path).to_cut().compute_features(extractor()))
    assert {record.tick_power for record in Archive("feats.lcs")} == {-5}


@pytest.mark.parametrize("loudest", [-3, 0, 2, 6])
def test_whispers_features_get_a_fine_tick_even_from_a_writer_that_is_not_told_their_type(loudest):
    decades = logmel(300) / np.log(10)
    decades += loudest - decades.max()
    with ChunkStoreWriter("feats") as writer:
        writer.write("a", (np.maximum(decades, loudest - 8) + 4) / 4)
    assert Archive("feats.lcs")[0].tick_power <= -7


@pytest.mark.parametrize("storage", ["lilcom", "rice", "export"])
def test_a_tick_is_never_coarsened_and_exact_custom_arrays_stay_exact(tmp_path, storage):
    with ChunkStoreWriter("fine", tick_power=-9) as writer:
        (old,) = with_custom_arrays([feature_cut("a", logmel(300), writer)], tmp_path)
    (new,) = recompressed([old], storage)
    assert np.abs(new.load_features() - old.load_features()).max() < 1.02 * 2**-10
    assert_same_bits(new.load_embedding(), old.load_embedding())


@pytest.mark.parametrize("storage", ["lilcom", "rice", "export"])
def test_a_tick_that_is_given_is_obeyed(tmp_path, storage):
    (old,) = with_custom_arrays(list(feature_cuts(tmp_path / "feats", "chunkstore", [300])), tmp_path)
    (new,) = recompressed([old], storage, tick_power=-3)
    assert 2**-5 < np.abs(new.load_features() - old.load_features()).max() < 1.02 * 2**-4
    assert 2**-7 < np.abs(new.load_embedding() - old.load_embedding()).max() < 1.02 * 2**-4
    assert_same_bits(new.load_tokens(), old.load_tokens())


@pytest.mark.parametrize("writer_type", WRITERS)
def test_a_writer_obeys_its_tick_whatever_the_values(writer_type):
    with writer_type("feats", tick_power=-5) as writer:
        writer.write("a", ARRAYS["posteriors"].astype(np.float32))
    assert Archive("feats.lcs")[0].tick_power == -5


@pytest.mark.slow
def test_the_default_of_lhotses_own_command_is_not_a_tick_that_was_given(tmp_path):
    (recording,) = recordings(tmp_path, 1)
    RecordingSet.from_recordings([recording.perturb_volume(0.01)]).to_file("recordings.jsonl")
    extractor = Spectrogram(SpectrogramConfig())
    extractor.to_yaml("config.yml")
    options = "-f config.yml --storage-type chunkstore recordings.jsonl out"
    run(program("lhotse"), "feat", "extract", *options.split())
    (features,) = FeatureSet.from_file("out/feature_manifest.json.gz")
    assert_not_ruined(features.load(), extractor.extract(recording.perturb_volume(0.01).load_audio(), 16000))


@pytest.mark.parametrize("width", [3, 5, 6, 257])
def test_one_large_column_does_not_answer_for_the_others_at_any_length(width):
    for rows in range(100, 700):
        array = RNG.normal(size=(rows, width)).astype(np.float32) / 20
        array[:, 0] = RNG.uniform(80, 300, rows)
        assert tick_for_array(array) != -5


@pytest.mark.parametrize("storage", ["lilcom", "export"])
def test_posteriors_that_lhotse_has_imported_from_kaldi_as_fbank(storage):
    array = ARRAYS["posteriors"].astype(np.float32)
    with LosslessChunkStoreWriter("feats") as writer:
        cut = feature_cut("a", array, writer)
    assert_not_ruined(recompressed([cut], storage)[0].load_features(), array)
