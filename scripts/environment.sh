# Sourced by the other scripts. `set_up EXTRAS` puts .venv on the PATH, with this checkout installed in
# it, and installs again only when the C sources or the dependencies have changed.
set -euo pipefail
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

set_up() {
    local venv="$ROOT/.venv" stamp="$ROOT/.venv/installed-${1:-base}" state
    [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
    export PATH="$venv/bin:$PATH"
    state=$(cd "$ROOT" && cat setup.* ./*.pth scripts/constraints.txt lhotse_chunkstore/codec/csrc/* | cksum)
    if [ "$(cat "$stamp" 2>/dev/null)" != "$state" ]; then
        echo "Installing into $venv ..." >&2
        pip install --quiet --constraint "$ROOT/scripts/constraints.txt" --editable "$ROOT${1:+[$1]}" >&2
        echo "$state" >"$stamp"
    fi
}
