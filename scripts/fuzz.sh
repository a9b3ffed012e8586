#!/usr/bin/env bash
# Usage: scripts/fuzz.sh [LIBFUZZER_OPTIONS]
# Fuzzes the C codec and the record parser with coverage, under ASan and UBSan. With no options the run
# is short and seeded. A failing input is saved in build/fuzz. Linux, with clang and its runtimes.
source "$(dirname "$0")/environment.sh"
set_up dev
pip install --quiet atheris
cd "$ROOT"
[ $# -gt 0 ] || set -- -seed=1 -runs=20000
out=$ROOT/build/fuzz
sources=lhotse_chunkstore/codec/csrc
flags=(-O1 -g -Wall -Wextra -Werror -ffp-contract=off -fno-strict-aliasing -fno-sanitize-recover=all "-I$sources")
options=("-artifact_prefix=$out/" -len_control=0 -verbosity=0 -print_final_stats=1 "$@")
rm -rf "$out/package"
mkdir -p "$out/package"

echo "Fuzzing the codec"
clang "${flags[@]}" -fsanitize=fuzzer,address,undefined tests/fuzz/codec.c $sources/{chunks,kernel_*}.c -lm -o "$out/codec"
"$out/codec" -max_len=1024 "${options[@]}"

echo "Fuzzing the record parser"
cp -r lhotse_chunkstore "$out/package"
rm -f "$out"/package/lhotse_chunkstore/codec/*.so
clang "${flags[@]}" -fsanitize=fuzzer-no-link,address,undefined -shared -fPIC $sources/*.c \
    "-I$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
    -o "$out/package/lhotse_chunkstore/codec/_native.so"
runtime=$(python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so
# Python never frees everything, so leaks are left to the first fuzzer.
ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD=$runtime PYTHONPATH=$out/package:$ROOT \
    python tests/fuzz/records.py -max_len=64 -malloc_limit_mb=1024 "${options[@]}"
