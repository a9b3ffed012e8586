#!/usr/bin/env bash
# Usage: scripts/benchmark.sh {speed,loading,fields,soak,extraction,migration,precision,teacher} FOLDER_OF_SPEECH [--help]
#        scripts/benchmark.sh render [--check]
source "$(dirname "$0")/environment.sh"
set_up dev
# Only these two need them, and each downloads a model from the Hugging Face Hub.
case "${1:-}" in precision | teacher) pip install --quiet jiwer transformers ;; esac
exec python "$ROOT/scripts/benchmark.py" "$@"
