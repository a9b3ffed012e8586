"""Each test asks the installed Lhotse what it does, and compares that with what lhotse_internals says it does."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
from lhotse import (
    CutSet,
    Fbank,
    FbankConfig,
    FeatureExtractor,
    FeatureSet,
    Mfcc,
    MfccConfig,
    MonoCut,
    Recording,
    Spectrogram,
    SpectrogramConfig,
)
from lhotse.augmentation import torchaudio as lhotse_resampling
from lhotse.cut import MixedCut, MixTrack, PaddingCut
from lhotse.features import io as lhotse_io
from lhotse.features.base import FEATURE_EXTRACTORS
from lhotse.features.io import NumpyFilesWriter
from lhotse.features.kaldi import layers as kaldi_layers
from lhotse.utils import EPSILON, fastcopy

from lhotse_chunkstore.backends import chunky, hdf5, registered
from lhotse_chunkstore.features.types import FEATURE_TYPES
from lhotse_chunkstore.plugin import lhotse_internals as internals

from ..support.cuts import audio_cuts, feature_cut
from ..support.data import logmel

TRACK_FIELDS = {field.name for field in dataclasses.fields(MixTrack)}


@pytest.fixture
def stored(tmp_path):
    """Makes a cut whose features are exactly the given array, in a backend of Lhotse's own."""
    writer, cuts = NumpyFilesWriter(tmp_path / "feats"), []

    def stored(array):
        cuts.append(feature_cut(f"cut-{len(cuts)}", np.asarray(array, np.float32), writer))
        return cuts[-1]

    return stored


@pytest.fixture
def extracted(tmp_path):
    """A cut with both audio and features."""
    (cut,) = audio_cuts(tmp_path, 1)
    return cut.compute_and_store_features(Fbank(), NumpyFilesWriter(tmp_path / "extracted"))


def numbered_frames(count):
    return np.arange(count, dtype=np.float32).repeat(2).reshape(count, 2)


# Writing


class Spy(NumpyFilesWriter):
    """Notes, at each write, whether it seems to come from copy_feats."""

    def __init__(self, path):
        super().__init__(path)
        self.answers = []

    def write(self, key, value):
        self.answers.append(internals.called_by_copy_feats())
        return super().write("copy", value)


@pytest.mark.parametrize(
    "copy",
    [
        lambda cut, writer: cut.features.copy_feats(writer),
        lambda cut, writer: FeatureSet.from_features([cut.features]).copy_feats(writer),
        lambda cut, writer: CutSet.from_cuts([cut]).copy_feats(writer),
    ],
    ids=["Features", "FeatureSet", "CutSet"],
)
def test_a_write_from_copy_feats_is_recognised(tmp_path, extracted, copy):
    spy = Spy(tmp_path / "spy")
    copy(extracted, spy)
    assert spy.answers == [True]


def test_an_extraction_is_no_copy_even_from_a_users_function_of_that_name(tmp_path, extracted):
    def copy_feats(writer):
        extracted.compute_and_store_features(Fbank(), writer)

    spy = Spy(tmp_path / "spy")
    copy_feats(spy)
    assert spy.answers == [False]


# Loading stored features


@pytest.mark.parametrize(("frame_shift", "rate"), [(0.01, 16000), (0.01, 22050), (0.0125, 8000)])
def test_the_frame_that_a_load_starts_at(stored, frame_shift, rate):
    features = fastcopy(stored(numbered_frames(200)).features, start=3.3, frame_shift=frame_shift, sampling_rate=rate)
    for start in [3.2995, 3.3 + 1e-12, *np.arange(3.3, 3.8, 0.0025)]:
        assert internals.first_frame(features, start) == features.load(start=start, duration=0.1)[0, 0]


@pytest.mark.parametrize("early_by", [0, 0.00099, 0.00101, 0.5])
def test_how_early_a_load_may_start(stored, early_by):
    features = fastcopy(stored(numbered_frames(50)).features, start=1.0)
    if internals.starts_too_early(features, 1.0 - early_by):
        with pytest.raises(ValueError, match="Cannot load features"):
            features.load(start=1.0 - early_by)
    else:
        assert len(features.load(start=1.0 - early_by)) == 50


