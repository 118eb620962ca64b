#!/bin/sh
# Run tests on the oldest or the newest supported dependencies, in a scratch clone of the last commit.
# Without EXTRA these are the plain tests. With it, they are that extra's own.
# On Linux, pip's torch is a CUDA build of several GB, unless you point pip to the CPU builds.
set -eu

usage="usage: versions.sh oldest|newest PYTHON [gguf|plot|ray|remote|run|torch]"
which=${1:?$usage}
base_python=${2:?$usage}
extra=${3:-}

# The extras to install, any peer that the tests compare with, and the arguments for pytest.
extras=$extra peers=
case $extra in
"") extras=test && set -- ;;
gguf) set -- -m peer tests/interop/test_gguf_files.py -k gguf_py ;;
plot) set -- tests/jobs/test_diff.py ;;
ray) extras=ray,remote && set -- -m peer tests/interop/test_ray.py ;;
remote)
    set -- -m peer tests/interop/test_hub.py tests/interop/test_hub_protocol.py \
        tests/interop/test_web.py tests/interop/test_bad_answers.py tests/robustness/test_processes.py
    ;;
run) # Its tests need llama.cpp on the PATH.
    peers="gguf matplotlib requests"
    set -- -m peer tests/interop/test_calibrating.py tests/interop/test_evaluating.py
    ;;
torch)
    peers=safetensors
    set -- -m peer tests/interop/test_safetensors.py tests/interop/test_drop_in_errors.py \
        -k "not transformers"
    ;;
*) echo "$usage" >&2 && exit 2 ;;
esac

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$base_python" -m venv "$work/venv"
git clone --quiet "$(dirname "$0")/.." "$work/clone"
cd "$work/clone"
python=$work/venv/bin/python

"$python" - "$extra" >"$work/oldest.txt" <<'END'
import re, sys, tomllib

project = tomllib.load(open("pyproject.toml", "rb"))["project"]
# With an extra, only its own packages are held back. They may need newer ones of the rest.
for requirement in project["optional-dependencies"].get(sys.argv[1], project["dependencies"]):
    name, floor = re.match(r"([\w.-]+).*?>=([\w.]+)", requirement).groups()
    print(f"{name}=={floor}")
END
pins=/dev/null
[ "$which" = oldest ] && pins=$work/oldest.txt
"$python" -m pip install --quiet --constraint "$pins" -e ".[$extras]" pytest hypothesis $peers
"$python" --version
"$python" -m pip freeze | grep -iE "^($(sed 's/==.*//; s/[-_]/./g' "$work/oldest.txt" | paste -sd '|' -))=="

# In CI a test whose peer is missing fails, where it would otherwise be skipped.
CI=true "$python" -m pytest -q "$@"
