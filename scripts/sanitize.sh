#!/bin/sh
# Run the tests of the codecs with the kernels built under AddressSanitizer and UBSan.
# Usage: scripts/sanitize.sh PYTHON [ARGUMENT...], where PYTHON has numpy, ml_dtypes and pytest. Needs GCC on Linux.
# Arguments for PYTHON replace the tests, as in `-m fuzz.search decoders /tmp/corpus`.
set -eu

python=$("${1:?usage: sanitize.sh PYTHON}" -c 'import sys; print(sys.executable)')
shift
project=$(cd "$(dirname "$0")/.." && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT

# The tests run in a copy, so the checkout keeps its own kernels.
cd "$project"
tar c --exclude='*.so' --exclude=__pycache__ pyproject.toml uqff tests fuzz fixtures/codecs | tar x -C "$copy"
cd "$copy"

headers=$("$python" -c 'import sysconfig; print(sysconfig.get_paths()["include"])')
jobs=
for source in uqff/quant/kernels/*.c; do
    gcc -c -fPIC -std=gnu11 -O1 -g1 -ffp-contract=off -Wall -Wextra -Werror -DPy_LIMITED_API=0x030B0000 \
        -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -I"$headers" "$source" &
    jobs="$jobs $!"
done
for job in $jobs; do wait "$job"; done
gcc -shared -fsanitize=undefined ./*.o -o uqff/quant/kernels/_native.abi3.so

# Python is not built with the sanitizer, so its runtime must come first, and Python's own leaks are not ours to report.
# atheris needs its own copy of that runtime, asan_with_fuzzer.so, to see any coverage.
LD_PRELOAD="${ASAN_RUNTIME:-$(gcc -print-file-name=libasan.so)}"
export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=64 PYTHONMALLOC=malloc PYTHONPATH="$copy"
unset UQFF_KERNELS
"$python" -c 'import os, uqff.quant.kernels._native as native
assert os.path.samefile(native.__file__, "uqff/quant/kernels/_native.abi3.so")'
# pytest must leave the file descriptors alone, or the report of a fault would die with the process.
[ $# -gt 0 ] || set -- -m pytest -q --capture=sys -p no:cacheprovider tests/quant
"$python" "$@"
