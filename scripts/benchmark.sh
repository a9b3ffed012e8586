#!/usr/bin/env bash
# Usage: scripts/benchmark.sh {speed,loading,migration,soak,precision} FOLDER_OF_SPEECH [--help]
#        scripts/benchmark.sh render [--check]
source "$(dirname "$0")/environment.sh"
set_up dev
# Only this benchmark needs these, and it downloads Whisper from the Hugging Face Hub.
[ "${1:-}" != precision ] || pip install --quiet jiwer transformers
exec python "$ROOT/scripts/benchmark.py" "$@"
