"""``extract --field --missing-only``."""

import os

import numpy as np
import pytest
from lhotse import Fbank, FbankConfig, NumpyHdf5Writer

from lhotse_chunkstore import ExtractionError, FeaturesUnavailableError, collate_custom_field, extract

from ...support.audio import write
from ...support.data import assert_same_bits
from ...support.manifests import save
from .models import Changed, model, result_of
from .results import output


@pytest.fixture
def store(tmp_path):
    """Returns some whole recordings with a field, in two folders that can be lost apart."""

    def store(extractor, cuts=None, **options):
        cuts = cuts or [write(tmp_path / f"{n}.wav", 3.013 + n, seed=n).to_cut().with_id(f"c{n}") for n in range(4)]
        for name, part in (("kept", cuts[:2]), ("lost", cuts[2:])):
            save(tmp_path / "audio.jsonl", part)
            paths = tmp_path / "audio.jsonl", tmp_path / f"{name}.jsonl", tmp_path / name
            extract(*paths, extractor=extractor, field="x", progress=False, **options)
        return output(tmp_path, "kept.jsonl") + output(tmp_path, "lost.jsonl")

    return store


def lose(folder):
    for path in folder.glob("*.lcs"):
        path.unlink()


@pytest.mark.parametrize("gives", ["embeddings", "codebooks first", "units", "vector"])
def test_only_what_is_lost_damaged_or_absent_is_computed(tmp_path, run, store, gives):
    cuts = store(model(gives), codec="rice")
    expected = [cut.load_x() for cut in cuts]
    (archive,) = (tmp_path / "lost").glob("*.lcs")
    content = bytearray(archive.read_bytes())
    content[-20] ^= 1
    archive.write_bytes(content)
    cuts[1].drop_custom("x")
    os.remove(cuts[0].recording.sources[0].source)  # an intact array needs no audio

    assert run(cuts, field="x", missing_only=True, dry_run=True).kept == 2
    report = run(field="x", missing_only=True)
    assert (report.kept, report.extracted) == (2, 2)
    repaired = output(tmp_path)
    assert [repaired[0], repaired[2]] == [cuts[0], cuts[2]]
    for cut, values in zip(repaired, expected, strict=True):
        assert_same_bits(cut.load_x(), values)
    assert run(field="x", missing_only=True).reused == 2


@pytest.mark.parametrize("gives", ["embeddings", "codebooks first"])
def test_windows_of_a_lost_array_get_its_frames_and_share_it(tmp_path, run, store, gives):
    windows = [window for cut in store(model(gives)) for window in cut.cut_into_windows(1.1)]
    expected = [window.load_x() for window in windows]
    lose(tmp_path / "lost")
    assert run(windows, field="x", missing_only=True).extracted == 2
    for window, values in zip(output(tmp_path), expected, strict=True):
        assert_same_bits(window.load_x(), values)


def test_windows_of_a_lost_segment_get_its_frames(tmp_path, run, store):
    whole = write(tmp_path / "long.wav", 20).to_cut()
    segments = [whole.truncate(offset=start, duration=3.013) for start in (0.5, 4, 8.37, 12)]
    windows = [cut.truncate(offset=1, duration=2) for cut in store(model(), segments)]
    expected = [window.load_x() for window in windows]
    lose(tmp_path / "lost")
    run(windows, field="x", missing_only=True)
    assert all(np.array_equal(cut.load_x(), values) for cut, values in zip(output(tmp_path), expected, strict=True))


@pytest.mark.parametrize(
    ("gives", "given", "message"),
    [
        ("embeddings", model(seed=1), "bins its values are typically"),
        ("vector", model("vector", seed=1), "bins its values are typically"),
        ("units", model("units", seed=1), "of its integers are not the stored ones"),
        ("tokens", model("codebooks first"), r"shape \(frames, 8\).*gives shape \(8, frames\)"),
        ("vector", model(), r"shape \(100\).*frame shift of 0.02"),
    ],
)
def test_another_extractor_is_refused_once_it_is_needed(tmp_path, run, store, gives, given, message):
    cuts = store(model(gives))
    assert run(cuts, extractor=given, field="x", missing_only=True).kept == 4
    lose(tmp_path / "lost")
    with pytest.raises(ExtractionError, match=f"a new 'x' for cut 'c2' may not match.*{message}"):
        run(extractor=given, field="x", missing_only=True)


