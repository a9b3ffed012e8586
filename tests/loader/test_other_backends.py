"""The strategy on the files of Lhotse's own backends."""

import contextlib
import os
import shutil
import tarfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from lhotse import Fbank, Mfcc, Spectrogram
from lhotse.dataset import PrecomputedFeatures
from lhotse.features import io as lhotse_io
from lhotse.utils import fastcopy

import lhotse_chunkstore
from lhotse_chunkstore import FeaturesUnavailableError, PrecomputedWithFallback, handle_stats, set_max_open_files
from lhotse_chunkstore.backends import lilcom_windows
from lhotse_chunkstore.codec import lilcom_stream
from lhotse_chunkstore.codec.engine import ENGINE

from ..support.archives import flip
from ..support.cuts import feature_cut, feature_cuts
from ..support.data import assert_near_lhotses, assert_same_bits, logmel, shared
from ..support.lilcom_files import SAMPLES, lilcom_files
from ..support.manifests import save
from ..support.processes import python
from .batches import batch, counted

HDF5 = ["lilcom_hdf5", "chunked_lilcom_hdf5", "numpy_hdf5"]
LILCOM = ["lilcom_chunky", "lilcom_files", *HDF5[:2]]
needs_c = pytest.mark.skipif(ENGINE.kernel_name == "lilcom", reason="it needs the C codec")


@pytest.fixture(autouse=True)
def lhotse_holds_no_file():
    lhotse_io.close_cached_file_handles()
    yield
    lhotse_io.close_cached_file_handles()


@pytest.fixture
def on_the_other_machine(monkeypatch):
    """What lilcom writes here now comes from the other kind of processor than the reader's."""
    other = not lilcom_stream.machine_is_fused()
    monkeypatch.setattr(lilcom_windows, "machine_is_fused", lambda: other)


def assert_lhotses_bits(cuts, strategy=None):
    strategy = strategy or PrecomputedWithFallback()
    cuts = [fastcopy(cut, id=str(number)) for number, cut in enumerate(cuts)]
    assert_same_bits(batch(strategy, *cuts)[0].numpy(), batch(PrecomputedFeatures(), *cuts)[0].numpy())
    assert list(counted(strategy)) == ["stored"]


def frames_of(cut, first, count):
    return fastcopy(cut, start=first / 100, duration=count / 100)


def stored(path, backend, arrays):
    with lhotse_io.get_writer(backend)(path) as writer:
        return [feature_cut(f"cut-{i}", array, writer) for i, array in enumerate(arrays)]


@pytest.mark.parametrize("backend", [*LILCOM, "numpy_hdf5", "numpy_files"])
def test_whole_cuts_and_windows_at_every_edge_have_lhotses_bits(tmp_path, kernel, backend):
    cuts = list(feature_cuts(tmp_path / "feats", backend, [1003, 500, 1, 99, 501], bins=23))
    spans = [(0, 1), (0, 500), (499, 1), (499, 2), (500, 500), (137, 866), (1000, 3), (1000, 4), (1002, 1)]
    assert_lhotses_bits(cuts + [frames_of(cuts[0], *span) for span in spans])


@pytest.mark.parametrize("backend", LILCOM)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_streams_of_a_batch_are_decoded_together(tmp_path, monkeypatch, backend, workers):
    cuts, calls = feature_cuts(tmp_path / "feats", backend, [90] * 6), []
    decode_streams = ENGINE.kernel.decode_streams
    monkeypatch.setattr(ENGINE.kernel, "decode_streams", lambda *a: calls.append(len(a[0])) or decode_streams(*a))
    assert_lhotses_bits(cuts, PrecomputedWithFallback(num_workers=workers))
    assert calls == ([3, 3] if workers else [6])


