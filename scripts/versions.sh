#!/bin/sh
# Run the tests on the oldest or the newest supported dependencies, in a scratch clone of the last commit.
# Usage: scripts/versions.sh oldest|newest PYTHON
set -eu

which=${1:?usage: versions.sh oldest|newest PYTHON}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"${2:?usage: versions.sh oldest|newest PYTHON}" -m venv "$work/venv"
git clone --quiet "$(dirname "$0")/.." "$work/clone"
cd "$work/clone"
python=$work/venv/bin/python

: >"$work/pins.txt"
if [ "$which" = oldest ]; then
    "$python" -c 'import tomllib
for requirement in tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]:
    print(requirement.split(",")[0].replace(">=", "=="))' >"$work/pins.txt"
fi
"$python" -m pip install --quiet --constraint "$work/pins.txt" -e '.[test]'
"$python" --version
"$python" -m pip freeze | grep -iE '^(numpy|ml.dtypes|construct|click|rich|pyyaml)='
"$python" -m pytest -q
