#!/usr/bin/env bash
# Usage: scripts/demo.sh [FOLDER_OF_AUDIO]
source "$(dirname "$0")/environment.sh"
set_up ""
exec python "$ROOT/scripts/demo.py" "$@"
