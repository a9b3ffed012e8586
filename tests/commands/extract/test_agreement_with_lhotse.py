"""The cuts and the features are those of Lhotse's ``compute_and_store_features``."""

import json
import os

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Fbank, FbankConfig, Mfcc, NumpyFilesWriter, Recording, RecordingSet, SupervisionSet

from lhotse_chunkstore import ExtractionError, ManifestError, PrecomputedWithFallback, extract
from lhotse_chunkstore.manifests.references import STORAGE_FIELDS

from ...support.corpora import with_custom_arrays
from ...support.cuts import audio_cuts
from ...support.data import FBANK_ERROR, assert_same_bits, shared
from ...support.manifests import cli, lines, save
from ...support.versions import needs_lhotse_1_33
from .results import assert_extracted, output

KINDS = {
    "whole": lambda a, b: a,
    "window": lambda a, b: a.truncate(offset=0.2345, duration=0.6789),
    "speed": lambda a, b: a.perturb_speed(1.1),
    "volume": lambda a, b: a.perturb_volume(0.3),
    "speed of a window": lambda a, b: a.truncate(offset=0.3, duration=0.5).perturb_speed(0.9),
    "padded": lambda a, b: a.pad(3.0),
    "padded on both sides": lambda a, b: a.pad(3.0, direction="both"),
    "mixed": lambda a, b: a.mix(b, offset_other_by=0.37, snr=10),
    "appended": lambda a, b: a.append(b),
    "mixed and perturbed": lambda a, b: a.mix(b, snr=5).perturb_speed(1.1),
    "window of a mix": lambda a, b: a.append(b).truncate(offset=0.5, duration=1.2),
}


def plain(node):
    """Without what tells two backends apart."""
    if isinstance(node, dict):
        return {name: plain(value) for name, value in node.items() if name not in STORAGE_FIELDS}
    return [plain(each) for each in node] if isinstance(node, list) else node


def assert_as_lhotse(cuts, folder, extractor=None, **options):
    theirs = CutSet.from_cuts(cuts).compute_and_store_features(
        extractor or Fbank(), folder / "theirs", storage_type=NumpyFilesWriter, progress_bar=False, **options
    )
    ours = output(folder)
    assert [plain(cut.to_dict()) for cut in ours] == [plain(cut.to_dict()) for cut in theirs]
    for our, their in zip(ours, theirs, strict=True):
        assert_same_bits(our.load_features(), their.load_features())


@pytest.mark.parametrize(
    "mix_eagerly", [pytest.param(True, marks=needs_lhotse_1_33("which keeps the custom fields of a mix")), False]
)
def test_every_kind_of_cut(tmp_path, run, cuts, mix_eagerly):
    cuts[0].speaker_age = 41
    made = [make(cuts[0], cuts[1]).with_id(name) for name, make in KINDS.items()]
    report = run(made, codec="lossless", mix_eagerly=mix_eagerly)
    assert (report.cuts, report.skipped) == (len(KINDS), 0)
    # Lhotse's NumPy files are named by id, which the tracks of different mixes share.
    for position, cut in enumerate(output(tmp_path)):
        folder = tmp_path / str(position)
        folder.mkdir()
        save(folder / "out.jsonl", [cut])
        assert_as_lhotse([made[position]], folder, mix_eagerly=mix_eagerly)


def test_padding_alone_gets_its_sizes(tmp_path, run, cuts):
    padding = cuts[0].pad(3.0).tracks[1].cut
    assert run([padding]).arrays == 0
    assert lines(tmp_path / "out.jsonl") == [padding.compute_and_store_features(Fbank()).to_dict()]


def test_real_speech_on_two_jobs(tmp_path, run):
    cuts = [Recording.from_file(path).to_cut() for path in sorted(shared("speech").glob("*.flac"))[:12]]
    report = run(cuts, codec="lossless", jobs=2)
    assert report.hours * 3600 == pytest.approx(sum(cut.duration for cut in cuts), abs=0.01)
    assert_as_lhotse(cuts, tmp_path)


