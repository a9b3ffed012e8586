#!/usr/bin/env bash
# Usage: scripts/benchmark.sh {speed,migration,soak} FOLDER_OF_SPEECH [--help]
#        scripts/benchmark.sh render [--check]
source "$(dirname "$0")/environment.sh"
set_up dev
exec python "$ROOT/scripts/benchmark.py" "$@"
