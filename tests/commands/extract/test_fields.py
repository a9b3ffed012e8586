"""``extract --field``: what it stores, what it leaves alone, and what it refuses."""

import json
import signal

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from lhotse import CutSet, Fbank, NumpyHdf5Writer, validate
from lhotse.array import Array, TemporalArray

from lhotse_chunkstore import ChunkStoreWriter, ExtractionError, ManifestError, extract
from lhotse_chunkstore.cli import main

from ...support.audio import write
from ...support.cuts import audio_cuts
from ...support.data import FBANK_ERROR, assert_same_bits, assert_within_half_tick
from ...support.interruptions import interrupt, slow_command
from ...support.manifests import save
from .models import Changed, Model, ModelConfig, Padding, model, result_of
from .results import output

TIME_AXES = {"embeddings": 0, "tensor": 0, "halves": 0, "layers": 1, "tokens": 0, "codebooks first": 1, "units": 0}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def segments(tmp_path):
    """Cuts of one recording, of which only the first starts at 0. The last has as many frames as a vector's length."""
    whole = write(tmp_path / "long.wav", 12).to_cut()
    spans = [(0, 3.013), (3.5, 2.5), (7, 2.02)]
    return [whole.truncate(offset=start, duration=seconds).with_id(f"at-{start}") for start, seconds in spans]


@pytest.mark.parametrize("batch_duration", [None, 7])
@pytest.mark.parametrize(("gives", "axis"), TIME_AXES.items())
def test_frames_are_a_temporal_array_whose_windows_are_right(tmp_path, run, segments, gives, axis, batch_duration):
    run(segments, extractor=model(gives), field="x", batch_duration=batch_duration)
    for cut in output(tmp_path):
        expected = result_of(model(gives), cut)
        assert isinstance(cut.x, TemporalArray) and tuple(cut.x.shape) == expected.shape
        assert (cut.x.temporal_dim, cut.x.frame_shift, cut.x.start) == (axis, 0.02, cut.start)
        assert_same_bits(cut.load_x(), expected)
        window = cut.truncate(offset=1, duration=0.5)
        assert_same_bits(window.load_x(), expected.take(range(50, 75), axis))
        validate(cut)


@pytest.mark.parametrize("batch_duration", [None, 7])
@pytest.mark.parametrize("gives", ["vector", "score"])
def test_a_result_of_one_size_is_an_array(tmp_path, run, segments, gives, batch_duration):
    assert len(result_of(model(), segments[-1])) == len(result_of(model("vector"), segments[-1]))
    run(segments, extractor=model(gives), field="x", batch_duration=batch_duration)
    for cut in output(tmp_path):
        assert isinstance(cut.x, Array)
        assert_same_bits(cut.load_x(), result_of(model(gives), cut))


def test_a_vector_needs_no_frame_shift(tmp_path, run, segments):
    run(segments, extractor=Changed(lambda hidden: hidden.max(axis=0)[None], frame_shift=None), field="x")
    assert [cut.load_x().shape for cut in output(tmp_path)] == [(1, 100)] * 3


def test_a_frame_shift_need_not_be_whole_samples(tmp_path, run, segments):
    def at_75_a_second(hidden):
        return hidden[np.arange(len(hidden) * 3 // 2) * 2 // 3]

    run(segments, extractor=Changed(at_75_a_second, frame_shift=1 / 75), field="x")
    cut = output(tmp_path)[0]
    assert np.array_equal(cut.truncate(offset=2, duration=1).load_x(), cut.x.load()[150:225])


def test_all_else_stays_as_it_is(tmp_path, run, cuts):
    run(cuts)
    before = lines(tmp_path / "out.jsonl")
    for line in before:
        line.update(unknown=[1], custom={"note": "é", "chunkstore_mono_mix": True})
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in before))
    extract(tmp_path / "in.jsonl", tmp_path / "x.jsonl", tmp_path / "new", extractor=model(), field="x", progress=False)
    after = lines(tmp_path / "x.jsonl")
    assert all(line["custom"].pop("x") for line in after)
    assert after == before