def test_with_everything_lost_a_class_of_your_own_has_to_be_given(tmp_path, run, store):
    cuts = store(model("tokens"))[2:]
    lose(tmp_path / "lost")
    with pytest.raises(ExtractionError, match="unproven.*--extractor"):
        run(cuts, field="x", missing_only=True)
    assert run(extractor=model("tokens"), field="x", missing_only=True).extracted == 2


def test_lhotses_extractor_is_built_from_its_saved_settings(tmp_path, run, store):
    cuts = store(Fbank(FbankConfig(num_filters=40)), codec="rice", tick_power=-7)[2:]
    expected = [cut.load_x() for cut in cuts]
    lose(tmp_path / "lost")
    run(cuts, field="x", missing_only=True, codec="rice", tick_power=-7)
    assert all(np.array_equal(cut.load_x(), values) for cut, values in zip(output(tmp_path), expected, strict=True))


def test_a_loop_of_your_own_into_hdf5_is_finished(tmp_path, run, cuts):
    with NumpyHdf5Writer(tmp_path / "old") as writer:
        for cut in cuts[:3]:
            cut.x = writer.store_array(cut.id, result_of(model("tokens"), cut), 0.02, temporal_dim=0, start=cut.start)
    with pytest.raises(ExtractionError, match="no settings are saved.*--extractor"):
        run(cuts, field="x", missing_only=True)
    report = run(extractor=model("tokens"), field="x", missing_only=True)
    assert (report.kept, report.extracted) == (3, 3)
    assert all(np.array_equal(cut.x.load(), result_of(model("tokens"), cut)) for cut in output(tmp_path))


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_an_array_that_was_kept_through_a_change_of_speed_is_stale(tmp_path, run, store, factor):
    cuts = store(model("tokens"))
    report = run([*cuts, *(cut.perturb_speed(factor) for cut in cuts)], field="x", missing_only=True)
    assert (report.kept, report.extracted) == (4, 4)
    repaired = output(tmp_path)
    assert all(np.array_equal(cut.x.load(), result_of(model("tokens"), cut)) for cut in repaired)
    assert run(repaired, field="x", missing_only=True).kept == 8


def test_in_a_mix_only_the_tracks_that_have_the_field_are_repaired(tmp_path, run, store):
    *kept, speech, noise = store(model())
    expected = speech.x.load()
    lose(tmp_path / "lost")
    run([*kept, speech.mix(noise.drop_custom("x"), snr=10)], field="x", missing_only=True)
    first, second = (track.cut for track in output(tmp_path)[-1].tracks)
    assert np.array_equal(first.x.load(), expected) and not second.has_custom("x")


def test_a_cut_with_no_recording_keeps_an_intact_array_and_cannot_get_another(tmp_path, run, store):
    cuts = store(Changed(lambda hidden: hidden))
    for cut in cuts[1:3]:
        cut.recording = None
    lose(tmp_path / "lost")
    report = run(cuts, extractor=Changed(lambda hidden: hidden), field="x", missing_only=True, skip_errors=True)
    assert (report.kept, report.extracted) == (2, 1)
    assert "'c2'" in report.problems[0] and "no recording" in report.problems[0]


def test_what_is_not_an_array_is_not_replaced(run, store):
    cuts = store(model())
    cuts[3].x = "a label"
    with pytest.raises(ExtractionError, match="holds 'a label'.*--overwrite"):
        run(cuts, field="x", missing_only=True)
    report = run(field="x", missing_only=True, overwrite=True)
    assert (report.kept, report.extracted) == (3, 1)


def test_no_extractor_is_guessed(tmp_path, run, store):
    slower = [cut.perturb_speed(0.9) for cut in store(model(), codec="rice")]
    with pytest.raises(ExtractionError, match=r"field 'typo' is not known: no cut has an array there"):
        run(slower, field="typo", missing_only=True)
    with pytest.raises(ExtractionError, match="unproven"):
        run(field="x", missing_only=True)
    assert run(extractor=model(), field="x", missing_only=True).codec == "rice"