def test_one_channel_of_two_and_both(tmp_path, run):
    soundfile.write(tmp_path / "two.wav", np.random.default_rng(0).uniform(-0.5, 0.5, (16000, 2)), 16000)
    both = Recording.from_file(tmp_path / "two.wav").to_cut()
    with pytest.raises(ExtractionError, match="two.wav: its 2 channels differ.*--mono first or --mono mix"):
        run([*both.to_mono(), both], codec="lossless")
    run([*both.to_mono(), both], codec="lossless", mono="first")
    left, right, whole = output(tmp_path)
    assert_same_bits(right.load_features(), right.compute_features(Fbank()))
    assert_same_bits(whole.load_features(), left.load_features())
    # Lhotse computes both channels and keeps the first. Some BLAS builds round that differently from one alone.
    np.testing.assert_allclose(whole.load_features(), both.compute_features(Fbank()), rtol=0, atol=1e-5)
    assert whole.features.channels == [0, 1]


def test_a_mix_of_channels_is_stored_and_recomputed_as_one(tmp_path, run):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (16000, 2))
    soundfile.write(tmp_path / "two.wav", samples, 16000)
    both = Recording.from_file(tmp_path / "two.wav").to_cut()
    expected = Fbank().extract(both.load_audio().mean(axis=0), 16000)
    run([both], codec="lossless", mono="first")
    run([both], codec="lossless", mono="mix")
    (cut,) = output(tmp_path)
    np.testing.assert_allclose(cut.load_features(), expected, atol=1e-4)
    os.remove(cut.features.storage_path)
    np.testing.assert_allclose(PrecomputedWithFallback()(CutSet.from_cuts([cut]))[0][0], expected, atol=1e-4)


def test_channels_that_are_the_same_need_no_choice(tmp_path, run):
    soundfile.write(tmp_path / "two.wav", np.random.default_rng(0).uniform(-0.5, 0.5, (16000, 1)).repeat(2, 1), 16000)
    both = Recording.from_file(tmp_path / "two.wav").to_cut()
    run([both], codec="lossless")
    np.testing.assert_allclose(output(tmp_path)[0].load_features(), both.compute_features(Fbank()), atol=1e-5)


def test_a_width_that_follows_the_channels(tmp_path, run, cuts):
    class SideBySide(Fbank):
        def extract(self, samples, sampling_rate):
            return np.hstack([Fbank.extract(self, channel[None], sampling_rate) for channel in samples])

    soundfile.write(tmp_path / "two.wav", np.tile(cuts[0].load_audio().T, 2), 16000)
    run([cuts[0], Recording.from_file(tmp_path / "two.wav").to_cut().pad(3.0)], extractor=SideBySide())
    assert [(cut.num_features, cut.load_features().shape[1]) for cut in output(tmp_path)] == [(80, 80), (160, 160)]


def test_recordings_with_supervisions_in_another_order(tmp_path, cuts, arguments):
    recordings = RecordingSet.from_recordings(cut.recording for cut in cuts)
    supervisions = [each for cut in cuts[:0:-1] for each in cut.supervisions]
    recordings.to_file(tmp_path / "in.jsonl")
    stray = audio_cuts(tmp_path / "other", 1, seed=1)[0].supervisions
    SupervisionSet.from_segments(supervisions + stray).to_file(tmp_path / "labels.jsonl.gz")
    printed = cli(*arguments, "--supervisions", tmp_path / "labels.jsonl.gz", "--codec", "lossless").output
    assert "1 supervision was left out" in printed
    assert_as_lhotse(CutSet.from_manifests(recordings, SupervisionSet.from_segments(supervisions)), tmp_path)


def test_the_supervisions_of_other_recordings_are_refused_before_any_work(tmp_path, run, cuts):
    RecordingSet.from_recordings([cuts[0].recording]).to_file(tmp_path / "in.jsonl")
    with pytest.raises(ManifestError, match="in.jsonl: none of the supervisions is of one of its recordings"):
        run(supervisions=SupervisionSet.from_segments(cuts[1].supervisions))
    assert not (tmp_path / "out.jsonl").exists() and not list(tmp_path.glob("new/*.lcs"))


