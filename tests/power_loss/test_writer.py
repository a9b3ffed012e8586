"""Arrays are durable once close() has returned. Later ones may be lost, and then raise an error."""

import pytest
from lhotse import CutSet, Fbank

from lhotse_chunkstore import ChunkStoreError, ChunkStoreWriter

from ..support.cuts import audio_cuts, feature_cut
from ..support.data import ROUNDS, assert_same_bits, logmel
from ..support.disk import Loss, every_loss
from ..support.manifests import cli, lines, save


def write_cuts(path, mode, seeds):
    with ChunkStoreWriter(path, mode=mode) as writer:
        return [feature_cut(f"cut-{seed}", logmel(10 + 8 * seed, seed=seed), writer) for seed in seeds]


def features_of(cuts):
    return {cut.id: cut.load_features() for cut in cuts}


def lost_among(cuts, expected):
    """The ids of the cuts that raise our error. Any other must have its bits, and so must any window that reads."""
    lost = set()
    for cut in cuts:
        for frames in (5, cut.num_frames):
            try:
                features = cut.features.load(duration=frames * cut.frame_shift)
            except ChunkStoreError:
                lost.add(cut.id)
            else:
                assert_same_bits(features, expected[cut.id][:frames])
    return lost


def assert_verify_names(lost, manifest, tmp_path):
    bad = tmp_path / "bad.jsonl"
    cli("verify", manifest, "--bad", bad, "--overwrite", "-q", status=1 if lost else 0)
    assert {cut["id"] for cut in lines(bad)} == lost


def after_each_loss(disk, loss, first=0, tries=3):
    """Cuts the power at each moment from ``first`` on, and gives that moment's position."""
    tries = 1 if loss in (Loss.EVERYTHING, Loss.BYTES) else tries * ROUNDS
    for position in range(first, len(disk.moments)):
        for attempt in range(tries):
            disk.lose_power(disk.moments[position], loss, seed=f"{position} {attempt}")
            yield position


@every_loss
def test_closed_arrays_survive_and_no_other_reads_wrong(disk, root, loss):
    cuts, closed_at = [], {}
    with disk.watching():
        for mode, seeds in [("w", range(3)), ("a", range(3, 6))]:
            written = write_cuts(root / "a.lcs", mode, seeds)
            closed_at |= {cut.id: disk.now() for cut in written}
            cuts += written
    expected, ever_lost = features_of(cuts), set()
    for position in after_each_loss(disk, loss):
        lost = lost_among(cuts, expected)
        assert all(position < closed_at[name] for name in lost), (position, lost)
        ever_lost |= lost
    assert ever_lost == set(expected)


@pytest.mark.parametrize("folders", ["new", "new/newer"])
def test_a_closed_archive_survives_in_folders_that_its_writer_made(disk, root, folders):
    with disk.watching():
        cuts = write_cuts(root / folders / "a.lcs", "w", range(2))
    expected = features_of(cuts)
    disk.lose_power(disk.moments[-1], Loss.EVERYTHING, seed=0)
    assert lost_among(cuts, expected) == set()


@every_loss
def test_an_archive_that_was_being_replaced_gives_no_wrong_value(disk, root, loss):
    with disk.watching():
        old = write_cuts(root / "a.lcs", "w", range(3))
        expected, first = features_of(old), disk.now()
        new = write_cuts(root / "a.lcs", "w", range(3, 6))
    expected |= features_of(new)
    losses = [lost_among(old + new, expected) for _ in after_each_loss(disk, loss, first)]
    assert losses[0] == {cut.id for cut in new} and losses[-1] == {cut.id for cut in old}


def assert_appending_resumes(path, cuts, expected, tmp_path):
    lost = lost_among(cuts, expected)
    added = write_cuts(path, "a", [6, 7])
    assert lost_among(cuts + added, expected) == lost
    assert_verify_names(lost, save(tmp_path / "cuts.jsonl", cuts + added), tmp_path)


@pytest.mark.slow
@every_loss
def test_appending_resumes_and_verify_names_the_lost_cuts(disk, root, tmp_path, loss):
    expected = features_of(write_cuts(tmp_path / "reference.lcs", "w", range(8)))
    with disk.watching():
        cuts = write_cuts(root / "a.lcs", "w", range(2))
        first = disk.now()
        cuts += write_cuts(root / "a.lcs", "a", range(2, 6))
    for _ in after_each_loss(disk, loss, first):
        assert_appending_resumes(root / "a.lcs", cuts, expected, tmp_path)


@pytest.mark.slow
@every_loss
def test_appending_resumes_in_an_archive_that_was_never_closed(disk, root, tmp_path, loss):
    expected = features_of(write_cuts(tmp_path / "reference.lcs", "w", range(8)))
    with disk.watching():
        cuts = write_cuts(root / "a.lcs", "w", range(3))
    for _ in after_each_loss(disk, loss):
        assert_appending_resumes(root / "a.lcs", cuts, expected, tmp_path)


@pytest.mark.slow
@every_loss
@pytest.mark.filterwarnings("ignore:The first cut drawn in batch")
def test_a_batch_extraction_resumes_and_verify_names_the_lost_cuts(disk, root, tmp_path, loss):
    """Lhotse never syncs its manifest. The worst for us is that every line survives, since it then skips those cuts."""
    audio, manifest = audio_cuts(tmp_path / "audio", 5, seconds=(0.2, 0.4)), root / "cuts.jsonl"
    extractor = Fbank()

    def extract(cuts):
        # One cut to a batch, so that a cut's features do not depend on where the job resumed.
        options = {"batch_duration": 0.01, "num_workers": 0, "storage_type": ChunkStoreWriter}
        cuts.compute_and_store_features_batch(extractor, root / "feats", manifest, **options)
        return list(CutSet.from_file(manifest))

    with disk.watching():
        closed = {cut.id for cut in extract(audio.subset(first=2))}
        first = disk.now()
        expected = features_of(extract(audio))
    ever_lost = set()
    for position in after_each_loss(disk, loss, first, tries=1):
        disk.put_back(manifest, disk.moments[position])
        listed = {cut["id"] for cut in lines(manifest)}
        cuts = extract(audio)
        assert sorted(cut.id for cut in cuts) == sorted(audio.ids)
        lost = lost_among(cuts, expected)
        assert lost <= listed - closed
        assert_verify_names(lost, manifest, tmp_path)
        ever_lost |= lost
    assert ever_lost and not lost