@pytest.mark.parametrize("frames", [48, 49, 50, 51, 52])
def test_the_differences_in_length_that_a_cut_mends(stored, monkeypatch, frames):
    cut, values = stored(numbered_frames(50)), numbered_frames(frames)
    monkeypatch.setattr(cut.features, "load", lambda **_: values)
    loaded, out = cut.load_features(), np.empty((50, 2), np.float32)
    mended = len(loaded) == 50
    assert internals.copy_frames(values, out) == mended == (abs(frames - 50) <= internals.MOST_FRAMES_MENDED)
    assert not mended or np.array_equal(out, loaded)


def through_shar(cut, folder):
    folder.mkdir()
    CutSet.from_cuts([cut]).to_shar(folder, fields={"features": "numpy", "recording": "wav"}, shard_size=1)
    return next(iter(CutSet.from_shar(in_dir=folder)))


def test_shar_leaves_a_placeholder_in_its_manifest(tmp_path, extracted):
    through_shar(extracted, tmp_path / "shar")
    (cut,) = CutSet.from_file(tmp_path / "shar" / "cuts.000000.jsonl.gz")
    assert cut.features.storage_type == internals.SHAR_PLACEHOLDER
    assert internals.may_be_off_the_frame_grid(cut.features.storage_type)


@pytest.mark.parametrize(
    "move",
    [lambda cut, _: cut, lambda cut, _: cut.move_to_memory(audio_format="wav"), through_shar],
    ids=["not moved", "memory", "shar"],
)
def test_which_cuts_forget_that_they_start_between_two_frames(tmp_path, extracted, move):
    cut = move(extracted.truncate(offset=0.2345, duration=0.5), tmp_path / "shar")
    forgot = cut.start == cut.features.start
    assert internals.may_be_off_the_frame_grid(cut.features.storage_type) == forgot


# Transforms of the audio

TRANSFORMS = {
    "clip_amplitude": {"oversampling": None},
    "compress": {"codec": "vorbis"},
    "dereverb_wpe": {},
    "narrowband": {"codec": "mulaw"},
    "normalize_loudness": {"target": -20},
    "perturb_speed": {"factor": 1.1},
    "perturb_tempo": {"factor": 1.1},
    "perturb_volume": {"factor": 2},
    "resample": {"sampling_rate": 8000},
    "reverb_rir": {},
}


@pytest.mark.parametrize("method", [name for name in TRANSFORMS if hasattr(MonoCut, name)])
def test_which_transforms_keep_the_features_of_before(extracted, method):
    try:
        cut = getattr(extracted, method)(**TRANSFORMS[method])
    except ImportError as error:
        pytest.skip(f"{method} needs a package that is not installed: {error}")
    assert cut.recording.transforms
    for form in (cut, MonoCut.from_dict(cut.to_dict())):
        assert internals.leaves_features_stale(form.recording.transforms) == form.has_features


def test_lhotse_has_no_transform_that_is_not_tried_above():
    """A transform is a method of both recordings and cuts, which copies a recording with one more transform."""
    found = set()
    for name, method in inspect.getmembers(Recording, inspect.isfunction):
        names_used = set(inspect.unwrap(method).__code__.co_names)
        if hasattr(MonoCut, name) and {"transforms", "append", "fastcopy"} <= names_used:
            found.add(name)
    assert "perturb_speed" in found and found <= set(TRANSFORMS)


@pytest.fixture
def resamplers(monkeypatch):
    """Lhotse's own cache, empty. Calling the result gives whatever stands there now."""
    assert isinstance(lhotse_resampling._precompiled_resamplers, dict)
    monkeypatch.setattr(lhotse_resampling, "_precompiled_resamplers", {})
    return lambda: lhotse_resampling._precompiled_resamplers


