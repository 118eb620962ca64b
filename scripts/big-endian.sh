#!/bin/sh
# Run the records, containers and codecs tests on s390x, a big-endian machine, under QEMU and with
# the C kernels. Arguments replace the list of tests. Downloads are kept under $S390X_DIR, and
# emulator.sh says what the script needs.
set -eu

processor=s390x architecture=s390x
work=${S390X_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/uqff/s390x}
. "$(dirname "$0")/emulator.sh"

if [ $# -gt 0 ]; then
    run_tests "$@"
    exit
fi

# Emulation uses one core a process, so the work goes in two halves.
run_tests tests/quant >codecs.log 2>&1 &
codecs=$!
status=0
run_tests tests/records tests/formats tests/safetensors \
    tests/jobs/test_writer.py tests/jobs/test_edit.py tests/jobs/test_to_safetensors.py || status=1
compare_files || status=1
wait "$codecs" || status=1
cat codecs.log
exit $status
