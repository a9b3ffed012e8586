"""Processes, clusters, jobs side by side, and batches. Devices are tried on the CPU, and on a GPU if there is one."""

import contextlib
import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from lhotse import Fbank, Features

from lhotse_chunkstore import ExtractionError
from lhotse_chunkstore.commands.extract import clips, worker

from ...support.clusters import cluster_that_loses_a_worker
from ...support.cuts import audio_cuts
from ...support.interruptions import interrupt, slow_command
from ...support.manifests import cli, lines, save
from ...support.processes import python, start_python, wait_until
from ...support.processes import run as run_program
from .results import Probe, ProbeConfig, assert_extracted, output


@pytest.fixture
def many(tmp_path, tune):
    tune(task_cuts=4)
    cuts = list(audio_cuts(tmp_path / "audio", 30, seconds=(0.5, 1.0)))
    save(tmp_path / "in.jsonl", cuts)
    return cuts


def probed(folder):
    """Each cut's gain, threads, batch size and device."""
    return np.array([cut.load_features()[0] for cut in output(folder)]).T.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: ThreadPoolExecutor(3), lambda: ProcessPoolExecutor(2, get_context("spawn"))])
def test_any_executor(tmp_path, run, many, make):
    with make() as executor:
        assert run(executor=executor).extracted == 30
    assert_extracted(many, tmp_path)
    assert len(list((tmp_path / "new").glob("out-*.lcs"))) in (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("through", ["executor", "scheduler"])
def test_a_dask_cluster_that_loses_a_worker(tmp_path, run, many, arguments, through):
    with cluster_that_loses_a_worker(tmp_path) as client:
        if through == "executor":
            run(executor=client, extractor=Fbank())
        else:
            cli(*arguments, "--scheduler", client.scheduler.address)
    assert_extracted(many, tmp_path)
    cli("verify", tmp_path / "new")


@pytest.mark.slow
def test_relative_paths_on_workers_that_start_elsewhere(tmp_path, run, cuts, monkeypatch):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        executor.submit(int).result()
        monkeypatch.chdir(tmp_path)
        for cut in cuts:
            cut.recording.sources[0].source = f"audio/{cut.recording_id}.wav"
        (source,) = cuts[0].recording.sources
        source.type, source.source = "command", f"cat {source.source} | cat"
        run(cuts, executor=executor)
    assert_extracted(cuts, tmp_path)


@pytest.mark.slow
def test_jobs_with_different_outputs_share_a_folder_at_once(tmp_path, many):
    def command(part):
        return "extract", tmp_path / part / "in.jsonl", tmp_path / part / "cuts.jsonl", tmp_path / "new", "-q"

    parts = {"a": many[:20], "b": many[10:]}
    for part, cuts in parts.items():
        (tmp_path / part).mkdir()
        save(tmp_path / part / "in.jsonl", cuts)
    held = slow_command("task_cuts=3", f"lambda: wait_until(Path({str(tmp_path / 'go')!r}).exists)")
    held = f"from pathlib import Path\nfrom tests.support.processes import wait_until\n{held}"
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(start_python(held, *command(part))) for part in parts]
        try:
            wait_until(lambda: len(list(tmp_path.glob("new/.cuts-*.sqlite"))) == 2)
            assert "another extraction is making" in cli(*command("a"), status=2).output
        finally:
            (tmp_path / "go").touch()
        assert [each.wait() for each in jobs] == [0, 0]
    for part, cuts in parts.items():
        assert_extracted(cuts, tmp_path / part, name="cuts.jsonl")
    assert len(list(tmp_path.glob("new/cuts-*.lcs"))) == 2
    cli("verify", tmp_path / "new")


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_worker_has_one_torch_thread_and_the_caller_keeps_its_own(tmp_path, run, cuts, jobs):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        run(extractor=Probe(gain=7.0), jobs=jobs)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert probed(tmp_path)[:2] == [[7] * 6, [1] * 6]


def test_an_extractor_that_cannot_be_pickled_needs_one_job(tmp_path, run, cuts):
    extractor = Probe(gain=2.0)  # which its config does not say
    extractor.lock = threading.Lock()
    with pytest.raises(ExtractionError, match=r"^The extractor cannot be sent.*Use one job"):
        run(extractor=extractor, jobs=2)
    assert run(extractor=extractor).cuts == len(cuts)


def test_tasks_grow_and_then_shrink(tmp_path, run, many, monkeypatch, tune):
    tune(task_cuts=512, task_seconds=(0.1, 3600))
    sizes, compute = [], worker.compute
    monkeypatch.setattr(worker, "compute", lambda *given: sizes.append(len(given[1])) or compute(*given))
    run()
    assert sizes[0] == sizes[-1] == 1 < max(sizes)