def test_supervisions_do_not_go_with_cuts(tmp_path, run, cuts):
    with pytest.raises(ManifestError, match="line 1.*supervisions go with a manifest of recordings"):
        run(supervisions=SupervisionSet.from_segments(cuts[0].supervisions))


def test_a_lazy_set_is_gone_through_once(tmp_path, cuts):
    seen = []
    lazy = CutSet.from_jsonl_lazy(tmp_path / "in.jsonl").map(lambda cut: seen.append(cut) or cut.perturb_speed(0.9))
    extract(lazy, tmp_path / "out.jsonl", tmp_path / "new", extractor=Mfcc(), progress=False)
    assert len(seen) == len(cuts)
    assert_extracted([cut.perturb_speed(0.9) for cut in cuts], tmp_path, Mfcc())


def test_audio_in_memory_is_refused_with_the_remedy(tmp_path, cuts):
    with pytest.raises(ManifestError, match="save_audios"):
        extract(CutSet.from_cuts([cuts[0].move_to_memory()]), tmp_path / "out.jsonl", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_unknown_fields_survive_at_every_depth(tmp_path, run, cuts):
    items = lines(tmp_path / "in.jsonl")
    for item in items:
        for node in (item, item["recording"], item["recording"]["sources"][0], item["supervisions"][0]):
            node["from_the_future"] = {"text": "naïve 言葉", "list": [1, None]}
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    run()
    written = lines(tmp_path / "out.jsonl")
    assert all(item.pop("features")["num_features"] == 80 for item in written)
    assert written == items


def test_the_default_follows_the_rate_of_each_cut(tmp_path, run):
    cuts = [audio_cuts(tmp_path / "audio", 1, rate=rate, seed=rate)[0] for rate in (8000, 16000, 22050, 48000)]
    run(cuts)
    for cut in output(tmp_path):
        config = FbankConfig(sampling_rate=cut.sampling_rate, frame_shift=cut.features.frame_shift)
        assert cut.features.frame_shift == pytest.approx(0.01, rel=0.003)
        assert np.abs(cut.load_features() - cut.compute_features(Fbank(config))).max() <= 1 / 64 + FBANK_ERROR


def test_an_extractor_for_another_rate_stops_the_job_at_its_start(tmp_path, run, cuts):
    with pytest.raises(ExtractionError, match="line 7.*8000 Hz, and the extractor is for 16000 Hz. Resample"):
        run([*cuts, cuts[0].resample(8000).with_id("low")], extractor=Fbank())
    assert not list((tmp_path / "new").glob("*.lcs"))


def test_cuts_of_the_same_audio_share_an_array(tmp_path, run, cuts):
    twins = [cuts[0], cuts[1], cuts[0].with_id("again")]
    assert run(twins).arrays == 2
    assert_extracted(twins, tmp_path)


@pytest.mark.parametrize("direction", ["right", "left", "both"])
@pytest.mark.parametrize("pad_values", [None, {"tokens": -1}])
@pytest.mark.filterwarnings("ignore:.*pad_value_dict")
def test_a_padded_cut_keeps_its_custom_arrays_aligned_and_its_other_fields(tmp_path, run, cuts, direction, pad_values):
    (cut,) = with_custom_arrays(cuts[:1], tmp_path)
    cut.accent = "Welsh"
    padded = cut.truncate(offset=0.4, duration=0.5).pad(1.5, direction=direction, pad_value_dict=pad_values)
    line = padded.to_dict() | {"a_later_field": [1, 2]}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    run()
    (new,) = lines(tmp_path / "out.jsonl")
    assert new.pop("a_later_field") == [1, 2]
    (new,) = CutSet.from_dicts([new])
    assert new.accent == "Welsh" and new.num_frames == 150
    assert_same_bits(new.load_tokens(), padded.load_tokens())
    assert_same_bits(new.load_embedding(), cut.load_embedding())
