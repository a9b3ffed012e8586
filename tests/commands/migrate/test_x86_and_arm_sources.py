import shutil

import lilcom
import numpy as np
import pytest
from lhotse import CutSet, Features, MonoCut

from lhotse_chunkstore import Archive
from lhotse_chunkstore.codec import lilcom_stream

from ...support.data import assert_same_bits, assert_within_half_tick, logmel, shared
from ...support.lilcom_files import SAMPLES, lilcom_files
from ...support.manifests import cli, save

native = pytest.mark.skipif(lilcom_stream.machine_is_fused(), reason="the cases are made by lilcom on x86")


def cuts_of_files(folder, names, frames, kind="fbank"):
    return [
        MonoCut(
            name,
            0,
            frames / 100,
            0,
            features=Features(kind, frames, 80, 0.01, 16000, 0, frames / 100, "lilcom_files", str(folder), name),
        )
        for name in names
    ]


def frames_in(folder):
    return len(np.load(folder / "original.npy"))


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("recompress", [False, True])
def test_files_from_x86_and_from_arm_in_one_source(tmp_path, run, kernel, sample, recompress):
    folder, machines = lilcom_files(sample), ["x86", "arm"]
    report = run(
        cuts_of_files(folder, [f"written-on-{each}.llc" for each in machines], frames_in(folder)),
        recompress=recompress,
    )
    assert report.notes[0].startswith("1 array was written with lilcom's")
    for machine, cut in zip(machines, CutSet.from_file(tmp_path / "out.jsonl"), strict=True):
        check = assert_within_half_tick if recompress else assert_same_bits
        check(cut.load_features(), np.load(folder / f"written-on-{machine}.npy"))


@pytest.mark.parametrize("machine", ["x86", "arm"])
@pytest.mark.parametrize("trim", [False, pytest.param(True, marks=native)])
def test_an_array_too_short_to_tell_follows_its_source(tmp_path, run, tune, machine, trim):
    tune(task_arrays=1)
    folder = lilcom_files()
    shutil.copy(folder / f"written-on-{machine}.llc", tmp_path / "long.llc")
    (tmp_path / "short.llc").write_bytes(lilcom.compress(np.load(folder / "original.npy")[:3], -5))
    cuts = cuts_of_files(tmp_path, ["short.llc"], 3) + cuts_of_files(tmp_path, ["long.llc"], frames_in(folder))
    if trim:  # the long array is the witness, however little of it is kept
        cuts[1].duration = 0.01
        report = run(cuts, trim=True, margin=0, recompress=True, codec="lossless")
        assert any("2 arrays were written with lilcom's fused" in note for note in report.notes) == (machine == "arm")
        return
    run(cuts)
    codecs = [record.codec for record in Archive(next((tmp_path / "new").glob("*.lcs")))]
    assert codecs == ["lilcom-fused" if machine == "arm" else "lilcom"] * 2


def test_the_arithmetic_can_be_overridden(tmp_path):
    folder = lilcom_files()
    save(tmp_path / "in.jsonl", cuts_of_files(folder, ["written-on-arm.llc"], frames_in(folder), "embedding"))
    cli("migrate", tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "new", "--arithmetic", "plain")
    plain = lilcom_stream.decode((folder / "written-on-arm.llc").read_bytes(), fused=False)
    np.testing.assert_array_equal(CutSet.from_file(tmp_path / "out.jsonl")[0].load_features(), plain)


def migrate_streams(tmp_path, run, streams, kind="fbank"):
    """The report, and what each stream that was copied now reads as."""
    for i, stream in enumerate(streams):
        (tmp_path / f"{i}.llc").write_bytes(stream)
    shapes = (lilcom_stream.read_header(stream).shape for stream in streams)
    cuts = [cuts_of_files(tmp_path, [f"{i}.llc"], shape[0], kind)[0] for i, shape in enumerate(shapes)]
    report = run(cuts, skip_errors=True)
    return report, {int(cut.id[:-4]): cut.features.load() for cut in CutSet.from_file(tmp_path / "out.jsonl")}


@pytest.mark.slow
@native
@pytest.mark.parametrize("sample", SAMPLES)
def test_neither_damage_nor_short_arrays_mislead_about_sound_neighbours(tmp_path, run, sample):
    features = logmel(500) if sample == "synthetic" else np.load(shared("lilcom") / "original.npy")
    rng, streams = np.random.default_rng(0), []
    for i in range(600):
        start = rng.integers(400)
        frames = rng.integers(5, 30) if i % 2 else 100
        stream = bytearray(lilcom.compress(features[start : start + frames].copy(), -5))
        if i % 2 == 0:
            stream[rng.integers(20, len(stream))] ^= 1 << rng.integers(8)
        streams.append(bytes(stream))
    report, copies = migrate_streams(tmp_path, run, streams)
    for i in range(1, 600, 2):
        assert_same_bits(copies[i], lilcom.decompress(streams[i]))
    assert report.skipped > 250 and max(np.abs(each).max() for each in copies.values()) < 1e4


@native
def test_large_values_are_not_taken_for_a_blow_up(tmp_path, run):
    arrays = [np.exp(logmel(300) + 12), logmel(300) * 1000, logmel(300) + 1e5, np.arange(24000.0).reshape(300, 80) * 20]
    streams = [lilcom.compress(array.astype("f4"), -5) for array in arrays]
    copies = migrate_streams(tmp_path, run, streams, "embedding")[1]
    for i, stream in enumerate(streams):
        assert_same_bits(copies[i], lilcom.decompress(stream))


@native
def test_a_doubt_that_matters_is_reported(tmp_path, run):
    streams = (lilcom.compress(logmel(rows), -5) for rows in range(2, 30))
    both = ((stream, [lilcom_stream.decode(stream, fused) for fused in (False, True)]) for stream in streams)
    stream, readings = next(each for each in both if np.abs(each[1][0] - each[1][1]).max() > 0.1)
    report, copies = migrate_streams(tmp_path, run, [stream])
    assert_same_bits(copies[0], readings[0])
    assert "neither values nor audio show" in report.notes[0]
