#!/usr/bin/env bash
# The seeded tests with many more rounds and fresh Hypothesis examples, then ten minutes for each fuzzer.
source "$(dirname "$0")/environment.sh"
LONG_RUN=1 "$ROOT/scripts/test.sh" tests/codec tests/archive tests/loader tests/features tests/storage/test_disk_table.py
"$ROOT/scripts/fuzz.sh" -max_total_time=600