def test_floats_follow_the_precision_rule_and_integers_stay_exact(tmp_path, run, segments):
    report = run(segments, extractor=model(), field="x", codec="rice")
    exact = np.concatenate([result_of(model(), cut) for cut in segments])
    error = np.concatenate([cut.x.load() for cut in output(tmp_path)]) - exact
    assert 10 * np.log10(np.square(exact).sum() / np.square(error).sum()) > 40
    assert report.stored_bytes * 8 / exact.size < 9

    run(extractor=model("codebooks first"), field="x", codec="rice", tick_power=3)
    assert all(np.array_equal(cut.x.load(), result_of(model("codebooks first"), cut)) for cut in output(tmp_path))

    assert run(field="x").tick_power == -5
    for cut in output(tmp_path):
        assert_within_half_tick(cut.load_x(), cut.compute_features(Fbank()), slack=FBANK_ERROR)


@pytest.mark.parametrize(
    "name",
    ["features", "recording", "id", "duration", "custom", "type", "tracks", "audio", "pad", "num_frames", "load_x"],
)
def test_lhotses_own_names_are_refused(tmp_path, run, cuts, name):
    with pytest.raises(ExtractionError, match=f"'{name}' is Lhotse's own"):
        run(extractor=model(), field=name, overwrite=True)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["", " ", "a\nb", "chunkstore_trimmed"])
def test_other_names_that_cannot_work_are_refused(run, cuts, name):
    with pytest.raises(ExtractionError, match="name"):
        run(extractor=model(), field=name)


def test_a_field_that_holds_something_else_needs_overwrite(tmp_path, run, cuts):
    run(extractor=model(), field="x")
    ours = output(tmp_path)
    assert run(ours, extractor=model(), field="x").reused == len(cuts)
    with NumpyHdf5Writer(tmp_path / "old") as writer:
        in_hdf5 = writer.store_array("a", np.arange(3))
    for value in ["text", 0, cuts[0].recording, in_hdf5, ours[0].x]:
        held = [*cuts[:-1], cuts[-1].with_custom("x", value)]
        with pytest.raises(ExtractionError, match=f"in.jsonl: the field 'x' of cut '{cuts[-1].id}'.*--overwrite"):
            run(held, extractor=model(seed=1), field="x", skip_errors=True)
    run(extractor=model(seed=1), field="x", overwrite=True)
    assert all(np.array_equal(cut.x.load(), result_of(model(seed=1), cut)) for cut in output(tmp_path))


def test_an_output_with_another_field_is_not_replaced(tmp_path, run, cuts):
    run(extractor=model(), field="x")
    for other in ({"field": "y", "extractor": model()}, {}):
        with pytest.raises(ManifestError, match="--overwrite"):
            run(**other)
    assert all(cut.has_custom("x") for cut in output(tmp_path))


@pytest.mark.parametrize(
    ("extractor", "message"),
    [
        (Changed(lambda hidden: hidden, frame_shift=0.01), "does not go with its frame_shift"),
        (Changed(lambda hidden: hidden, frame_shift=None), "does not go with its frame_shift"),
        (Changed(lambda hidden: hidden @ hidden.T), "time on one axis"),
        (Changed(lambda hidden: np.pad(hidden, [(10, 0), (0, 0)])), r"line 1.*shape \(160, 100\).*151 frames"),
        (Changed(lambda hidden: hidden[:, : 99 if len(hidden) == 124 else 100]), "line 2.*Only the axis of time"),
        (Changed(lambda hidden: {"hidden": hidden}), "line 1.*dtype object"),
        (Changed(lambda hidden: np.resize(hidden, (1500, 100))), "30 s of frames.*leave out its padding"),
        (Changed(lambda hidden: 1 / 0), "line 1.*failed on noise at 16000 Hz.*division by zero"),
    ],
)
def test_results_that_would_load_wrongly_are_refused(tmp_path, run, segments, extractor, message):
    with pytest.raises(ExtractionError, match=message):
        run(segments, extractor=extractor, field="x")
    assert not (tmp_path / "out.jsonl").exists()