def test_lhotse_keeps_every_resampler_until_the_cache_is_bounded(extracted, resamplers):
    cuts = [extracted.truncate(duration=0.1).perturb_speed(1 + step / 100) for step in range(1, 21)]
    expected = [cut.load_audio() for cut in cuts]
    assert len(resamplers()) == len(cuts)
    internals.bound_the_resampler_cache()
    for cut, audio in zip(cuts, expected, strict=True):
        assert np.array_equal(cut.load_audio(), audio)
        assert len(resamplers()) == internals._MOST_RESAMPLERS


def test_a_usual_resampler_outlasts_many_others_and_large_ones(resamplers, tune):
    tune(resampler_bytes=50_000)
    internals.bound_the_resampler_cache()
    usual = lhotse_resampling.get_or_create_resampler(17600, 16000)
    for rate in [*range(101, 131), *range(3, 40)]:
        latest = lhotse_resampling.get_or_create_resampler(rate, 100 if rate > 100 else 2)
        assert lhotse_resampling.get_or_create_resampler(17600, 16000) is usual
        assert sum(each.kernel.nbytes for each in list(resamplers().values()) if each is not latest) <= 50_000


def test_memory_goes_back_to_the_system_only_after_making_an_unusual_resampler(resamplers, monkeypatch):
    returns, return_free_memory = [], internals._return_free_memory
    monkeypatch.setattr(internals, "_return_free_memory", lambda: returns.append(return_free_memory()))
    internals.bound_the_resampler_cache()
    for usual in (14400, 17600, 22050, 44100, 48000):
        lhotse_resampling.get_or_create_resampler(usual, 16000)
    assert not returns
    for _ in range(2):
        lhotse_resampling.get_or_create_resampler(16016, 16000)
    assert len(returns) == 1


def test_a_resampler_that_another_thread_has_just_dropped_is_made_again(resamplers):
    internals.bound_the_resampler_cache()
    assert resamplers()[3, 2].orig_freq == 3


# Other backends' files


def test_the_chunks_of_lhotses_lilcom_backends():
    assert lhotse_io.LilcomChunkyReader.CHUNK_SIZE == lhotse_io.LilcomChunkyWriter.CHUNK_SIZE == chunky.CHUNK_ROWS
    assert lhotse_io.CHUNK_SIZE_KEY == hdf5.CHUNK_ROWS_KEY
    assert internals.is_lhotses_own(lhotse_io.get_reader("lilcom_chunky"))
    assert not internals.is_lhotses_own(type("Mine", (lhotse_io.LilcomChunkyReader,), {}))
    assert not registered.is_users(lhotse_io.get_reader("lilcom_chunky"))
    assert registered.is_users(type("Mine", (lhotse_io.LilcomChunkyReader,), {}))


# Mixing


def mixes_as_log_mel(extractor_class):
    a, b = logmel(20, seed=1).astype(np.float64), logmel(20, seed=2).astype(np.float64)
    a[:5] = b[:5] = -40  # under the floor
    try:
        mixed, energy = extractor_class.mix(a, b, 0.3), extractor_class.compute_energy(a)
    except ValueError:  # these features cannot be mixed
        return False
    expected = np.log(np.maximum(EPSILON, np.exp(a) + 0.3 * np.exp(b)))
    return np.allclose(mixed, expected) and np.isclose(energy, np.exp(a).sum())


@pytest.mark.parametrize("name", [name for name, facts in FEATURE_TYPES.items() if facts.is_log_mel])
def test_the_types_that_are_mixed_as_log_mel(name):
    if name == "kaldi_native_io":  # it has no extractor of its own
        name = FEATURE_TYPES[name].family
    assert mixes_as_log_mel(FEATURE_EXTRACTORS[name])


def test_other_types_are_mixed_in_other_ways():
    assert not mixes_as_log_mel(Spectrogram) and not mixes_as_log_mel(Mfcc)


def mix_of(stored, *settings):
    """A mix whose track ``i`` has a power of ``i + 1`` in bin ``i``, and next to none in the other bins."""
    tracks = []
    for i, setting in enumerate(settings):
        values = np.full((10, len(settings)), -50.0)
        values[:, i] = np.log(i + 1)
        track = MixTrack(stored(values))
        vars(track).update({name: value for name, value in setting.items() if name in TRACK_FIELDS})
        tracks.append(track)
    return MixedCut("mix", tracks)


