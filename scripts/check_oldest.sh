#!/usr/bin/env bash
# Usage: scripts/check_oldest.sh [PYTEST_ARGUMENTS]
# Tests with the oldest Python and the oldest version of each dependency that setup.cfg allows, in build/oldest.
source "$(dirname "$0")/environment.sh"
cd "$ROOT"
environment=$ROOT/build/oldest
oldest_python=$(sed -n 's/^python_requires = >=//p' setup.cfg)
# A torch of the oldest Lhotse's time: its samplers fail with 2.10. conda-forge's CPU build is a small download.
torch=2.7.1
state=$(cat setup.* ./*.pth scripts/*oldest* lhotse_chunkstore/codec/csrc/* | cksum)
export PATH="$environment/bin:$PATH"

if [ "$(cat "$environment/installed" 2>/dev/null)" != "$state" ]; then
    rm -rf "$environment"
    create_conda_environment "$environment" "python=$oldest_python" "pytorch=$torch=cpu_generic*" uv
    python scripts/oldest_versions.py >"$environment/constraints.txt"
    echo "torch==$torch" >>"$environment/constraints.txt"
    # Wheels only: a minimum that a user would have to compile is not one that we can promise.
    LHOTSE_CHUNKSTORE_REQUIRE_C=1 uv pip install --quiet --python "$environment/bin/python" \
        --only-binary :all: --no-binary lhotse-chunkstore \
        --constraint "$environment/constraints.txt" --editable ".[test]"
    echo "$state" >"$environment/installed"
fi

echo "Testing with $(python --version) and $(xargs <"$environment/constraints.txt")"
exec_pytest "$@"
