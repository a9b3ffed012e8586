"""Stops a running command as a user, a scheduler or the kernel would."""

import os
import signal
import subprocess

import psutil

from .processes import start_python, wait_until


def interrupt(code, arguments, when, victim, how):
    """Sends a signal to the "command", its "group" or a "worker", checks what it says, and returns its status."""
    options = {"stderr": subprocess.PIPE, "start_new_session": True}
    with start_python(
        code, *arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    ) as job:
        wait_until(when)
        workers = psutil.Process(job.pid).children()
        os.kill({"command": job.pid, "group": -job.pid, "worker": workers and workers[0].pid}[victim], how)
        errors = job.communicate()[1]  # ends only when the workers have let go of the pipes too
    assert "Traceback" not in errors, errors
    assert ("a worker died" in errors) == (victim == "worker")
    return job.returncode


def slow_command(tuning, delay="0.1"):
    """Returns a program that is the real command, with forked workers, small tasks, and a delay before each array."""
    return f"""
import multiprocessing, time
from lhotse_chunkstore.cli import main
from tests.support.tuning import tune
multiprocessing.set_start_method("fork")
tune({tuning}, delay_per_array={delay})
main()
"""
