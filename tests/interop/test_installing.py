"""The package as users get it: installed outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.peers import need, program
from tests.support import ROOT, TINY, hashes

pytestmark = pytest.mark.peer


def run(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def install(folder, requirement, **environment):
    """Install into a folder of its own, and return a function that runs the command from there."""
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        folder,
        requirement,
    ]
    run(*pip, env=os.environ | environment)
    # -S keeps out the editable install. The dependencies are found by path.
    dependencies = [path for path in sys.path if path.endswith("-packages")]
    alone = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *dependencies])}
    return lambda *arguments: run(
        sys.executable, "-S", folder / "bin/uqff", *arguments, cwd=folder.parent, env=alone
    )


def test_a_wheel_and_a_git_url_without_a_compiler_write_the_same_bytes(tmp_path):
    need("build")
    run(program("git"), "clone", "--quiet", ROOT, tmp_path / "clone")
    run(
        sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "clone"
    )  # by way of the sdist
    (wheel,) = (tmp_path / "dist").glob("*abi3*.whl")
    from_wheel = install(tmp_path / "wheel", wheel)
    from_git = install(tmp_path / "git", f"git+{(tmp_path / 'clone').as_uri()}", CC="false")

    assert "on the C kernels" in from_wheel("quantize", TINY, "-t", "q4k", "-o", "fast").stdout
    assert "slow numpy path" in from_git("quantize", TINY, "-t", "q4k", "-o", "slow").stderr
    assert hashes(tmp_path / "fast") == hashes(tmp_path / "slow")
    assert "UQFF 1.2.0" in from_wheel("inspect", "slow").stdout
    from_wheel("fixtures", "cases", "-o", "cases")
    assert hashes(tmp_path / "cases") == hashes(ROOT / "fixtures/conformance")
