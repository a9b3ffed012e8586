"""Runs real programs, as a user would."""

import os
import subprocess
import sys
import time
from pathlib import Path

from .data import ROOT


def program(name):
    return str(Path(sys.executable).with_name(name))


def run(*command, status=0, env=None, cwd=None):
    done = subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        cwd=cwd,
        timeout=900,
    )
    assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
    return done


def python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, **{"cwd": ROOT, **options})


def start_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, **options)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the awaited condition never held"
        time.sleep(0.005)