@pytest.mark.parametrize("jobs", [1, 2])
def test_batches_hold_at_most_their_duration(tmp_path, run, jobs):
    cuts = audio_cuts(tmp_path / "audio", 10, seconds=(1.0, 1.2))
    run(cuts, extractor=Probe(), batch_duration=4, jobs=jobs)
    assert probed(tmp_path)[2] == [3] * 9 + [1]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_batches_give_the_features_of_single_cuts(tmp_path, run, many, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    run(batch_duration=5, device=device)
    for old, new in zip(many, output(tmp_path), strict=True):
        expected = old.compute_features(Fbank())
        assert new.num_frames == len(expected)
        assert np.abs(new.load_features() - expected).max() < 0.02


def test_audio_is_loaded_ahead_on_threads_and_no_further_than_two_batches(tmp_path, run, monkeypatch, tune):
    loaders, ahead, load = [], [], clips._load
    monkeypatch.setattr(clips, "_load", lambda *given: loaders.append(threading.current_thread()) or load(*given))
    tune(task_batches=(100, 100))

    class Slow(Probe):
        def extract_batch(self, samples, sampling_rate):
            done = 2 * (len(ahead) + 1)
            wait_until(lambda: len(loaders) >= min(done + 4, 20))
            ahead.append(len(loaders) - done)
            return super().extract_batch(samples, sampling_rate)

    run(audio_cuts(tmp_path / "audio", 20, seconds=(1.0, 1.2)), extractor=Slow(), batch_duration=2.5)
    assert ahead == [4] * 8 + [2, 0] and threading.current_thread() not in loaders


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_workers_move_the_extractor_to_the_device(tmp_path, run, cuts, jobs):
    run(extractor=Probe(), device="cpu:0", batch_duration=5, jobs=jobs)
    assert probed(tmp_path)[3] == [1] * 6


def test_a_device_that_is_not_there(cuts, arguments):
    assert "cannot run on device 'cuda:99'" in cli(*arguments, "--device", "cuda:99", status=2).output


def test_an_extractor_whose_gpu_is_only_in_its_config_is_not_forked(run, cuts, monkeypatch):
    methods, get_context = [], multiprocessing.get_context
    monkeypatch.setattr(multiprocessing, "get_context", lambda how=None: methods.append(how) or get_context("fork"))
    run(extractor=Probe(ProbeConfig(device="cuda:0")), jobs=2)
    assert methods[0] == "spawn"


FORKSERVER = "import multiprocessing\nmultiprocessing.set_start_method('forkserver', force=True)\n"
PLUGIN = """
import dataclasses
from lhotse.augmentation import Volume

@dataclasses.dataclass
class Louder(Volume):
    pass
"""


@pytest.mark.slow
def test_imports_reach_workers_that_are_not_forked(tmp_path, cuts, arguments):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    save(tmp_path / "in.jsonl", [cut.perturb_volume(2) for cut in cuts])
    (tmp_path / "in.jsonl").write_text((tmp_path / "in.jsonl").read_text().replace('"Volume"', '"Louder"'))
    code = f"{FORKSERVER}from lhotse_chunkstore.cli import main\nmain()"
    python(code, *arguments, "-j", 2, "--import", "plugin", cwd=tmp_path)
    assert np.abs(output_features(tmp_path) - cuts[0].perturb_volume(2).compute_features(Fbank())).max() < 0.016


def output_features(folder):
    return Features.from_dict(lines(folder / "out.jsonl")[0]["features"]).load()


@pytest.mark.slow
def test_a_missing_main_guard_is_named(tmp_path, cuts):
    call = "from lhotse_chunkstore import extract\nextract('in.jsonl', 'out.jsonl', 'new', jobs=2, progress=False)\n"
    (tmp_path / "script.py").write_text(FORKSERVER + call)
    assert "__main__" in run_program(sys.executable, "script.py", cwd=tmp_path, status=1).stderr.splitlines()[-1]
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["group", "command"])
def test_one_ctrl_c_stops_workers_that_would_never_finish(tmp_path, cuts, arguments, victim):
    started = tmp_path / "started"
    stuck = slow_command("task_cuts=3", f"lambda: open({str(started)!r}, 'w').close() or time.sleep(1e5)")
    assert interrupt(stuck, [*arguments, "-j", 2], started.exists, victim, signal.SIGINT) == 130
