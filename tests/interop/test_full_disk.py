"""A disk that really fills up: a small tmpfs in a mount namespace of the test's own."""

import json
import subprocess
import sys

import pytest

import uqff
from tests.peers import unshare
from tests.support import ROOT, hashes

pytestmark = pytest.mark.peer

SCRIPT = """
import contextlib, json, os, shutil, subprocess, sys
from unittest import mock
import uqff.cli.quantize
from tests.support import hashes
source, disk = sys.argv[1:]
job = ["quantize", source, "-t", "q8_0", "-o", f"{disk}/out"]

def crowd(*_):
    if not os.path.exists(f"{disk}/other"):
        with open(f"{disk}/other", "wb") as file:
            file.write(bytes(shutil.disk_usage(disk).free - 8_000_000))

def again():
    command = [sys.executable, "-m", "uqff", *job]
    return subprocess.run(command, capture_output=True, text=True).stderr

with mock.patch.object(uqff.cli.quantize, "show_progress", lambda _: contextlib.nullcontext(crowd)):
    status = uqff.cli.run(job)
free, still_full = shutil.disk_usage(disk).free, again()
os.truncate(f"{disk}/other", os.path.getsize(f"{disk}/other") - 8_000_000)
print(json.dumps([status, free, still_full, again(), hashes(f"{disk}/out")]))
"""


def test_a_job_that_fills_the_disk_resumes_in_the_space_that_it_still_needs(tmp_path):
    source, disk = tmp_path / "source", tmp_path / "disk"
    uqff.make_model(source, hidden_size=512, layers=6)
    assert 12_000_000 < uqff.quantize(source, tmp_path / "whole", "q8_0").nbytes < 15_800_000
    disk.mkdir()
    mounted = 'mount -t tmpfs -o size=20m none "$3" && exec "$0" -c "$1" "$2" "$3"'
    call = [*unshare("-m"), "sh", "-c", mounted, sys.executable, SCRIPT, source, disk]
    ended = subprocess.run(call, cwd=ROOT, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    status, free, still_full, resumed, found = json.loads(ended.stdout)
    assert (status, free) == (1, 0)
    assert "No space left on device\nRun the same command to resume" in ended.stderr
    assert "more bytes, and the disk has 0 free" in still_full
    assert "Resuming" in resumed
    assert found == hashes(tmp_path / "whole")
