"""Our Fbank against Lhotse's: its values, what it takes and returns, and its use in Lhotse's functions."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import lhotse
import numpy as np
import pytest
import soundfile
import torch
from lhotse import FbankConfig, FeatureExtractor
from lhotse.dataset import OnTheFlyFeatures

from lhotse_chunkstore import Fbank, LosslessChunkStoreWriter
from lhotse_chunkstore.codec.engine import ENGINE, NUMPY_KERNEL
from lhotse_chunkstore.features.fbank import choose_implementation

from ..support.cuts import audio_cuts
from ..support.data import ROUNDS, assert_near_lhotses, assert_same_bits, shared

pytestmark = pytest.mark.filterwarnings("ignore:.*snip_edges")

RATE = 16000
#: Settings for which Lhotse's own code does the work. Dither is another, and needs a seed.
UNCOVERED = [{"use_energy": True}, {"use_fft_mag": True}, {"round_to_power_of_two": False}]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


def both(**settings):
    return Fbank(FbankConfig(**settings)), lhotse.Fbank(FbankConfig(**settings))


@pytest.fixture
def in_c(monkeypatch):
    """Extracts, and fails if that runs Lhotse's code."""
    if ENGINE.kernel_name == NUMPY_KERNEL:
        pytest.skip("needs the C kernels")

    def in_c(extractor, samples, rate=RATE):
        with monkeypatch.context() as patch:
            patch.setattr(lhotse.Fbank, "extract", lambda *given: pytest.fail("the kernel left it to Lhotse"))
            return extractor.extract(samples, rate)

    return in_c


# Values


def test_real_speech(in_c):
    ours, lhotses = both()
    for path in sorted(shared("speech").glob("*.flac"))[: 6 * ROUNDS]:
        samples, _ = soundfile.read(path, dtype="float32")
        assert_near_lhotses(in_c(ours, samples), lhotses.extract(samples, RATE))


@pytest.mark.parametrize("seed", range(24 * ROUNDS))
def test_any_covered_settings(in_c, seed):
    rng = np.random.default_rng(seed)
    choices = {
        "sampling_rate": [8000, 11025, 16000, 22050, 44100, 48000],
        "frame_length": [0.0125, 0.025, 0.032, 0.05],
        "frame_shift": [0.005, 0.01, 0.0125],
        "remove_dc_offset": [True, False],
        "preemph_coeff": [0.97, 0.5, 0.0],
        "window_type": ["povey", "hanning", "hamming", "rectangular", "blackman"],
        "snip_edges": [True, False],
        "low_freq": [0.0, 20.0, 300.0],
        "high_freq": [0.0, -400.0, 3000.0],
        "num_filters": [5, 23, 80, 128],
        "torchaudio_compatible_mel_scale": [True, True, False],
    }
    settings = {name: values[rng.integers(len(values))] for name, values in choices.items()}
    rate = settings["sampling_rate"]
    ours, lhotses = both(**settings)
    samples = noise(int(rate * rng.uniform(0.05, 0.4)), seed=seed) + np.float32(0.05)
    assert_near_lhotses(in_c(ours, samples, rate), lhotses.extract(samples, rate))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("bins", [40, 128])  # of 128, some are empty, and their weights are NaN
def test_normalised_filters(in_c, bins):
    ours, lhotses = both(torchaudio_compatible_mel_scale=False, norm_filters=True, num_filters=bins)
    assert_near_lhotses(in_c(ours, noise(3000)), lhotses.extract(noise(3000), RATE))


def tone(hertz):
    return np.sin(2 * np.pi * hertz / RATE * np.arange(8000))


def with_one(value):
    return np.where(np.arange(8000) == 4000, value, noise(8000))


