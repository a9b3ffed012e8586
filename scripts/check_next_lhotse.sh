#!/usr/bin/env bash
# Usage: scripts/check_next_lhotse.sh [PYTEST_ARGUMENTS]
# Tests against the newest Lhotse 2, pre-releases included. With no arguments it runs the tests of the backend, the
# input strategy and extraction, which lean on Lhotse's internals.
source "$(dirname "$0")/environment.sh"
set_up dev
[ $# -gt 0 ] || set -- tests/{storage,plugin,loader,features} tests/commands/extract/test_agreement_with_lhotse.py

# Lhotse goes into a folder that comes before .venv on the import path, so .venv does not change. Its checkpointed
# loaders need torchdata.
overlay=$(mktemp -d)
trap 'rm -rf "$overlay"' EXIT
pip install --quiet --no-compile --pre --no-deps --target "$overlay" "lhotse==2.*"
pip install --quiet --no-compile --no-deps --target "$overlay" torchdata
export PYTHONPATH="$overlay${PYTHONPATH:+:$PYTHONPATH}"
pip check # fails if this Lhotse needs something that .venv lacks

# Starts its processes as the tests do. The lhotse command has no --version, so its list of imports is read instead.
cd "$ROOT"
python - <<'PYTHON'
import lhotse
from tests.support.processes import program, python, run

print("Testing with Lhotse", lhotse.__version__)
assert lhotse.__version__.startswith("2."), "this process has another Lhotse"
imported = python("import lhotse; print(lhotse.__file__)").stdout.strip()
assert imported == lhotse.__file__, "a subprocess has another Lhotse"
imports = run(program("lhotse"), "--help", env={"PYTHONVERBOSE": "1"}).stderr
assert lhotse.__path__[0] in imports, "the lhotse command has another Lhotse"
PYTHON
scripts/test.sh "$@"
