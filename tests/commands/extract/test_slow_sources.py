"""Commands, and files that cannot be sought in, are decoded once, in bounded memory and with nothing left behind."""

import errno
import io
import os
import tempfile
import tracemalloc

import audioread
import psutil
import pytest
from lhotse import MonoCut

from lhotse_chunkstore import ExtractionError
from lhotse_chunkstore.commands.extract import clips
from lhotse_chunkstore.commands.extract.cuts import CutFields
from lhotse_chunkstore.commands.extract.extractor import spec_for
from lhotse_chunkstore.features.precision import EXACT

from ...support.audio import audio_backend, through, write
from .results import Probe, assert_extracted

pytestmark = pytest.mark.filterwarnings("ignore:You requested a subset")


def windows(recording, *starts):
    return [MonoCut(f"cut-{number}", start, 0.5, 0, recording=recording) for number, start in enumerate(starts)]


def computed(cuts, batch_duration=None):
    """Yields the results of one task."""
    fields = [CutFields(cut.to_dict()) for cut in cuts]
    options = clips.ExtractionOptions(spec_for(Probe(), None), EXACT, batch_duration, None, None)
    for result in clips.compute(options, [clips.Clip(each.audio_only(), each.timing()) for each in fields]):
        assert isinstance(result, clips.Computed), result
        yield result


@pytest.fixture
def counted(tmp_path):
    """Makes the recording of a command, which adds its name to the file ``calls`` each time that it runs."""
    recording = write(tmp_path / "a.wav", 4)
    return lambda name: through(f"printf {name} >> {tmp_path}/calls; cat {{}}", recording)


@pytest.fixture
def temporary_files(tmp_path, monkeypatch):
    """Gives a function that counts the temporary files which this process has open. None may have a name."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    made, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: made.append(make()) or made[-1])

    def count():
        assert not os.listdir(folder)
        return sum(not file.closed for file in made)

    return count


@pytest.mark.parametrize("batch_duration", [None, 1])
def test_a_command_runs_once_for_all_that_use_it(tmp_path, counted, batch_duration):
    a, b = windows(counted("a"), 3, 0, 2, 1.8), windows(counted("b").perturb_speed(0.9), 1, 0)
    cuts = [a[0], b[0], a[1], a[2].mix(b[1], snr=10), a[3]]
    assert len(list(computed(cuts, batch_duration))) == 5
    assert sorted((tmp_path / "calls").read_text()) == ["a", "b"]


def test_a_file_is_decoded_once_and_no_further_than_its_cuts(tmp_path, monkeypatch):
    sizes, make = [], tempfile.TemporaryFile
    opened, audio_open = [], audioread.audio_open
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: sizes.append(make()) or sizes[-1])
    monkeypatch.setattr(
        audioread, "audio_open", lambda *given, **named: opened.append(1) or audio_open(*given, **named)
    )
    recording = write(tmp_path / "a.wav", 20)
    with audio_backend("AudioreadBackend"):
        results = computed(windows(recording, 2, 0, 1))
        next(results)
        assert os.fstat(sizes[0].fileno()).st_size < 4 * 32000
        assert len(list(results)) == 2 and len(opened) == 1
        assert len(list(computed(windows(recording, 19)))) == 1 and len(sizes) == 1  # a lone cut needs no file


def test_a_source_is_closed_after_its_last_cut_or_with_its_task(counted, temporary_files):
    cuts = [*windows(counted("a"), 0, 1), *windows(counted("b"), 0, 1, 2)]
    descriptors = psutil.Process().num_fds()
    assert [temporary_files() for _ in computed(cuts)] == [1, 0, 1, 1, 0]
    stopped = computed(cuts)
    next(stopped)
    stopped.close()
    assert temporary_files() == 0 and psutil.Process().num_fds() <= descriptors


def test_only_so_many_sources_stay_open_and_those_are_the_slow_ones(tmp_path, counted, temporary_files, tune):
    tune(open_sources=2)
    recordings = [write(tmp_path / "quick.wav", 2), counted("a"), counted("b"), counted("c")]
    cuts = [cut for start in (0, 1) for recording in recordings for cut in windows(recording, start)]
    assert max(temporary_files() for _ in computed(cuts)) == 2
    assert (tmp_path / "calls").read_text() == "abcc"


def test_a_commands_output_is_not_held_in_memory(tmp_path):
    cuts = windows(through("cat {}", write(tmp_path / "a.wav", 60, subtype="DOUBLE")), 59, 0)
    next(computed(cuts[:1]))
    tracemalloc.start()
    try:
        assert len(list(computed(cuts))) == 2
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "a.wav").stat().st_size / 2


@pytest.mark.parametrize("batch_duration", [None, 1])
def test_a_second_run_checks_and_reuses_them(tmp_path, run, batch_duration):
    recordings = through("cat {}", write(tmp_path / "a.wav", 6)), write(tmp_path / "a.mp3", 6)
    cuts = [cut for recording in recordings for cut in windows(recording, 3, 0, 2)]
    cuts = [cut.with_id(str(number)) for number, cut in enumerate(cuts)]
    assert run(cuts, batch_duration=batch_duration).extracted == 6
    assert run(batch_duration=batch_duration).reused == 6


@pytest.mark.parametrize(
    ("command", "how"),
    [("exit 3; {}", "exited with 3"), ("head -c 60000 {}; kill -9 $$", "was killed by signal 9")],
)
def test_a_command_that_fails(tmp_path, run, command, how):
    recording = through(command, write(tmp_path / "a.wav", 4))
    good = write(tmp_path / "good.wav", 1).to_cut()
    problems = run([*windows(recording, 1.5, 3), good], skip_errors=True).problems
    assert len(problems) == 2 and all("a.wav" in each and f"the command {how}, and" in each for each in problems)


def test_a_command_that_fails_after_all_its_audio_is_taken_as_lhotse_takes_it(tmp_path, run):
    cuts = windows(through("cat {}; false", write(tmp_path / "a.wav", 1)), 0, 0.5)
    run(cuts)
    assert_extracted(cuts, tmp_path)


@pytest.mark.parametrize("batch_duration", [None, 1])
def test_a_full_temporary_disk_stops_the_job(tmp_path, run, monkeypatch, batch_duration):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    cuts = windows(through("cat {}", write(tmp_path / "a.wav", 4)).perturb_volume(2), 0, 1)
    make = tempfile.TemporaryFile
    with monkeypatch.context() as patch:
        patch.setattr(
            tempfile, "TemporaryFile", lambda *given, **named: make(*given, **named) if given or named else Full()
        )
        with pytest.raises(ExtractionError, match=r"file of audio: No space left on device\. .*TMPDIR.* carry on\.$"):
            run(cuts, skip_errors=True, batch_duration=batch_duration)
    assert run().extracted == 2