HARD_AUDIO = {
    "silence": np.zeros(8000),
    "a constant": np.full(8000, 0.3),
    "a constant of 16 bits": np.full(8000, 9830),
    "an offset": 0.5 + noise(8000) / 10,
    "an offset at the scale of 16 bits": np.round(10000 + 20 * noise(8000)),
    "the scale of 16 bits": np.round(32768 * noise(8000)),
    "a low tone": tone(440),
    "a high tone": tone(7000) / 10,
    "clipping": np.clip(5 * tone(300) + noise(8000), -1, 1),
    "very quiet": noise(8000) / 1000,
    "denormal": noise(8000) * 1e-38,
    "a click": np.arange(8000) == 4000,
    "NaN": with_one(np.nan),
    "infinity": with_one(-np.inf),
    "a power that overflows": with_one(1e30),
}


@pytest.mark.parametrize("name", HARD_AUDIO)
def test_hard_audio(in_c, name):
    samples = HARD_AUDIO[name].astype(np.float32)
    assert_near_lhotses(in_c(Fbank(), samples), lhotse.Fbank().extract(samples, RATE))


@pytest.mark.parametrize("scale", [1, 32768])
def test_beside_a_loud_high_tone_it_is_as_near_the_truth_as_lhotse(in_c, scale):
    """There the quiet bins hold little but float32's rounding, and the two can be over 0.005 apart."""
    ours, lhotses = both()
    samples = (scale * tone(3123)).astype(np.float32)
    results = in_c(ours, samples), lhotses.extract(samples, RATE)
    lhotses.extractor.double()
    our_error, their_error = (np.abs(each - lhotses.extract(samples.astype(float), RATE)).mean() for each in results)
    assert our_error < 1.5 * their_error


def test_the_memory_for_a_long_cut_is_its_result(in_c):
    extractor, samples = Fbank(), noise(1, 60 * RATE)
    tracemalloc.start()
    try:
        features = in_c(extractor, samples)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * features.nbytes
    finally:
        tracemalloc.stop()


# What is left to Lhotse


@pytest.mark.parametrize("settings", [*UNCOVERED, {"dither": 0.1}, {"frame_shift": 0.03}])
def test_other_settings_give_lhotses_bits(settings):
    results = []
    for extractor in both(**settings):
        torch.manual_seed(0)
        results.append(extractor.extract(noise(4000), RATE))
    assert_same_bits(*results)


def test_every_kernel_serves_and_with_no_compiler_it_is_lhotses(kernel):
    ours, lhotses = (each.extract(noise(4000), RATE) for each in both())
    assert_near_lhotses(ours, lhotses)
    assert np.array_equal(ours, lhotses) == (kernel == NUMPY_KERNEL)


@pytest.mark.slow
def test_gradients_reach_the_samples_and_the_filters():
    def gradients(extractor):
        samples = torch.from_numpy(noise(2, 2000)).requires_grad_()
        extractor.extract_batch(samples, RATE).sum().backward()
        extractor.extractor._fb.requires_grad_()
        extractor.extract(samples.detach(), RATE).sum().backward()
        return samples.grad, extractor.extractor._fb.grad

    torch.testing.assert_close(*map(gradients, both()), rtol=1e-3, atol=1e-2)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_follows_its_input():
    extractor, samples = Fbank(), torch.from_numpy(noise(2000))
    traced = torch.jit.trace(lambda each: extractor.extract(each, RATE), samples * 0, check_trace=False)
    assert_near_lhotses(traced(samples).numpy(), extractor.extract(samples, RATE).numpy())


@pytest.mark.slow
def test_another_device_gets_the_work():
    extractor = Fbank()
    extractor.to("meta")
    samples = torch.from_numpy(noise(2, 2000))
    assert extractor.extract(samples, RATE).is_meta and extractor.extract_batch(samples, RATE).is_meta
    assert type(choose_implementation(extractor, is_exact=False)) is lhotse.Fbank


