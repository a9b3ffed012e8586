#!/usr/bin/env bash
# Usage: scripts/fuzz.sh [LIBFUZZER_OPTIONS]
# Fuzzes the C codec and the record parser with coverage, under ASan and UBSan. With no options the run
# is short and seeded. A failing input is saved in build/fuzz. Linux, with clang and its runtimes.
source "$(dirname "$0")/environment.sh"
shopt -s extglob
set_up dev
pip install --quiet atheris
cd "$ROOT"
[ $# -gt 0 ] || set -- -seed=1 -runs=20000
out=$ROOT/build/fuzz
sources=$ROOT/lhotse_chunkstore/codec/csrc
headers=$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')
flags=(-O1 -gline-tables-only -Wall -Wextra -Werror -ffp-contract=off -fno-strict-aliasing "-I$sources")
flags+=(-fno-sanitize-recover=all)
library=("-fsanitize=fuzzer-no-link,address,undefined" -fPIC)
options=("-artifact_prefix=$out/" -len_control=0 -verbosity=0 -print_final_stats=1 "$@")
rm -rf "$out/objects" "$out/package"
mkdir -p "$out/objects" "$out/package"

echo "Compiling for both fuzzers"
(cd "$out/objects" && printf '%s\0' "$sources"/*.c | xargs -0 -n1 -P"$(nproc)" \
    clang "${flags[@]}" "${library[@]}" "-I$headers" -c)

echo "Fuzzing the codec, in the background"
clang "${flags[@]}" -fsanitize=fuzzer,address,undefined tests/fuzz/codec.c "$out"/objects/!(module*).o \
    -lm -o "$out/codec"
"$out/codec" -max_len=1024 "${options[@]}" >"$out/codec.log" 2>&1 &
codec=$!
trap 'kill "$codec" 2>/dev/null || true; echo "The log of the codec:"; cat "$out/codec.log"' EXIT

echo "Fuzzing the record parser"
cp -r lhotse_chunkstore "$out/package"
rm -f "$out"/package/lhotse_chunkstore/codec/*.so
clang "${library[@]}" -shared "$out"/objects/*.o -o "$out/package/lhotse_chunkstore/codec/_native.so"
runtime=$(python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so
# Python never frees everything, so leaks are left to the first fuzzer. Without frame pointers its stacks are noise,
# and saving one for each allocation would take a third of the time.
ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 LD_PRELOAD=$runtime PYTHONPATH=$out/package:$ROOT \
    python tests/fuzz/records.py -max_len=64 -malloc_limit_mb=1024 "${options[@]}"
wait "$codec"
