#!/usr/bin/env bash
# Usage: scripts/test.sh [PYTEST_ARGUMENTS]
source "$(dirname "$0")/environment.sh"
set_up dev
cd "$ROOT"
exec_pytest "$@"
