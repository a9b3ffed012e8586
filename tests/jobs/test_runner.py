"""What the runner offers to any job."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lhotse_chunkstore import ManifestError
from lhotse_chunkstore.jobs.job import JobError
from lhotse_chunkstore.manifests.corpus import ManifestPair

from ..support.data import logmel
from .toy_job import ToyCorpus, outputs


@pytest.fixture(params=["archives", "files"])
def corpus(request, tmp_path):
    return ToyCorpus(tmp_path, to_files=request.param == "files")


def test_an_array_that_several_manifests_need_is_made_once(corpus):
    train = corpus.manifest("train", ("a", 0, 50), ("b", 0, 50))
    everything = corpus.manifest("all", ("b", 0, 50), ("a", 0, 50), ("a", 50, 100))
    totals = corpus.scale(train, everything)
    assert (totals.cuts, totals.arrays, totals.made) == (5, 3, 3)
    assert outputs(train)[0]["result"] == outputs(everything)[1]["result"]

    again = corpus.scale(train, everything)  # only the journal knows that the outputs are this job's
    assert (again.made, again.reused) == (0, 3)


def test_a_stored_span_serves_the_spans_inside_it(corpus):
    corpus.scale(corpus.manifest("first", ("a", 10, 60), ("a", 15, 40)))
    later = corpus.manifest("later", ("a", 20, 30), ("a", 10, 60), ("a", 9, 30), ("a", 30, 61), ("b", 20, 30))
    totals = corpus.scale(later)
    assert (totals.made, totals.reused) == (3, 2)
    assert [cut["result"]["first_row"] for cut in outputs(later)] == [15, 10, 9, 30, 20]


def test_arrays_are_shared_only_between_equal_settings(corpus):
    manifests = corpus.manifest("cuts", ("a", 0, 50), ("b", 0, 50))
    made = [corpus.scale(manifests, gain=gain, overwrite=True).made for gain in (2, 3, 2, 3)]
    assert made == [2, 2, 0, 0]


def test_a_changed_source_is_made_again(corpus):
    manifests = corpus.manifest("cuts", ("a", 0, 50), ("b", 0, 50))
    corpus.scale(manifests)
    np.save(corpus.root / "a.npy", logmel(90, 8, seed=7))
    totals = corpus.scale(manifests)
    assert (totals.made, totals.reused) == (1, 1)


def test_a_lost_result_is_made_again(corpus):
    manifests = corpus.manifest("cuts", ("a", 0, 50))
    corpus.scale(manifests)
    os.remove(outputs(manifests)[0]["result"]["path"])
    assert corpus.scale(manifests).made == 1


def test_a_bad_source_is_named_with_its_own_manifest(corpus):
    good = corpus.manifest("good", ("a", 0, 50))
    mixed = corpus.manifest("mixed", ("a", 0, 50), ("b", 0, 50))
    (corpus.root / "b.npy").write_text("not an array")
    with pytest.raises(JobError, match=r"mixed\.jsonl.*mixed-1.*b\.npy"):
        corpus.scale(good, mixed)
    assert not os.path.exists(good.output) and not os.path.exists(mixed.output)

    totals = corpus.scale(good, mixed, skip_errors=True)
    assert (totals.failed, totals.skipped, totals.skipped_list) == (1, 1, mixed.output + ".skipped.txt")


def test_one_manifests_output_cannot_be_anothers_input(corpus):
    first = corpus.manifest("first", ("a", 0, 50))
    second = corpus.manifest("second", ("b", 0, 50))
    with pytest.raises(ManifestError, match=r"second\.jsonl"):
        corpus.scale(ManifestPair(first.input, second.input), second, overwrite=True)
    assert not corpus.folder.exists()


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["threads", "processes"])
def test_many_tasks_on_several_workers(corpus, workers):
    spans = [("a", start, stop) for start in range(30) for stop in range(50, 70)]
    with ThreadPoolExecutor(3) as executor:
        options = {"executor": executor} if workers == "threads" else {"jobs": 2}
        assert corpus.scale(corpus.manifest("cuts", *spans), **options).made == len(spans)
