"""Every way to stop a job, on the toy job. Each real job has one test of a kill, beside its other tests."""

import os
import signal

import pytest

from lhotse_chunkstore.archive.contents import Record, records_and_gaps

from ..support.interruptions import interrupt, slow_command
from ..support.manifests import cli
from .toy_job import ToyCorpus

#: Makes the toy job a command, so that it ends as the real ones do.
ADD_THE_COMMAND = """
import click
from lhotse_chunkstore.cli import main
from lhotse_chunkstore.jobs.job import Options
from lhotse_chunkstore.jobs.runner import run_job
from lhotse_chunkstore.manifests.corpus import ManifestPair
from tests.jobs.toy_job import Scaling

@main.command()
@click.argument("paths", nargs=3)
@click.argument("jobs", type=int)
def scale(paths, jobs):
    run_job(Scaling(paths[2], gain=2), [ManifestPair(*paths[:2])], paths[2], Options(jobs))
"""


def stored_records(folder):
    return sum(isinstance(each, Record) for path in folder.glob("*.lcs") for each in records_and_gaps(str(path)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("jobs", "victim", "how", "status"),
    [
        (1, "command", signal.SIGKILL, -9),
        (2, "command", signal.SIGKILL, -9),
        (2, "command", signal.SIGTERM, -15),
        (2, "group", signal.SIGTERM, -15),
        (1, "group", signal.SIGINT, 130),
        (2, "group", signal.SIGINT, 130),
        (2, "worker", signal.SIGKILL, 2),
    ],
)
def test_the_same_job_carries_on(tmp_path, jobs, victim, how, status):
    corpus = ToyCorpus(tmp_path, to_files=False)
    # No span holds another, and no two are alike, so each needs a record of its own.
    manifests = corpus.manifest("cuts", *[(source, start, start + 5) for source in "ab" for start in range(30)])
    command, arguments = ADD_THE_COMMAND + slow_command("task_arrays=3"), ["scale", *manifests, corpus.folder, jobs]

    assert interrupt(command, arguments, lambda: stored_records(corpus.folder) >= 8, victim, how) == status
    assert not os.path.exists(manifests.output)
    left = stored_records(corpus.folder)
    totals = corpus.scale(manifests)
    assert (totals.reused, totals.made) == (left, 60 - left) and left < 60
    assert stored_records(corpus.folder) == 60
    cli("verify", corpus.folder)
    assert not list(corpus.folder.glob(".migration.work*"))
