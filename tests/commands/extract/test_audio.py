"""A worker's samples are Lhotse's to the bit, however it came by them, and it refuses what Lhotse refuses."""

import contextlib
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import soundfile
from lhotse import AudioSource, MonoCut, MultiCut, Recording
from lhotse.audio.backend import LibsndfileBackend

from lhotse_chunkstore.commands.extract import audio
from lhotse_chunkstore.commands.extract.audio import lengths, mp3
from lhotse_chunkstore.commands.extract.audio.sources import TaskSources
from lhotse_chunkstore.commands.extract.cuts import CutFields
from lhotse_chunkstore.features.computation import load_own_audio

from ...support.audio import audio_backend, declared, encode, needs_ffmpeg, through, write
from ...support.data import ROUNDS, assert_same_bits
from ...support.versions import needs_lhotse_1_33

pytestmark = pytest.mark.filterwarnings("ignore:You requested a subset")


def segments(recording, count, seed=0):
    """Cuts of random channels in no order. Some follow each other, some are whole, and some start between samples."""
    rng, cuts, end = random.Random(seed), [], 0
    whole, rate = recording.duration, recording.sampling_rate
    for _ in range(count * ROUNDS):
        start = rng.choice([end % whole, rng.uniform(0, whole), (int(rng.uniform(0, whole) * rate) + 0.5) / rate])
        duration = min(rng.choice([0.2, rng.uniform(0.01, 1)]), whole - start)
        cuts.append((start, duration))
        end = start + duration
    cuts += [(0, 0.3), (1e-6, 0.3), (0, whole), (0, whole - 0.0005), (whole - 0.3, 0.3), (whole - 0.1, 0.11)]
    return [cut_of(recording, start, duration, rng) for start, duration in cuts]


def cut_of(recording, start, duration, rng):
    channels = rng.sample(recording.channel_ids, rng.randint(1, recording.num_channels))
    if len(channels) == 1:
        return MonoCut("cut", start, duration, channels[0], recording=recording)
    return MultiCut("cut", start, duration, channels, recording=recording)


def or_none(load, *arguments):
    with contextlib.suppress(Exception):
        return load(*arguments)
    return None


def assert_lhotses(cuts, threads=1):
    """Loads the cuts as one task, and returns how many of them Lhotse refuses too."""
    items = [CutFields(cut.to_dict()).audio_only() for cut in cuts]
    with contextlib.closing(TaskSources(items)) as sources, ThreadPoolExecutor(threads) as pool:
        loaded = list(pool.map(lambda item: or_none(audio.load, item, sources), items))
    for cut, ours in zip(cuts, loaded, strict=True):
        expected = or_none(cut.load_audio)
        assert (ours is None) == (expected is None), cut
        if ours:
            assert_same_bits(ours.audio.samples, expected)
    return loaded.count(None)


@pytest.fixture
def unaided(monkeypatch):
    """Fails each read that a worker leaves to Lhotse's audio backends."""
    monkeypatch.setattr(lengths, "decode", None)
    monkeypatch.setattr(lengths.CommandOutput, "read_with_lhotse", None)


FORMATS = [
    ("a.wav", "PCM_16", 16000, 1),
    ("a.wav", "PCM_16", 44100, 3),
    ("a.wav", "PCM_24", 8000, 2),
    ("a.wav", "PCM_U8", 8000, 1),
    ("a.wav", "ULAW", 8000, 2),
    ("a.wav", "DOUBLE", 22050, 1),
    ("a.wav", "IMA_ADPCM", 8000, 1),
    ("a.aiff", "PCM_16", 16000, 2),
    ("a.nist", "PCM_16", 16000, 1),
    ("a.flac", "PCM_16", 16000, 1),
    ("a.flac", "PCM_24", 48000, 2),
    ("a.ogg", "VORBIS", 16000, 1),
    ("a.opus", None, 16000, 2),
    ("a.mp3", None, 16000, 1),
    ("a.mp3", None, 44100, 2),
]


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(("name", "subtype", "rate", "channels"), FORMATS)
def test_every_format(tmp_path, unaided, name, subtype, rate, channels, threads):
    seconds = 8 if name == "a.mp3" else 2
    recording = write(tmp_path / name, seconds, rate, channels, subtype)
    assert assert_lhotses(segments(recording, 12, seed=threads), threads) <= 1  # ADPCM is rounded up to a block