def test_a_padded_cut_stays_padded_and_a_mix_needs_keep_tracks(tmp_path, run, segments):
    first, second, _ = segments
    padded = second.pad(4, direction="left", pad_value_dict={"x": -7})
    run([padded], extractor=model("codebooks first"), field="x")
    (cut,) = output(tmp_path)
    tokens, expected = cut.load_x(), result_of(model("codebooks first"), second)
    assert tokens.shape == (8, 200) and (tokens[:, :75] == -7).all() and np.array_equal(tokens[:, 75:199], expected)
    assert cut.tracks[0] == padded.tracks[0]

    with pytest.raises(ExtractionError, match="line 1.*it is a mix.*--keep-tracks"):
        run([first.mix(second, snr=10)], extractor=model(), field="x")
    run(extractor=model(), field="x", mix_eagerly=False)
    for track, original in zip(output(tmp_path)[0].tracks, (first, second), strict=True):
        assert np.array_equal(track.cut.x.load(), result_of(model(), original))


@pytest.mark.parametrize("gives", ["units", "vector", "layers"])
def test_channels_are_not_dropped_unasked(tmp_path, run, gives):
    stereo = write(tmp_path / "two.wav", 2, channels=2).to_cut()
    with pytest.raises(ExtractionError, match="2 channels differ.*--mono"):
        run([stereo], extractor=model(gives), field="x")
    run(extractor=model(gives), field="x", mono="mix")
    (cut,) = output(tmp_path)
    assert np.array_equal(cut.load_x(), model(gives).extract(stereo.load_audio().mean(axis=0, keepdims=True), 16000))
    assert list(cut.custom) == ["x"]


def test_the_padded_array_of_a_mix_keeps_its_time_axis(tmp_path, run, segments):
    cut, tokens = segments[0].truncate(duration=3), np.arange(8 * 150).reshape(8, 150)
    for writer_class in (ChunkStoreWriter, NumpyHdf5Writer):
        with writer_class(tmp_path / "tokens") as writer:
            cut.tokens = writer.store_array("a", tokens, frame_shift=0.02, temporal_dim=1)
        run([cut.pad(4)])
        assert np.array_equal(output(tmp_path)[0].truncate(offset=1, duration=1).load_tokens(), tokens[:, 50:100])
    with pytest.raises(ExtractionError, match="cannot be cut along axis 1"):
        run([cut.truncate(duration=2).pad(4)])


@pytest.mark.parametrize("gives", ["embeddings", "codebooks first", "units", "vector"])
def test_a_rerun_reuses_only_what_the_model_still_gives(tmp_path, run, segments, gives, monkeypatch):
    options = {"extractor": model(gives), "field": "x", "codec": "rice"}
    run(segments[:2], **options)
    report = run(segments, **options)
    assert (report.reused, report.extracted) == (2, 1)
    with_new_weights = model(gives, seed=1)
    monkeypatch.setattr(Model, "extract", lambda _, *audio, real=Model.extract: real(with_new_weights, *audio))
    assert run(**options).extracted == 3


def test_a_model_that_feels_its_padding_resumes_too(run, segments):
    short = [cut.truncate(duration=0.5, preserve_id=True) for cut in segments[1:]]
    options = {"extractor": Padding(), "field": "x", "batch_duration": 60}
    run([*short, segments[0]], **options)
    assert run(**options).reused == 3


class Collated(Model):
    """Takes a padded batch with its lengths, and gives a padded one back."""

    def extract_batch(self, samples, sampling_rate, lengths):
        rows = [self.extract(row[None, :length], sampling_rate) for row, length in zip(samples, lengths, strict=True)]
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True)


