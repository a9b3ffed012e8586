#!/usr/bin/env bash
# Installs the committed tree in each way that a user might, in a clean environment outside the checkout,
# runs its main job, and checks that uninstalling leaves nothing behind, and that the job's exports still load.
source "$(dirname "$0")/environment.sh"
set_up dev
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
git clone --quiet "$ROOT" clone
python -m build clone --outdir dist >build.log 2>&1 || { cat build.log; exit 1; } # the wheel is built from the sdist
"$(python -c 'import sys; print(sys._base_executable)')" -m venv venv
export PATH="$work/venv/bin:$PATH" OMP_NUM_THREADS=1

# check LABEL EXPECTED_CODEC PIP_ARGUMENTS...
check() {
    echo "Installing $1"
    pip install --quiet --constraint "$ROOT/scripts/constraints.txt" "${@:3}"
    job=$(mktemp -d "$work/job.XXXXXX")
    python "$ROOT/scripts/installed_job.py" "$2" "$job"
    pip uninstall --quiet --yes lhotse-chunkstore
    left=$(find venv -iname '*chunkstore*')
    [ -z "$left" ] || { echo "Uninstalling left: $left"; exit 1; }
    python "$ROOT/scripts/uninstalled_job.py" "$job"
}

# The first one also installs the dependencies, most of which need no byte-compiling.
check "the wheel" c --no-compile dist/*.whl
check "the sdist" c --no-cache-dir dist/*.tar.gz
check "a git URL" c --no-cache-dir "git+file://$work/clone"
CC=/no/compiler check "with no compiler" lilcom --no-cache-dir dist/*.tar.gz