def powers(mix):
    """The power that Lhotse gives to each track of ``mix_of``."""
    return np.exp(mix.load_features()[0])


@pytest.mark.parametrize("muted", [(), (0,), (1,), (0, 2), (0, 1, 2)])
def test_which_tracks_are_heard(stored, muted):
    mix = mix_of(stored, *({"mute": i in muted} for i in range(3)))
    heard = [track for track, power in zip(mix.tracks, powers(mix), strict=True) if power > 0.5]
    assert list(internals.audible_tracks(mix.tracks)) == heard


@pytest.mark.parametrize(
    "settings",
    [
        [{}, {"snr": 10}, {}],
        [{"snr": 10}, {}, {"snr": 20}],
        [{"snr": 10}, {"snr": 20}, {}],
        [{}, {"snr": 10}, {"is_snr_reference": True}],
        [{"mute": True}, {"snr": 10}, {}],
    ],
)
def test_the_track_that_snrs_refer_to(stored, settings):
    mix = mix_of(stored, *settings)
    actual = powers(mix)

    def explains_the_mix(i):
        scaled = [(track.snr, power) for track, power in zip(mix.tracks, actual, strict=True) if track.snr is not None]
        return all(np.isclose(power, (i + 1) * 10 ** (-snr / 10), rtol=1e-4) for snr, power in scaled)

    reference = next((track for i, track in enumerate(mix.tracks) if explains_the_mix(i)), None)
    assert internals.snr_reference_track(mix.tracks) is reference


def padding(value):
    return PaddingCut("padding", 0.1, 16000, value, num_frames=10, num_features=2, frame_shift=0.01)


def test_padding_is_not_the_snr_reference(stored):
    speech, noise = mix_of(stored, {}, {"snr": 10}).tracks
    mix = MixedCut("mix", [MixTrack(padding(-50.0)), speech, noise])
    assert np.allclose(powers(mix), [1, 0.1])
    assert internals.snr_reference_track(mix.tracks) is (speech if "is_snr_reference" in TRACK_FIELDS else None)


def test_trailing_padding_is_written_with_the_first_paddings_value(stored):
    cut = stored(np.full((10, 2), -30.0))  # under the floor of a real mix
    padded = [MixTrack(cut), MixTrack(padding(-5.0), offset=0.1), MixTrack(padding(-7.0), offset=0.2)]
    values = MixedCut("padded", padded).load_features()
    assert (values[:10] == -30).all() and (values[10:] == internals.trailing_padding_value(padded)).all()

    for tracks in ([*padded, MixTrack(cut, offset=0.3)], [MixTrack(padding(-5.0)), MixTrack(cut, offset=0.1)]):
        assert MixedCut("mixed", tracks).load_features().min() > -30
        assert internals.trailing_padding_value(tracks) is None


def test_the_first_tracks_offset_is_ignored(stored):
    """The strategy's mixer does the same."""
    mix = MixedCut("mix", [MixTrack(stored(np.zeros((10, 2))), offset=0.1), MixTrack(stored(np.full((30, 2), -20.0)))])
    assert np.flatnonzero(mix.load_features()[:, 0] > -1).tolist() == list(range(10))


# Extractors


def test_the_setting_that_gives_a_whole_number_of_samples():
    def frames(frame_shift):
        return len(Fbank(FbankConfig(frame_shift=frame_shift, sampling_rate=rate)).extract(samples, rate))

    rate = 22050
    shift = next(n for n in range(100, 500) if n / rate * rate < n)  # the plain quotient falls a hair short
    samples = np.zeros((1, 1000 * shift), np.float32)
    assert frames(internals.frame_shift_setting(shift, rate)) == 1000 < frames(shift / rate)