@pytest.mark.parametrize(("name", "subtype", "rate", "channels"), FORMATS)
def test_the_fallback_gets_the_same_samples(tmp_path, monkeypatch, name, subtype, rate, channels):
    recording = write(tmp_path / name, 1.5, rate, channels, subtype)
    for cut in [*segments(recording, 3), *segments(recording.perturb_volume(2), 1)[:1]]:
        if (expected := or_none(cut.load_audio)) is not None:
            assert_same_bits(load_own_audio(cut).samples, expected)
    if channels == 1:
        monkeypatch.setattr(AudioSource, "load_audio", None)
        assert load_own_audio(recording.to_cut().truncate(offset=1)).samples.shape == (1, rate // 2)


@pytest.fixture
def excerpts(monkeypatch):
    """Whether each read of an MP3 that asked for an excerpt got one."""
    served, read = [], mp3.Mp3Excerpts.read

    def noting(*arguments):
        samples = read(*arguments)
        served.append(samples is not None)
        return samples

    monkeypatch.setattr(mp3.Mp3Excerpts, "read", noting)
    return served


@needs_ffmpeg
@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "channels", "options"),
    [
        (16000, 1, "-b:a 8k"),
        (8000, 1, "-q:a 5"),
        (24000, 2, "-b:a 8k"),
        (22050, 1, "-b:a 32k -write_xing 0 -id3v2_version 0 -write_id3v1 1 -metadata title=A"),
        (16000, 1, "-q:a 5 -write_xing 0"),
        (48000, 1, "-b:a 32k"),
        (44100, 2, f"-q:a 7 -metadata title={'A' * 5000}"),
        (32000, 2, "-b:a 320k"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_mp3_from_another_encoder(tmp_path, excerpts, capfd, rate, channels, options):
    recording = encode(tmp_path / "a.mp3", 12, rate, channels, options)
    recording = declared(tmp_path / "a.mp3", soundfile.info(tmp_path / "a.mp3").duration, rate, channels)
    assert_lhotses(segments(recording, 30))
    assert sum(excerpts) >= 5 and "Xing stream size" not in capfd.readouterr().err


@pytest.mark.parametrize("name", ["a.flac", "a.wav", "a.mp3"])
@pytest.mark.parametrize("damage", ["zeros", "gap", "cut short", "twice"])
def test_damaged_files(tmp_path, name, damage):
    recording = write(tmp_path / name, 10)
    data = (tmp_path / name).read_bytes()
    before, after = data[: len(data) // 2], data[len(data) // 2 + 500 :]
    damaged = {"zeros": before + bytes(500) + after, "gap": before + after, "cut short": before, "twice": before + data}
    (tmp_path / name).write_bytes(damaged[damage])
    cuts = [MonoCut("cut", start / 2, 0.5, 0, recording=recording) for start in range(20)]
    items = [CutFields(cut.to_dict()).audio_only() for cut in cuts]
    with contextlib.closing(TaskSources(items)) as sources, audio_backend("LibsndfileBackend"):
        for cut, item in zip(cuts, items, strict=True):
            ours, expected = or_none(audio.load, item, sources), or_none(cut.load_audio)
            assert (ours is None) == (expected is None), cut.start
            if ours:
                assert_same_bits(ours.audio.samples, expected)


def test_mp3_is_not_walked_from_its_start_for_each_cut(tmp_path, excerpts):
    recording = write(tmp_path / "a.mp3", 10)
    assert_lhotses([MonoCut("cut", start, 0.5, 0, recording=recording) for start in (7, 2, 5, 5.2)])
    assert excerpts == [True] * 4


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "command"])
def test_transforms_several_sources_and_mixes(tmp_path, unaided, name):
    first = through("cat {}", write(tmp_path / "a.wav", 6)) if name == "command" else write(tmp_path / name, 6)
    second = write(tmp_path / "b.wav", 6, channels=2, seed=1).sources[0].source
    both = Recording("both", [*first.sources, AudioSource("file", [1, 2], second)], 16000, 96000, 6.0)
    cuts = segments(both, 4)
    cuts += [*segments(first.perturb_speed(1.1), 3), *segments(first.perturb_volume(0.5), 1)]
    if find_spec("torchaudio") or find_spec("scipy"):
        cuts += segments(first.resample(8000), 3)
    one, other, *_ = segments(first, 2)
    cuts += [one.mix(other, offset_other_by=0.005, snr=5), one.pad(2.0).mix(other, snr=3)]
    assert assert_lhotses(cuts, threads=3) == 0


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.opus"])
def test_commands(tmp_path, unaided, name):
    recording = through("cat {}", write(tmp_path / name, 5, channels=2))
    assert assert_lhotses(segments(recording, 6), threads=3) == 0


@needs_ffmpeg
@pytest.mark.slow
def test_a_command_whose_header_has_no_length(tmp_path, unaided):
    recording = through("ffmpeg -nostdin -v error -i {} -f wav -", write(tmp_path / "a.flac", 2))
    assert assert_lhotses(segments(recording, 1)) == 0


@needs_ffmpeg
@pytest.mark.slow
@pytest.mark.parametrize(("name", "channels"), [("a.m4a", 2), ("a.aac", 1)])
def test_formats_that_libsndfile_lacks(tmp_path, name, channels):
    recording = encode(tmp_path / name, 3, channels=channels)
    assert_lhotses([*segments(recording, 2), *segments(recording.perturb_speed(1.1), 1)[:1]], threads=2)


@pytest.mark.parametrize("backend", ["AudioreadBackend", "TorchaudioFFMPEGBackend"])
def test_a_backend_that_cannot_seek(tmp_path, unaided, backend):
    recording = write(tmp_path / "a.wav", 6, channels=2)
    with audio_backend(backend):
        if backend.startswith("Torchaudio") and or_none(recording.load_audio) is None:
            pytest.skip("needs torchaudio 2.1 to 2.8, with FFmpeg's libraries")
        assert assert_lhotses(segments(recording, 12), threads=3) == 0
        early = [MonoCut("cut", start, 0.5, 0, recording=recording.perturb_speed(1.5)) for start in (2.5, 0)]
        assert assert_lhotses(early) == 0


def test_the_users_own_backend_is_respected(tmp_path):
    class Halving(LibsndfileBackend):
        def read_audio(self, *arguments, **options):
            samples, rate = super().read_audio(*arguments, **options)
            return samples / 2, rate

    recording = write(tmp_path / "a.wav", 1)
    cuts = [*segments(recording, 1), *segments(through("cat {}", recording), 1)]
    with audio_backend(Halving()):
        assert assert_lhotses(cuts) == 0
        assert_same_bits(load_own_audio(cuts[0]).samples, cuts[0].load_audio())


@pytest.mark.parametrize("tolerance", ["0", "0.025", "2"])
def test_the_users_tolerance_is_respected(tmp_path, monkeypatch, tolerance):
    monkeypatch.setenv("LHOTSE_AUDIO_DURATION_MISMATCH_TOLERANCE", tolerance)
    write(tmp_path / "a.wav", 3)
    recordings = [declared(tmp_path / "a.wav", seconds) for seconds in (2, 2.99, 3.01, 4)]
    cuts = [MonoCut("cut", start, each.duration - start, 0, recording=each) for each in recordings for start in (0, 1)]
    assert assert_lhotses(cuts) == {"0": 7, "0.025": 3, "2": 0}[tolerance]


def test_cuts_that_lhotse_refuses(tmp_path):
    recording = write(tmp_path / "a.wav", 2, channels=2)
    hidden = Recording("hidden", recording.sources, 16000, 32000, 2.0, channel_ids=[0])
    cuts = [
        MonoCut("no such channel", 0, 1, 2, recording=recording),
        MonoCut("hidden channel", 0, 1, 1, recording=hidden),
        MultiCut("no channels", 0, 1, [], recording=recording),
        MonoCut("after the recording", 1.5, 0.2, 0, recording=declared(tmp_path / "a.wav", 1, channels=2)),
    ]
    cuts.append(MonoCut("no such channel", 0, 1, 1, recording=write(tmp_path / "mono.wav", 2)))
    cuts.append(MonoCut("after the recording", 1.5, 0.2, 0, recording=declared(tmp_path / "mono.wav", 1)))
    assert assert_lhotses(cuts) == len(cuts)
    assert [or_none(load_own_audio, cut) for cut in cuts] == [None] * len(cuts)


@needs_lhotse_1_33("which reads the members of a tar file")
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_members_of_a_tar_file(tmp_path, monkeypatch, mode):
    names = ["a.flac", "b.wav", "c.mp3", "d.opus", "a.flac"]
    with tarfile.open(tmp_path / "shard.tar", mode) as tar:
        for seed, name in enumerate(names):
            write(tmp_path / name, 1, seed=seed)
            tar.add(tmp_path / name, name)
        (tmp_path / "link.wav").symlink_to("b.wav")
        tar.add(tmp_path / "link.wav", "link.wav")
    cuts = [declared(tmp_path / "shard.tar" / name, 1).to_cut() for name in (*names, "link.wav", "absent.wav")]
    assert assert_lhotses([*cuts, cuts[0].truncate(offset=0.5)], threads=2) == 1

    with tarfile.open(tmp_path / "shard.tar", "w") as tar:
        for name in reversed(names[:4]):
            tar.add(tmp_path / name, name)
    listings, open_tar = [], tarfile.open
    monkeypatch.setattr(tarfile, "open", lambda *given: listings.append(given) or open_tar(*given))
    assert assert_lhotses(cuts[:4]) == 0
    assert len(listings) == 1 + 4  # ours of the new file, and Lhotse's for each cut


def test_which_sources_are_slow():
    def slow_source(cut):
        return audio.slow_source(CutFields(cut.to_dict()).audio_only())

    mp3_cut, wav_cut = declared("a.MP3", 2).to_cut(), declared("a.wav", 2).to_cut()
    assert slow_source(mp3_cut) == slow_source(mp3_cut.pad(3, direction="left").mix(wav_cut)) == "a.MP3"
    assert slow_source(declared("cat a.wav", 2, kind="command").to_cut()) == "cat a.wav"
    assert (
        slow_source(wav_cut) == slow_source(declared("a.opus", 2).to_cut()) == slow_source(wav_cut.mix(mp3_cut)) == ""
    )
