"""Audio that is not as long as its manifest says: the message if Lhotse refuses it, and the count if it pads it."""

import os
import tracemalloc

import pytest
from lhotse import MonoCut

from ...support.audio import declared, needs_ffmpeg, through, write
from .results import assert_extracted

pytestmark = pytest.mark.filterwarnings("ignore:You requested a subset")


def part(recording, start, duration):
    return MonoCut("cut", start, duration, 0, recording=recording)


def numbered(cuts):
    return [cut.with_id(str(number)) for number, cut in enumerate(cuts)]


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "command"])
def test_a_wrong_duration_is_said_plainly(tmp_path, run, name):
    path = tmp_path / name.replace("command", "a.wav")
    write(path, 2)
    longer, shorter = declared(path, 4), declared(path, 1)
    if name == "command":
        longer, shorter = through("cat {}", longer), through("cat {}", shorter)
    good = write(tmp_path / "good.wav", 1).to_cut()
    cuts = [
        good,
        longer.to_cut(),
        part(longer, 1, 2),
        part(longer, 3, 1),
        longer.perturb_speed(2).to_cut(),
        good.mix(longer.to_cut()),
        shorter.to_cut(),
    ]
    problems = run(numbered(cuts), skip_errors=True).problems
    for problem, seconds in zip(problems, [4] * 5 + [1], strict=True):
        assert f"{path}: the audio lasts 2 s, and its recording declares {seconds} s. Restore the file, or" in problem
        assert "report" not in problem and "good.wav" not in problem


def test_a_wrong_sampling_rate_is_not_taken_for_a_wrong_duration(tmp_path, run):
    write(tmp_path / "a.wav", 4, rate=8000)
    recording = declared(tmp_path / "a.wav", 4)
    cuts = [recording.to_cut(), part(recording, 1, 2), write(tmp_path / "good.wav", 1).to_cut()]
    problems = run(numbered(cuts), skip_errors=True).problems
    assert ["the audio is at 8000 Hz, and its recording declares 16000 Hz" in each for each in problems] == [True] * 2


@pytest.mark.parametrize("batch_duration", [None, 5])
def test_padded_cuts_are_counted(tmp_path, run, batch_duration):
    right = write(tmp_path / "a.wav", 2)
    longer, rounded, shorter = (declared(tmp_path / "a.wav", seconds) for seconds in (2.02, 2.000125, 1.98))
    padded = [
        longer.to_cut(),
        part(longer, 1.5, 0.52),
        part(right, 1.51, 0.5),
        longer.perturb_speed(0.9).to_cut(),
        right.to_cut().mix(longer.to_cut(), snr=5),
    ]
    others = [right.to_cut().pad(3), part(longer, 0, 2), rounded.to_cut(), shorter.to_cut()]
    others += [right.perturb_speed(1.1).to_cut(), part(right.perturb_speed(0.9), 1.2345, 0.9876)]
    assert not [note for note in run(numbered(others), batch_duration=batch_duration).notes if "padded" in note]
    cuts = numbered(others + padded)
    (note,) = [note for note in run(cuts, batch_duration=batch_duration).notes if "padded" in note]
    assert note.startswith("5 cuts are longer than their audio")
    if batch_duration is None:
        assert_extracted(cuts, tmp_path)


def test_a_wrong_sampling_rate_fails_even_a_cut_that_lhotse_would_trim_to_fit(tmp_path, run):
    right = write(tmp_path / "a.wav", 4)
    cuts = [part(declared(tmp_path / "a.wav", 4, rate=8000), 1, 0.3), part(right.perturb_speed(2), 1, 0.3)]
    (problem,) = run(numbered(cuts), skip_errors=True).problems
    assert "cut '0'" in problem and "the audio is at 16000 Hz, and its recording declares 8000 Hz" in problem


# Without ffmpeg, Lhotse fails on the FLAC file before it has a length, and the message passes its words on.
@pytest.mark.parametrize("name", [pytest.param("a.flac", marks=needs_ffmpeg), "a.mp3"])
def test_a_file_that_is_cut_off_behind_its_header_is_blamed_and_not_the_cut(tmp_path, run, name):
    recording = write(tmp_path / name, 10)
    os.truncate(tmp_path / name, os.path.getsize(tmp_path / name) // 2)
    cuts = [part(recording, 0, 1), part(recording, 8, 1), part(recording, 8, 0.25), part(recording, 11, 1)]
    *cut_off, too_late = run(numbered(cuts), skip_errors=True).problems
    assert len(cut_off) == 2
    for problem in cut_off:
        assert f"{name}: the audio ends or is damaged before 8 s, and its recording declares 10 s" in problem
    assert "the cut starts after its recording, which declares 10 s" in too_late


def test_a_cut_after_a_commands_output_does_not_load_all_of_that(tmp_path, run):
    write(tmp_path / "a.wav", 200)
    recording = through("cat {}", declared(tmp_path / "a.wav", 210))
    cuts = numbered([part(recording, 1, 1), part(recording, 205, 1)])
    run(cuts[:1])  # which does the imports
    tracemalloc.start()
    try:
        (problem,) = run(cuts, skip_errors=True).problems
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "the audio lasts 200 s, and its recording declares 210 s" in problem
    assert peak < os.path.getsize(tmp_path / "a.wav") / 2
