#!/bin/sh
# Check the C kernels on ARM64, under QEMU: their inner loops must be in NEON, and they must write
# the same bytes as on this machine. Arguments replace these checks with a list of tests. Downloads
# are kept under $AARCH64_DIR, and emulator.sh says what the script needs.
set -eu

processor=aarch64 architecture=arm64
work=${AARCH64_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/uqff/aarch64}
. "$(dirname "$0")/emulator.sh"

if [ $# -gt 0 ]; then
    run_tests "$@"
    exit
fi

status=0
cross_tool objdump --disassemble --no-show-raw-insn uqff/quant/kernels/_native.abi3.so >kernels.s
"${PYTHON:-python3}" "$project/scripts/count_neon.py" kernels.s || status=1
run_tests tests/quant/test_kernels.py || status=1
compare_files || status=1
exit $status