def test_small_values_tell_two_models_apart_too(tmp_path, run, store):
    one, other = (Changed(lambda hidden, sign=sign: hidden * sign / 1000) for sign in (1, -1))
    cuts = store(one)
    lose(tmp_path / "lost")
    with pytest.raises(ExtractionError, match="may not match"):
        run(cuts, extractor=other, field="x", missing_only=True)


def test_other_settings_than_the_saved_ones_need_proof(tmp_path, run, store):
    cuts = store(model())[2:]
    lose(tmp_path / "lost")
    with pytest.raises(ExtractionError, match=r"is not that of extractor-\w+.yaml"):
        run(cuts, extractor=model(seed=1), field="x", missing_only=True)


def test_an_array_of_another_kind_is_not_replaced_for_being_too_short(tmp_path, run, store):
    cuts = store(model())
    with NumpyHdf5Writer(tmp_path / "old") as writer:
        cuts[3].x = writer.store_array("a", np.arange(5), 0.04, temporal_dim=0)
    with pytest.raises(ExtractionError, match=r"old.h5.*--overwrite"):
        run(cuts, field="x", missing_only=True)


def test_the_tick_is_never_coarser_than_the_others(tmp_path, run, store):
    cuts = store(model(), codec="rice", tick_power=-12)
    lose(tmp_path / "lost")
    run(cuts, field="x", missing_only=True)
    assert all(abs(cut.x.load() - result_of(model(), cut)).max() <= 2**-13 for cut in output(tmp_path))


def test_intact_arrays_stay_at_a_rate_that_the_extractor_does_not_suit(run, store):
    cuts = store(model())
    assert run([cut.resample(8000) for cut in cuts], field="x", missing_only=True).kept == 4


def test_the_vectors_of_windows_are_refused_with_the_cause(tmp_path, run, store):
    windows = [cut.truncate(duration=1) for cut in store(model("vector"))]
    lose(tmp_path / "lost")
    with pytest.raises(ExtractionError, match="repair cuts before you truncate them"):
        run(windows, field="x", missing_only=True)


def test_with_every_vector_lost_only_those_of_whole_recordings_are_computed(tmp_path, run, store):
    cuts = store(model("vector"))
    expected = [cut.load_x() for cut in cuts]
    lose(tmp_path / "kept")
    lose(tmp_path / "lost")
    options = {"field": "x", "missing_only": True, "extractor": model("vector")}
    with pytest.raises(ExtractionError, match=r"may be those of longer cuts.*\. Extract the field from the cuts that"):
        run([cut.truncate(duration=1) for cut in cuts], **options)
    run(cuts, **options)
    for cut, vector in zip(output(tmp_path), expected, strict=True):
        assert_same_bits(cut.load_x(), vector)


def test_an_intact_vector_proves_that_segments_have_their_own(tmp_path, run, store):
    wholes = [write(tmp_path / f"{n}.wav", 3, seed=n).to_cut() for n in range(4)]
    cuts = store(model("vector"), [cut.truncate(offset=1) for cut in wholes])
    expected = cuts[3].load_x()
    lose(tmp_path / "lost")
    run(cuts, field="x", missing_only=True)
    assert_same_bits(output(tmp_path)[3].load_x(), expected)


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_frames_from_before_a_change_of_speed_are_not_collated_until_they_are_extracted_again(
    tmp_path, run, store, factor
):
    cuts = store(model())
    collate_custom_field([cut.perturb_volume(2) for cut in cuts], "x", 0.0)
    perturbed = [cut.perturb_speed(factor) for cut in cuts]
    with pytest.raises(FeaturesUnavailableError, match=r"c0.*'x' in .*kept.*change of speed.*extract --field x`"):
        collate_custom_field(perturbed, "x", 0.0)
    run(perturbed, field="x", extractor=model())
    batch, lengths = collate_custom_field(output(tmp_path), "x", 0.0)
    assert_same_bits(batch[0, : lengths[0]].numpy(), result_of(model(), perturbed[0])[: lengths[0]])
