# What big-endian.sh and aarch64.sh share: a Python of another processor under QEMU, and a copy of
# the project with the C kernels built for it. They source this file after setting three variables:
#
#   processor     its name in GCC and QEMU
#   architecture  its name in Debian
#   work          the folder that keeps the downloads
#
# This needs an x86-64 Debian with current apt lists, and installs nothing: the emulator, the cross
# compiler and the Python are unpacked under $work. If they cannot be had, it says so and ends the
# script with success. Otherwise it enters the copy, and leaves $python and three functions:
# cross_tool, run_tests and compare_files.

project=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$work"
work=$(cd "$work" && pwd)
root=$work/root   # the other processor's programs
tools=$work/tools # this machine's
triplet=$processor-linux-gnu
libs=$root/usr/lib/$triplet
qemu=$tools/usr/bin/qemu-$processor-static
python=$root/usr/bin/python-emulated
packages="python3-ml-dtypes python3-construct python3-click python3-rich python3-yaml python3-jinja2
    python3-pytest python3-hypothesis libpython3-dev"

# Debian 13 and older do not package ml_dtypes.
target_apt() {
    apt-get -qq -o APT::Architecture="$architecture" -o APT::Architectures::="$architecture" \
        -o Dir::Cache="$work" -o Dir::State::Lists="$work/lists" -o Dir::State::status="$work/status" \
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
    target_apt install --download-only --no-install-recommends $packages || return
    (cd "$work/host" && apt-get -qq download qemu-user-static) || return
    if ! command -v "$triplet-gcc" >/dev/null; then
        apt-get -qq -o Debug::NoLocking=1 -o Dir::Cache::Archives="$work/host" install --download-only \
            --no-install-recommends "gcc-$triplet" "libc6-dev-$architecture-cross" || return
    fi
    unpack "$work/archives" "$root" && unpack "$work/host" "$tools" && ln -sfn usr/lib "$root/lib" || return
    [ -x "$qemu" ] && echo "$packages" >"$work/fetched"
}

if [ "$(cat "$work/fetched" 2>/dev/null)" != "$packages" ] && ! fetch; then
    echo "********************************************************************************" >&2
    echo "WARNING: THE TESTS ON $processor DID NOT RUN. Its packages could not be had." >&2
    echo "********************************************************************************" >&2
    exit 0
fi

# With -0, sys.executable is this wrapper, so that tests can start Python again.
cat >"$python" <<END
#!/bin/sh
exec "$qemu" -L "$root" -0 "$python" \\
    -E LD_LIBRARY_PATH="$libs/blas:$libs/lapack" "$root/usr/bin/python3" "\$@"
END
chmod +x "$python"

# Usage: cross_tool NAME ARGUMENT..., where NAME is gcc or one of the binutils.
cross_tool() {
    tool=$triplet-$1
    shift
    if command -v "$triplet-gcc" >/dev/null; then
        "$tool" "$@"
        return
    fi
    [ "$tool" != "$triplet-gcc" ] || set -- --sysroot="$tools" "$@"
    PATH="$tools/usr/bin:$PATH" LD_LIBRARY_PATH="$tools/usr/lib/x86_64-linux-gnu" "$tool" "$@"
}

run_tests() {
    "$python" -m pytest -q -p no:cacheprovider "$@"
}

# Write the same files there and here, and fail unless their hashes are equal. $PYTHON is a Python
# of this machine that has the package's dependencies.
compare_files() {
    if "$python" -m tests.same_bytes >there.txt &&
        (cd "$project" && "${PYTHON:-python3}" -m tests.same_bytes) >here.txt &&
        [ -s here.txt ] && diff here.txt there.txt; then
        echo "All $(wc -l <here.txt) files written on $processor have the same hashes as here."
    else
        echo "FAILED: the files written on $processor differ from those written here." >&2
        return 1
    fi
}

# The tests run in a copy, which gets kernels of its own.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
(cd "$project" && tar -c --exclude='*.so' --exclude=__pycache__ uqff tests fixtures pyproject.toml) | tar -x -C "$copy"
cd "$copy"

headers=$(find "$root/usr/include" -maxdepth 1 -name 'python3.*' | sort | tail -n 1)
cross_tool gcc -shared -fPIC -std=gnu11 -O3 -ffp-contract=off -fvisibility=hidden -Wall -Wextra \
    -DPy_LIMITED_API=0x030B0000 -I"$headers" -idirafter "$root/usr/include" \
    uqff/quant/kernels/*.c -o uqff/quant/kernels/_native.abi3.so

unset PYTHONDONTWRITEBYTECODE PYTHONPATH PYTHONHOME
"$python" -c "import platform, uqff.quant.kernels._native; assert platform.machine() == '$processor'"