def test_a_batch_with_real_lengths_and_a_padded_result_is_right(tmp_path, run, segments):
    nearly_as_long = segments[0].truncate(duration=2.95)
    run([*segments, nearly_as_long], extractor=Collated(ModelConfig("units")), field="x", batch_duration=60)
    assert all(np.array_equal(cut.x.load(), result_of(model("units"), cut)) for cut in output(tmp_path))


def test_a_dry_run_tells_the_size(tmp_path, run):
    long = write(tmp_path / "long.wav", 70).to_cut()
    for gives in ("vector", "codebooks first"):
        estimate = run([long], extractor=model(gives), field="x", dry_run=True).stored_bytes
        assert estimate == pytest.approx(run(extractor=model(gives), field="x").stored_bytes, rel=0.1)


class LoadsLate(Model):
    """Loads its model at the first call, and cannot be pickled after that."""

    def extract(self, samples, sampling_rate):
        self.session = (each for each in ())
        return super().extract(samples, sampling_rate)


class WeightNormalised(Model):
    """Has a layer that torch refuses to pickle, as wav2vec2, HuBERT and Encodec have."""

    def __init__(self, config=None):
        super().__init__(config)
        self.layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
        self.gain = 1

    def extract(self, samples, sampling_rate):
        return super().extract(samples, sampling_rate) * self.gain


@pytest.mark.slow
@pytest.mark.parametrize("extractor_class", [LoadsLate, WeightNormalised])
@pytest.mark.parametrize("gives", ["vector", "codebooks first"])
def test_workers_give_the_same(tmp_path, run, tune, extractor_class, gives):
    tune(page_cuts=2, task_cuts=2)
    run(audio_cuts(tmp_path / "audio", 9), extractor=extractor_class(ModelConfig(gives)), field="x", jobs=2)
    assert [np.array_equal(cut.x.load(), result_of(model(gives), cut)) for cut in output(tmp_path)] == [True] * 9


@pytest.mark.slow
def test_a_model_that_neither_pickles_nor_is_as_built_is_refused(tmp_path, run, tune):
    tune(task_cuts=1)
    extractor = WeightNormalised()
    extractor.gain = 2
    with pytest.raises(ExtractionError, match=r"cannot be sent.*parametrized.*Use one job"):
        run(audio_cuts(tmp_path / "audio", 9), extractor=extractor, field="x", jobs=2)
    assert run(extractor=extractor, field="x").extracted == 9


def test_the_command(tmp_path, cuts, arguments):
    (tmp_path / "model.yaml").write_text("feature_type: model\ngives: tokens\n")
    result = CliRunner().invoke(main, [*map(str, arguments), "--field=codes", f"--extractor={tmp_path}/model.yaml"])
    assert result.exit_code == 0 and "The field 'codes'" in result.output
    assert all(np.array_equal(cut.codes.load(), result_of(model("tokens"), cut)) for cut in output(tmp_path))
    assert CliRunner().invoke(main, ["verify", str(tmp_path / "out.jsonl")]).exit_code == 0


@pytest.mark.slow
def test_a_killed_run_carries_on(tmp_path, run, arguments):
    save(tmp_path / "in.jsonl", audio_cuts(tmp_path / "audio", 24))
    (tmp_path / "model.yaml").write_text("feature_type: model\ngives: codebooks first\n")
    options = ["--field=x", f"--extractor={tmp_path}/model.yaml", "--import=tests.commands.extract.models", "-q"]

    def has_records():
        return any(path.stat().st_size > 8000 for path in tmp_path.glob("new/*.lcs"))

    interrupt(slow_command("task_cuts=2"), [*arguments, *options], has_records, "group", signal.SIGKILL)
    report = run(extractor=model("codebooks first"), field="x")
    assert report.reused and report.extracted
    for cut in CutSet.from_file(tmp_path / "out.jsonl"):
        assert np.array_equal(cut.x.load(), result_of(model("codebooks first"), cut))
