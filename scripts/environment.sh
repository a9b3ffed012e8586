# Sourced by the other scripts. `set_up EXTRAS` puts .venv on the PATH, with this checkout installed in
# it, and installs again only when the C sources or the dependencies have changed.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# A module is byte-compiled when it is first imported, and not when it is installed, since most never are. Its .pyc
# file has to be kept, or every process that the tests start would compile torch again.
unset PYTHONDONTWRITEBYTECODE

set_up() {
    local venv="$ROOT/.venv" stamp="$ROOT/.venv/installed-${1:-base}" state
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    export PATH="$venv/bin:$PATH"
    state=$(cd "$ROOT" && cat setup.* ./*.pth scripts/constraints.txt lhotse_chunkstore/codec/csrc/* | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$state" ]; then
        echo "Installing into $venv ..." >&2
        pip install --quiet --no-compile --constraint "$ROOT/scripts/constraints.txt" \
            --editable "$ROOT${1:+[$1]}" >&2
        echo "$state" >"$stamp"
    fi
}

# `exec_pytest ARGUMENTS...` becomes pytest, on up to four cores. The tests start and fork many processes that hold
# torch, and with huge pages glibc's malloc spares each of those many page faults.
exec_pytest() {
    export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.hugetlb=1}
    exec pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
}

# `create_conda_environment FOLDER PACKAGES...` installs from conda-forge what pip cannot.
create_conda_environment() {
    if ! command -v micromamba >/dev/null; then
        echo "$(basename "$0") needs micromamba on the PATH, to install: ${*:2}. See CONTRIBUTING.md." >&2
        exit 1
    fi
    echo "Installing ${*:2} ..." >&2
    micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@" >&2
}