@needs_c
@pytest.mark.parametrize("backend", ["lilcom_files", "lilcom_hdf5", "numpy_files"])
def test_long_arrays_that_must_be_read_whole_are_not_all_held_at_once(tmp_path, backend):
    (cut,) = stored(tmp_path / "feats", backend, [np.tile(logmel(100), (70, 1))])
    cuts, strategy = [frames_of(cut, 100 * i, 10) for i in range(12)], PrecomputedWithFallback()
    assert_lhotses_bits(cuts[:2], strategy)
    tracemalloc.start()
    strategy(cuts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    on_disk = sum(file.stat().st_size for file in tmp_path.rglob("*.*"))
    assert peak < 3 * on_disk


@pytest.mark.parametrize("backend", LILCOM)
def test_arrays_that_do_not_fit_the_cut(tmp_path, extract, backend):
    (cut,) = extract(count=1)
    shapes = [(cut.num_frames - 2, 80), (cut.num_frames, 40), (cut.num_frames, 80, 2)]
    others = stored(tmp_path / "other", backend, [np.resize(logmel(50), shape) for shape in shapes])

    def pointing_at(other):
        fields = {name: getattr(other.features, name) for name in ("storage_type", "storage_path", "storage_key")}
        return fastcopy(cut, id=other.id, features=fastcopy(cut.features, **fields))

    strategy = PrecomputedWithFallback(Fbank())
    features = batch(strategy, *map(pointing_at, others[:2]))[0]
    assert counted(strategy) == {"mismatched": 2}
    assert_near_lhotses(features[0], cut.compute_features(Fbank()))
    with pytest.raises(FeaturesUnavailableError, match="Pick one channel"):
        batch(strategy, pointing_at(others[2]))


def test_damage_fails_its_own_cut_and_not_its_neighbours_in_the_lanes(extract):
    cuts = extract(count=5, writer=lhotse_io.LilcomChunkyWriter)
    flip(cuts[2].features.storage_path, int(cuts[2].features.storage_key.split(",")[0]) + 300, 3)
    strategy = PrecomputedWithFallback()
    features, lengths = batch(strategy, *cuts)
    assert counted(strategy) == {"stored": 4, "damaged": 1}
    for number, cut in enumerate(cuts):
        expected = cut.compute_features(lhotse_chunkstore.Fbank()) if number == 2 else cut.load_features()
        assert np.array_equal(features[number, : lengths[number]], expected)


@pytest.mark.parametrize("key", ["0,x", "", "5,-3", f"0,{10**30}", f"{10**30},5"])
def test_a_malformed_chunky_key_is_damage(extract, key):
    (cut,) = extract(count=1, writer=lhotse_io.LilcomChunkyWriter)
    cut.features.storage_key = key
    with pytest.raises(FeaturesUnavailableError, match="has damaged features.*feats.lca"):
        batch(PrecomputedWithFallback(strict=True), cut)


def test_a_reader_that_the_user_registered_in_place_of_lhotses_is_used(tmp_path, monkeypatch):
    class Doubling(lhotse_io.LilcomChunkyReader):
        def read(self, *arguments, **options):
            return 2 * super().read(*arguments, **options)

    monkeypatch.setitem(lhotse_io.READER_BACKENDS, "lilcom_chunky", Doubling)
    assert_lhotses_bits(feature_cuts(tmp_path / "feats", "lilcom_chunky", [30]))


# The other architecture


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("backend", ["lilcom_chunky", "lilcom_files"])
def test_real_streams_from_x86_and_from_arm_in_one_batch(tmp_path, kernel, sample, backend):
    folder, cuts, expected = lilcom_files(sample), [], []
    for machine in ("x86", "arm"):
        file, values = folder / f"written-on-{machine}.llc", np.load(folder / f"written-on-{machine}.npy")
        (cut,) = stored(tmp_path / machine, backend, [values[:500]])
        cut.features.storage_path = shutil.copy(file, tmp_path) if backend == "lilcom_chunky" else str(folder)
        cut.features.storage_key = f"0,{file.stat().st_size}" if backend == "lilcom_chunky" else file.name
        cuts += [cut, frames_of(cut, 3, 9)]  # so early, the wrong reading is only a little off
        expected += [values[:500], values[3:12]]
    features, lengths = PrecomputedWithFallback()(cuts)
    for row, length, values in zip(features.numpy(), lengths, expected, strict=True):
        assert_same_bits(row[:length], values)


@needs_c
@pytest.mark.parametrize("backend", LILCOM)
def test_short_arrays_follow_a_long_one_of_their_source(tmp_path, on_the_other_machine, caplog, backend):
    *short, long = feature_cuts(tmp_path / "feats", backend, [*range(3, 40, 3), 300])
    assert_lhotses_bits([*short, long])
    assert_lhotses_bits(short)
    assert not caplog.records


@needs_c
@pytest.mark.parametrize("backend", ["lilcom_chunky", "chunked_lilcom_hdf5"])
@pytest.mark.parametrize("frames", range(3, 30, 4))
def test_a_short_last_stream_follows_the_start_of_its_array(tmp_path, on_the_other_machine, backend, frames):
    (cut,) = feature_cuts(tmp_path / "feats", backend, [500 + frames])
    assert_lhotses_bits([frames_of(cut, 500, frames)])


@needs_c
def test_silence_reads_alike_in_both_arithmetics_and_so_proves_neither(tmp_path, on_the_other_machine):
    arrays = [np.full((300, 80), -23.03, np.float32), logmel(300), *(logmel(frames) for frames in range(3, 20))]
    silence, long, *short = stored(tmp_path / "feats", "lilcom_chunky", arrays)
    for cuts in ([silence], [long], short):
        assert_lhotses_bits(cuts)


@needs_c
def test_in_a_source_from_both_machines_short_arrays_get_this_machines_reading(tmp_path):
    other = "x86" if lilcom_stream.machine_is_fused() else "arm"
    own, foreign, *short = feature_cuts(tmp_path / "feats", "lilcom_files", [300, 64, *range(3, 20)])
    shutil.copy(lilcom_files() / f"written-on-{other}.llc", tmp_path / "feats" / foreign.features.storage_key)
    batch(PrecomputedWithFallback(strict=True), own, frames_of(foreign, 0, 20))
    assert_lhotses_bits(short)


@pytest.mark.slow
def test_damage_to_a_short_stream_is_not_taken_for_the_other_machine(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(400):
        arrays = [logmel(int(rng.integers(10, 30)), seed=number), logmel(12, seed=number)]
        damaged, intact = stored(tmp_path / str(number), "lilcom_chunky", arrays)
        size = int(damaged.features.storage_key.split(",")[1])
        flip(damaged.features.storage_path, int(rng.integers(10, size)), int(rng.integers(8)))
        with contextlib.suppress(FeaturesUnavailableError):
            values = batch(PrecomputedWithFallback(strict=True), damaged)[0][0].numpy()
            assert_same_bits(values, damaged.load_features())
        assert_lhotses_bits([intact])


@needs_c
def test_a_guess_is_this_machines_reading_and_is_called_a_guess(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(lilcom_windows, "_guessed_for", [])
    for seed in range(20):
        assert_lhotses_bits(feature_cuts(tmp_path / f"feats-{seed}", "lilcom_chunky", [7 + seed % 10], seed=seed))
    (warning,) = caplog.records
    assert "nor its audio show whether x86 or ARM" in warning.message


@needs_c
def test_values_that_are_large_by_nature_are_not_taken_for_a_blow_up(tmp_path, on_the_other_machine):
    cuts = stored(tmp_path / "feats", "lilcom_chunky", [logmel(200, seed=seed) * 1000 for seed in range(3)])
    for cut in cuts:
        cut.features.type = "spectrogram"
    assert_lhotses_bits(cuts)


@pytest.mark.slow
@pytest.mark.parametrize("extractor", [Fbank, Mfcc, Spectrogram])
def test_real_speech_from_this_machine_keeps_its_bits_at_any_length(tmp_path, extractor):
    import soundfile

    for number, file in enumerate(sorted(shared("speech").glob("*.flac"))[::3]):
        values = extractor().extract(soundfile.read(file, dtype="float32")[0], 16000)
        for frames in (8, 15, 22, 40, 100, len(values)):
            (cut,) = stored(tmp_path / f"{number}-{frames}", "lilcom_chunky", [values[-frames:]])
            cut.features.type = extractor.name
            assert_lhotses_bits([cut])


# HDF5's handles


def open_files(folder):
    return [file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


@pytest.mark.parametrize("backend", HDF5)
def test_hdf5_files_are_in_our_pool_and_not_in_lhotses_cache(tmp_path, backend):
    cuts = [cut for i in range(8) for cut in feature_cuts(tmp_path / f"feats-{i}", backend, [20])]
    set_max_open_files(3)
    batch(PrecomputedWithFallback(), *cuts)
    assert len(open_files(tmp_path)) == handle_stats().open == 3
    assert lhotse_io.lookup_cache_or_open.cache_info().currsize == 0
    set_max_open_files(0)
    assert not open_files(tmp_path)


@pytest.mark.parametrize(("bytes_per_read", "opens"), [(4096, 3), (10, 1)])
def test_an_hdf5_file_is_closed_to_free_its_caches_but_less_often_if_opening_is_costly(
    tmp_path, tune, bytes_per_read, opens
):
    tune(hdf5_reads_per_opening=4, hdf5_opening_bytes_per_read=bytes_per_read)
    cuts, before = feature_cuts(tmp_path / "feats", "lilcom_hdf5", [5] * 12), handle_stats().opens
    batch(PrecomputedWithFallback(), *cuts)
    assert handle_stats().opens - before == opens


@pytest.mark.parametrize("put", [os.replace, shutil.copyfile])
def test_an_hdf5_file_that_is_replaced_is_read_anew(tmp_path, put):
    arrays, strategy = [logmel(20, seed=1), logmel(21, seed=2)], PrecomputedWithFallback()
    (old,), (new,) = (stored(tmp_path / str(i), "numpy_hdf5", [array]) for i, array in enumerate(arrays))
    assert np.array_equal(batch(strategy, old)[0][0], arrays[0])
    put(new.features.storage_path, old.features.storage_path)
    assert np.array_equal(batch(strategy, old)[0][0], arrays[1][:20])


@pytest.mark.slow
def test_threads_share_hdf5_files_that_keep_leaving_the_pool(tmp_path):
    cuts = [cut for i in range(6) for cut in feature_cuts(tmp_path / f"f{i}", HDF5[i % 3], [40] * 3, seed=i)]
    set_max_open_files(2)
    strategy, expected = PrecomputedWithFallback(strict=True), batch(PrecomputedFeatures(), *cuts)[0]
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda _: torch.equal(batch(strategy, *cuts)[0], expected), range(24)))


FORKING = """
import sys, torch
from lhotse import CutSet
from lhotse_chunkstore import PrecomputedWithFallback

cuts, strategy = CutSet.from_file(sys.argv[1]).to_eager(), PrecomputedWithFallback(strict=True)
expected = strategy(cuts)[0]
options = {"collate_fn": strategy, "batch_size": len(cuts), "num_workers": 2, "multiprocessing_context": "fork"}
batches = [features for features, _ in torch.utils.data.DataLoader(list(cuts) * 10, timeout=60, **options)]
print(sum(torch.equal(each, expected) for each in [*batches, strategy(cuts)[0]]))
"""


@pytest.mark.slow
def test_workers_that_are_forked_while_hdf5_files_are_open(tmp_path):
    cuts = [cut for backend in HDF5 for cut in feature_cuts(tmp_path / backend, backend, [40, 150])]
    assert python(FORKING, save(tmp_path / "cuts.jsonl", cuts)).stdout == "11\n"


def test_a_kaldi_script_that_changes_is_read_again(tmp_path):
    first, second = feature_cuts(tmp_path / "feats", "kaldiio", [40, 40])
    strategy, script = PrecomputedWithFallback(strict=True), tmp_path / "feats/feats.scp"
    before = batch(strategy, first, second)[0]
    assert not torch.equal(before[0], before[1])
    (key, _), (_, other_location) = map(str.split, script.read_text().splitlines())
    script.write_text(f"{key} {other_location}\n")
    assert torch.equal(batch(strategy, first)[0][0], before[1])


WITH_NO_ROOM_FOR_AN_INDEX = """
import resource, sys
from lhotse import CutSet
from lhotse_chunkstore import ChunkStoreError, PrecomputedWithFallback

cuts, strategy = CutSet.from_file(sys.argv[1]).to_eager(), PrecomputedWithFallback()
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
sys.dont_write_bytecode = True  # the limit would cut a .pyc file off
resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
try:
    strategy(cuts)
except ChunkStoreError as error:
    print(type(error).__name__, error)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
assert (strategy(cuts)[0].numpy() == [cut.load_features() for cut in cuts]).all()
"""


@pytest.mark.slow
def test_a_full_temporary_folder_is_no_damage_and_spoils_no_later_read(tmp_path):
    cuts = feature_cuts(tmp_path / "feats", "kaldiio", [40] * 10)
    printed = python(WITH_NO_ROOM_FOR_AN_INDEX, save(tmp_path / "cuts.jsonl", cuts)).stdout
    assert printed.startswith("ChunkStoreError Cannot keep a temporary index")
    assert "TMPDIR" in printed


def test_lilcom_files_inside_a_tar_file(tmp_path):
    (cut,) = feature_cuts(tmp_path / "feats", "lilcom_files", [40])
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        tar.add(tmp_path / "feats", "feats")
    inside = fastcopy(cut, features=fastcopy(cut.features, storage_path=str(tmp_path / "all.tar/feats")))
    assert_same_bits(batch(PrecomputedWithFallback(strict=True), inside)[0][0].numpy(), cut.load_features())
