#!/bin/sh
# Build wheels with the C kernels for Linux, Windows and macOS, all on one Linux machine.
#
# Usage: scripts/wheels.sh FOLDER [PLATFORM...], where a platform is a tag from the table below.
# The default is all of them. One wheel serves Python 3.11 and every later release.
#
# Needs Python and micromamba. The compiler is zig's clang, since MSVC has no vector extensions.
# It is kept under $WHEELS_DIR, with Python's headers.
set -eu

# A wheel's tag, zig's name for that platform, and the conda platform whose headers are used. The
# stable ABI is the same on all of these Unix systems, so one set of headers serves them.
platforms='
manylinux_2_17_x86_64   x86_64-linux-gnu.2.17   linux-64
manylinux_2_17_aarch64  aarch64-linux-gnu.2.17  linux-64
win_amd64               x86_64-windows-gnu      win-64
macosx_11_0_arm64       aarch64-macos.11.0      linux-64
macosx_11_0_x86_64      x86_64-macos.11.0       linux-64
'

mkdir -p "${1:?usage: wheels.sh FOLDER [PLATFORM...]}"
output=$(cd "$1" && pwd)
shift
[ $# -gt 0 ] || set -- $(echo "$platforms" | cut -d ' ' -f 1)
project=$(cd "$(dirname "$0")/.." && pwd)
work=${WHEELS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/uqff/wheels}
mkdir -p "$work"
work=$(cd "$work" && pwd)
python=$work/venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
export ZIG_GLOBAL_CACHE_DIR="$work/zig" ZIG_LOCAL_CACHE_DIR="$work/zig"

if [ ! -e "$work/installed" ]; then
    "${PYTHON:-python3}" -m venv "$work/venv"
    "$python" -m pip install --quiet --no-compile 'ziglang==0.17.*' 'setuptools>=77' wheel
    : >"$work/installed"
fi

# All wheels start as this one, which has no kernels because its build has no compiler.
mkdir "$scratch/source"
(cd "$project" && tar -c --exclude='*.so' --exclude='*.pyd' --exclude=__pycache__ \
    uqff pyproject.toml setup.py README.md LICENSE) | tar -x -C "$scratch/source"
CC=false "$python" -m pip wheel --quiet --no-deps --no-build-isolation \
    --wheel-dir "$scratch/bare" "$scratch/source"

# Usage: compile TARGET PYTHON_PREFIX FOLDER. The flags are those of setup.py.
compile() {
    target=$1 prefix=$2 folder=$3
    case $target in
    *-windows-*) set -- -I"$prefix/include" "$prefix/libs/python3.lib" -o "$folder/_native.pyd" ;;
    *-macos*) set -- -I"$prefix/include/python3.11" -undefined dynamic_lookup \
        -o "$folder/_native.abi3.so" ;;
    *) set -- -I"$prefix/include/python3.11" -o "$folder/_native.abi3.so" ;;
    esac
    "$python" -m ziglang cc -target "$target" -shared -s -std=gnu11 -O3 -g0 -ffp-contract=off \
        -fvisibility=hidden -Wall -Wextra -Werror -DPy_LIMITED_API=0x030B0000 \
        "$project"/uqff/quant/kernels/*.c "$@"
    rm -f "$folder"/*.lib "$folder"/*.pdb
}

for tag in "$@"; do
    read -r _ target headers <<END
$(echo "$platforms" | grep "^$tag ")
END
    [ -n "$target" ] || { echo "There is no platform $tag." >&2; exit 2; }
    if [ ! -d "$work/$headers/include" ]; then
        micromamba create --yes --quiet --no-deps --platform "$headers" \
            --prefix "$work/$headers" --channel conda-forge python=3.11
    fi
    "$python" -m wheel unpack --dest "$scratch/$tag" "$scratch"/bare/*.whl >/dev/null
    tree=$(echo "$scratch/$tag"/*)
    compile "$target" "$work/$headers" "$tree/uqff/quant/kernels"
    sed -i "s/^Tag: .*/Tag: cp311-abi3-$tag/" "$tree"/*.dist-info/WHEEL
    "$python" -m wheel pack --dest-dir "$output" "$tree"
done
