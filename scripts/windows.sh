#!/usr/bin/env bash
# Run the tests on a Windows Python under Wine, with the package installed from its Windows wheel.
# Then write files of every kind there and here, and compare their hashes.
#
# Usage: scripts/windows.sh [PYTEST_ARGUMENT...]. Without arguments, all plain tests are run.
# tests/windows.py lists those that are skipped there, with the reasons.
#
# Needs root on an x86-64 Linux with Wine (Debian's wine and wine64) and micromamba. The Windows
# Python is kept under $WINDOWS_DIR. $PYTHON is a Python of this machine that has pip and the
# package's dependencies.
set -euo pipefail

project=$(cd "$(dirname "$0")/.." && pwd)
work=${WINDOWS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/uqff/windows}
mkdir -p "$work"
work=$(cd "$work" && pwd)
python=${PYTHON:-python3}
packages=$work/python/Lib/site-packages
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Without the C runtime that comes with Python, importing numpy crashes.
export WINEDLLOVERRIDES='mscoree,mshtml=;ucrtbase=n,b' WINEPREFIX="$work/wine" WINEDEBUG=-all

# Wine gets no network but a loopback of its own. Its server must end before that goes.
# Python cannot start there with a plain file as its output, so that is always a pipe.
in_wine() {
    env -u PYTHONPATH -u PYTHONHOME -u PYTHONDONTWRITEBYTECODE unshare --net sh -c '
        ip link set lo up
        wine "$@" </dev/null
        status=$?
        wineserver --kill
        wineserver --wait
        exit $status' sh "$@" 2>&1 | sed -u 's/\r$//'
}

install_for_windows() {
    "$python" -m pip install --quiet --no-compile --no-warn-conflicts --upgrade \
        --target "$packages" --platform win_amd64 --python-version 3.11 --only-binary :all: "$@"
}

"$project/scripts/wheels.sh" "$scratch" win_amd64
wheel=$(echo "$scratch"/*.whl)
if [ ! -e "$work/installed" ]; then
    micromamba create --yes --quiet --platform win-64 --prefix "$work/python" \
        --channel conda-forge python=3.11
    # pip evaluates markers for this machine, and so misses that click needs colorama on Windows.
    # Later releases of rpds-py, which jsonschema needs, use a library that Wine 8 lacks.
    install_for_windows "$wheel[test]" colorama 'rpds-py==0.18.0'
    in_wine winecfg -v win10
    : >"$work/installed"
else
    install_for_windows --no-deps "$wheel"
fi

# In the copy, the package is the wheel's too. Some tests read its source.
mkdir "$scratch/copy"
cd "$project"
tar -c --exclude=__pycache__ --exclude='./.*' --exclude=./uqff --exclude='./*.egg-info' \
    --exclude=./build --exclude=./dist --exclude=./out . | tar -x -C "$scratch/copy"
cp -r "$packages/uqff" "$scratch/copy"
cd "$scratch/copy"

# The wheel must run the same variants of the kernels as a build on this machine does.
variants='from uqff.quant import kernels; print(*kernels.list_variants())'
there=$(in_wine "$work/python/python.exe" -c "$variants")
here=$(cd "$project" && "$python" -c "$variants")
echo "The kernels on Windows: $there. Here: $here."
[ "$there" != numpy ] && { [ "$here" = numpy ] || [ "$there" = "$here" ]; } || exit 1

status=0
in_wine "$work/python/python.exe" -m pytest -q -p no:cacheprovider "$@" || status=1
in_wine "$work/python/python.exe" -m tests.same_bytes >there.txt || status=1
(cd "$project" && "$python" -m tests.same_bytes) >here.txt
if [ -s here.txt ] && diff here.txt there.txt; then
    echo "All $(wc -l <here.txt) files written on Windows have the same hashes as here."
else
    echo "FAILED: the files written on Windows differ from those written here." >&2
    status=1
fi
exit $status