CHANGES = {
    "the window in place": lambda fbank: fbank.extractor.wav2win._window.data.sqrt_(),
    "the filters in place": lambda fbank: fbank.extractor._fb.data[100:, 3].fill_(0.5),
    "new filters": lambda fbank: setattr(fbank.extractor._fb, "data", torch.ones(257, 7)),
    "the floor": lambda fbank: fbank.extractor._eps.data.fill_(0.5),
    "the pre-emphasis": lambda fbank: setattr(fbank.extractor.wav2win, "preemph_coeff", 0.2),
    "the spectrum": lambda fbank: setattr(fbank.extractor, "_to_spec", torch.abs),
    "a hook": lambda fbank: fbank.extractor.register_forward_hook(lambda layer, given, result: result + 1),
    "an inner hook": lambda fbank: fbank.extractor.wav2win.register_forward_pre_hook(lambda layer, given: given[0] * 2),
    "a layer's method": lambda fbank: setattr(fbank.extractor, "_forward_strided", lambda x_strided, log_e: x_strided),
    "another layer": lambda fbank: setattr(fbank, "extractor", torch.nn.Sequential(fbank.extractor, torch.nn.Tanh())),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_layers_takes_effect_even_after_use(name):
    ours, lhotses = both()
    before = ours.extract(noise(4000), RATE)
    for extractor in ours, lhotses:
        CHANGES[name](extractor)
    expected = lhotses.extract(noise(4000), RATE)
    assert expected.shape != before.shape or np.abs(expected - before).max() > 0.1
    for extractor in ours, choose_implementation(lhotses, is_exact=False):
        assert_near_lhotses(extractor.extract(noise(4000), RATE), expected)
        assert_near_lhotses(extractor.extract_batch([noise(4000), noise(50)], RATE)[0], expected)


# Types and shapes


def form_of(call):
    """Returns the types and shapes of a call's result, or the type of its error."""
    try:
        result = call()
    except Exception as error:
        return type(error)
    return [type(result), *((type(each), each.dtype, each.shape) for each in result)]


INPUTS = {
    "one axis": noise(2000),
    "one channel": noise(1, 2000),
    "two channels": noise(2, 2000),
    "interleaved channels": noise(2000, 2).T,
    "misaligned": np.frombuffer(bytearray(b"\0" + noise(2000).tobytes()), np.float32, offset=1),
    "three axes": noise(1, 1, 2000),
    "no channel": noise(0, 2000),
    "float64": noise(2000).astype(np.float64),
    "int16": (noise(2000) * 1000).astype(np.int16),
    **{f"{count} samples": noise(1, count) for count in (0, 1, 79, 80, 119, 120, 139, 140, 239, 240, 399, 400)},
}


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("name", INPUTS)
def test_extract_returns_or_raises_what_lhotses_does(name, convert):
    ours, lhotses = both()
    samples = convert(INPUTS[name])
    form = form_of(lambda: lhotses.extract(samples, RATE))
    assert form_of(lambda: ours.extract(samples, RATE)) == form
    if isinstance(form, list):
        assert_near_lhotses(np.asarray(ours.extract(samples, RATE)), np.asarray(lhotses.extract(samples, RATE)))


def tensor(*shape):
    return torch.from_numpy(noise(*shape))


BATCHES = {
    "arrays": ([noise(2000), noise(1, 3000)], None),
    "tensors": ([tensor(1, 2000), tensor(3000)], None),
    "both": ([noise(2000), tensor(3000)], None),
    "arrays of one length": ([noise(2000), noise(2010)], None),
    "a list of one": ([noise(2000)], None),
    "an array of one": (noise(1, 2000), None),
    "one axis": (tensor(2000), None),
    "an array": (noise(3, 2000), None),
    "a tensor": (tensor(3, 1, 2000), None),
    "slivers": ([noise(2000), noise(90), noise(2), noise(0)], None),
    "lengths": (tensor(3, 2000), torch.tensor([2000, 1234, 90])),
    "equal lengths": (tensor(2, 2000), np.array([1500, 1500])),
    "one length": (tensor(1, 2000), [1500]),
    "lengths of an array": (noise(2, 2000), [2000, 1500]),
    "too few lengths": (tensor(2, 2000), [2000]),
    "two channels": ([noise(2, 2000)], None),
    "nothing": ([], None),
}


@pytest.mark.parametrize("settings", [{}, {"use_energy": True}, {"frame_shift": 0.0101}])
@pytest.mark.parametrize("name", BATCHES)
def test_extract_batch_returns_or_raises_what_lhotses_does(name, settings):
    samples, lengths = BATCHES[name]
    ours, lhotses = (form_of(lambda each=each: each.extract_batch(samples, RATE, lengths)) for each in both(**settings))
    assert ours == lhotses


@pytest.mark.parametrize("settings", [{}, {"snip_edges": True}, *UNCOVERED])
def test_a_cuts_values_do_not_depend_on_its_batch(settings):
    extractor = Fbank(FbankConfig(**settings))
    lengths = [3000, 400, 1234, 2999, 90]
    padded = tensor(len(lengths), 3000)  # the padding is noise too
    cuts = [row[:length].numpy() for row, length in zip(padded, lengths, strict=True)]
    alone = [extractor.extract(cut, RATE) for cut in cuts[:-1]] + extractor.extract_batch(cuts[-1:], RATE)
    for batch in extractor.extract_batch(cuts, RATE), extractor.extract_batch(padded, RATE, torch.tensor(lengths)):
        for features, expected in zip(batch, alone, strict=True):
            assert_same_bits(features, expected)


def test_a_cut_under_a_frame_long_has_the_same_values_in_a_batch():
    for count in 140, 239, 240, 399:
        assert_near_lhotses(Fbank().extract_batch(noise(count), RATE), lhotse.Fbank().extract(noise(count), RATE))


@pytest.mark.parametrize("method", ["extract", "extract_batch"])
def test_audio_at_another_rate_is_refused(method):
    with pytest.raises(AssertionError, match="sampling_rate=8000"):
        getattr(Fbank(), method)(noise(1, 2000), 8000)


# As an object, and in Lhotse's functions


def test_copies_and_saved_settings_give_the_same_bits(tmp_path):
    ours, lhotses = both(num_filters=40, window_type="hamming")
    expected = ours.extract(noise(4000), RATE)
    ours.to_yaml(tmp_path / "fbank.yaml")
    loaded = Fbank.from_yaml(tmp_path / "fbank.yaml"), Fbank.from_dict(ours.to_dict())
    for each in pickle.loads(pickle.dumps(ours)), copy.deepcopy(ours), *loaded:
        assert type(each) is Fbank
        assert_same_bits(each.extract(noise(4000), RATE), expected)
    assert ours.to_dict() == lhotses.to_dict()
    assert type(FeatureExtractor.from_dict(ours.to_dict())) is lhotse.Fbank  # the registry is as it was


def test_threads_share_one():
    extractor, cuts = Fbank(), [noise(20000 + 500 * seed, seed=seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as threads:
        for cut, features in zip(cuts, threads.map(lambda cut: extractor.extract(cut, RATE), cuts), strict=True):
            assert_same_bits(features, extractor.extract(cut, RATE))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("compute_and_store_features", {}),
        pytest.param("compute_and_store_features", {"num_jobs": 2}, marks=pytest.mark.slow),
        ("compute_and_store_features_batch", {"num_workers": 0}),
        ("compute_and_store_features_batch", {"num_workers": 0, "collate": True}),
    ],
)
def test_lhotse_stores_and_mixes_its_features(tmp_path, function, options):
    cuts = audio_cuts(tmp_path / "audio", 3)
    stored = list(getattr(cuts, function)(Fbank(), tmp_path / "a", storage_type=LosslessChunkStoreWriter, **options))
    assert len(stored) == 3
    for cut in stored:
        assert_same_bits(cut.load_features(), cut.compute_features(Fbank()))
        assert_near_lhotses(cut.load_features(), cut.compute_features(lhotse.Fbank()))
    mix = stored[0].mix(stored[1], snr=10)
    assert mix.features_type == lhotse.Fbank.name and mix.load_features().shape == (mix.num_frames, 80)


@pytest.mark.parametrize("use_batch_extract", [True, False])
def test_on_the_fly(tmp_path, use_batch_extract):
    cuts = audio_cuts(tmp_path, 3)
    features, lengths = OnTheFlyFeatures(Fbank(), use_batch_extract=use_batch_extract)(cuts)
    expected, expected_lengths = OnTheFlyFeatures(lhotse.Fbank(), use_batch_extract=False)(cuts)
    assert torch.equal(lengths, expected_lengths)
    assert_near_lhotses(features.numpy(), expected.numpy())
