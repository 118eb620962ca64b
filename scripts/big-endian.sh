#!/bin/sh
# Run the records, containers and codecs tests on s390x, a big-endian machine, under QEMU and with the C kernels.
#
# Needs an x86-64 Debian with current apt lists, and installs nothing: the emulator, the cross compiler and an s390x
# Python are unpacked under $S390X_DIR. If they cannot be had, it says so and succeeds. A failed test fails it.
# Arguments replace the list of tests. $PYTHON is a Python of this machine that has the package's dependencies.
set -eu

project=$(cd "$(dirname "$0")/.." && pwd)
work=${S390X_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/uqff/s390x}
mkdir -p "$work"
work=$(cd "$work" && pwd)
root=$work/root   # s390x programs
tools=$work/tools # this machine's
libs=$root/usr/lib/s390x-linux-gnu
python=$root/usr/bin/python-be

# Debian 13 and older do not package ml_dtypes.
target_apt() {
    apt-get -qq -o APT::Architecture=s390x -o APT::Architectures::=s390x -o Dir::Cache="$work" \
        -o Dir::State::Lists="$work/lists" -o Dir::State::status="$work/status" \
        -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=/dev/null "$@"
}

unpack() {
    for package in "$1"/*.deb; do dpkg-deb -x "$package" "$2" || return; done
}

fetch() {
    command -v apt-get >/dev/null || return
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    [ -n "$mirror" ] || return
    mkdir -p "$work/lists/partial" "$work/archives/partial" "$work/host/partial" && : >"$work/status" || return
    echo "deb $mirror forky main" >"$work/sources.list"
    target_apt update || return
    target_apt install --download-only --no-install-recommends \
        python3-ml-dtypes python3-construct python3-click python3-rich python3-yaml python3-pytest \
        libpython3-dev || return
    (cd "$work/host" && apt-get -qq download qemu-user-static) || return
    if ! command -v s390x-linux-gnu-gcc >/dev/null; then
        apt-get -qq -o Debug::NoLocking=1 -o Dir::Cache::Archives="$work/host" install --download-only \
            --no-install-recommends gcc-s390x-linux-gnu libc6-dev-s390x-cross || return
    fi
    unpack "$work/archives" "$root" && unpack "$work/host" "$tools" && ln -sfn usr/lib "$root/lib" || return
    [ -x "$tools/usr/bin/qemu-s390x-static" ] && : >"$work/fetched"
}

if [ ! -e "$work/fetched" ] && ! fetch; then
    echo "********************************************************************************" >&2
    echo "WARNING: BIG-ENDIAN TESTS DID NOT RUN. The packages for s390x could not be had." >&2
    echo "********************************************************************************" >&2
    exit 0
fi

# With -0, sys.executable is this wrapper, so that tests can start Python again.
cat >"$python" <<END
#!/bin/sh
exec "$tools/usr/bin/qemu-s390x-static" -L "$root" -0 "$python" \\
    -E LD_LIBRARY_PATH="$libs/blas:$libs/lapack" "$root/usr/bin/python3" "\$@"
END
chmod +x "$python"

# The tests run in a copy, which gets kernels of its own.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
(cd "$project" && tar -c --exclude='*.so' --exclude=__pycache__ uqff tests fixtures pyproject.toml) | tar -x -C "$copy"
cd "$copy"

compiler() {
    if command -v s390x-linux-gnu-gcc >/dev/null; then
        s390x-linux-gnu-gcc "$@"
    else
        LD_LIBRARY_PATH="$tools/usr/lib/x86_64-linux-gnu" "$tools/usr/bin/s390x-linux-gnu-gcc" --sysroot="$tools" "$@"
    fi
}
headers=$(find "$root/usr/include" -maxdepth 1 -name 'python3.*' | sort | tail -n 1)
compiler -shared -fPIC -std=gnu11 -O3 -ffp-contract=off -fvisibility=hidden -Wall -Wextra -DPy_LIMITED_API=0x030B0000 \
    -I"$headers" -idirafter "$root/usr/include" uqff/quant/kernels/*.c -o uqff/quant/kernels/_native.abi3.so

unset PYTHONDONTWRITEBYTECODE PYTHONPATH PYTHONHOME
"$python" -c 'import sys, uqff.quant.kernels._native; assert sys.byteorder == "big"'

run_tests() {
    "$python" -m pytest -q -p no:cacheprovider "$@"
}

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
"$python" -m tests.same_bytes >there.txt || status=1
(cd "$project" && "${PYTHON:-python3}" -m tests.same_bytes) >here.txt || status=1
wait "$codecs" || status=1
cat codecs.log
if [ -s here.txt ] && diff here.txt there.txt; then
    echo "All $(wc -l <here.txt) files written on s390x have the same hashes as here."
else
    echo "FAILED: the files written on s390x differ from those written here." >&2
    status=1
fi
exit $status