@pytest.mark.parametrize(
    ("extractor_class", "config_class"), [(Fbank, FbankConfig), (Mfcc, MfccConfig), (Spectrogram, SpectrogramConfig)]
)
def test_feature_dim_is_right_without_the_energy_column(extractor_class, config_class):
    extractor = extractor_class(config_class())
    assert not internals.feature_dim_may_be_wrong(extractor)
    assert extractor.extract(np.zeros((1, 4000), np.float32), 16000).shape[-1] == extractor.feature_dim(16000)


def test_feature_dim_leaves_out_the_energy_column():
    extractor = Fbank(FbankConfig(use_energy=True))
    assert internals.feature_dim_may_be_wrong(extractor)
    assert extractor.extract(np.zeros((1, 4000), np.float32), 16000).shape[-1] == extractor.feature_dim(16000) + 1


def test_the_registered_extractors_build_from_their_type_and_config():
    types = internals.extractor_types()
    assert types[Fbank.name] is Fbank and types[Mfcc.name].config_type is MfccConfig
    assert type(FeatureExtractor.from_dict({"feature_type": Mfcc.name})) is types[Mfcc.name]


# Fbank. tests/features/test_fbank.py compares the values under each setting.


def test_fbank_has_no_setting_that_we_do_not_know():
    in_the_bank = "sampling_rate frame_length frame_shift remove_dc_offset preemph_coeff window_type snip_edges"
    in_the_filters = "low_freq high_freq num_filters num_mel_bins norm_filters torchaudio_compatible_mel_scale"
    left_to_lhotse = "round_to_power_of_two dither use_fft_mag use_energy energy_floor raw_energy device"
    known = f"{in_the_bank} {in_the_filters} {left_to_lhotse}".split()
    assert {field.name for field in dataclasses.fields(FbankConfig)} == set(known)
    assert set(vars(Fbank())) == {"config", "extractor"}


def test_fbank_runs_no_operation_that_the_kernel_lacks():
    """A new step in Lhotse fails this, even if it leaves the values of the other tests' audio as they were."""
    called = []

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                called.append(function.__name__.strip("_"))
            return result

    extractor, samples = Fbank(), torch.zeros(1, 1000)
    with Recorder():
        extractor.extract(samples, 16000)
    arithmetic = [name for name in called if name not in ("to", "getitem", "squeeze", "unsqueeze")]
    assert (
        " ".join(arithmetic) == "flip flip cat as_strided mean sub pad mul sub mul pad fft_rfft abs pow matmul max log"
    )


@pytest.mark.filterwarnings("ignore:.*snip_edges")
@pytest.mark.parametrize("snip_edges", [False, True])
@pytest.mark.parametrize(("length", "shift"), [(25, 10), (16, 16), (32, 3), (9, 4)])
def test_the_frames_of_fbank_and_the_audio_that_is_too_short_for_it(length, shift, snip_edges):
    config = FbankConfig(1024, length / 1024, shift / 1024, snip_edges=snip_edges, high_freq=0, num_filters=4)
    extractor = Fbank(config)
    for count in range(1, 60):
        if frames := internals.fbank_frames(extractor, count):
            assert len(extractor.extract(np.zeros(count, np.float32), 1024)) == frames
        else:
            assert count < length
    assert not internals.fbank_frames(extractor, (length - shift) // 2 - 1)


def test_the_filter_bank_is_the_layers_own_memory():
    extractor = Fbank()
    bank = internals.filter_bank_of(extractor)
    assert np.shares_memory(bank.window, extractor.extractor.wav2win._window.numpy())
    assert np.shares_memory(bank.filters, extractor.extractor._fb.numpy())  # a copy would slow short cuts


def test_a_method_that_is_replaced_on_the_object_or_its_class_is_noticed(monkeypatch):
    extractor = Fbank()
    assert internals.is_unchanged_fbank(extractor) and internals.is_on_the_cpu(extractor)
    extractor.extract = Fbank().extract
    assert not internals.is_unchanged_fbank(extractor)
    monkeypatch.setattr(Fbank, "extract_batch", lambda *given: None)
    monkeypatch.setattr(kaldi_layers.Wav2Win, "forward", lambda *given: None)
    assert not internals.is_unchanged_fbank(Fbank()) and internals.filter_bank_of(Fbank()) is None
