"""Few descriptors, little memory, no threads, closed streams, and floods of pieces or findings."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import uqff
from tests.support import ROOT, TINY, f32, hashes, pack
from uqff import limits
from uqff.core import arrange
from uqff.core.view import ArrayView
from uqff.execution.workers import Crew
from uqff.storage import process

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs rlimits and a POSIX shell")


def run_in_shell(script, *arguments):
    """Run a shell script in which "$@" is Python with these arguments."""
    call = ["sh", "-c", script, "sh", sys.executable, *map(str, arguments)]
    return subprocess.run(call, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)


def write_shards(folder, count):
    for number in range(count):
        name = f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / name).write_bytes(pack({f"t{number}": f32([number])}))


@needs_posix
def test_300_shards_are_read_and_joined_under_a_hard_limit_of_256_descriptors(tmp_path):
    write_shards(tmp_path, 300)
    program = (
        "import sys, uqff; model = uqff.open(sys.argv[1]); "
        "arrays = [model[f't{n}'].numpy() for n in range(300)]; "
        "uqff.convert(sys.argv[1], sys.argv[1] + '/out/whole.safetensors'); "
        "print([int(array[0]) for array in arrays])"
    )
    ended = run_in_shell('ulimit -n 256 && exec "$@"', "-c", program, tmp_path)
    assert ended.stdout == f"{list(range(300))}\n", ended.stderr


def test_a_file_that_is_not_held_open_is_found_again_unless_it_was_replaced(tmp_path, monkeypatch):
    write_shards(tmp_path, 2)
    monkeypatch.setattr(process, "is_spare_descriptor", lambda _: False)
    monkeypatch.chdir(tmp_path)
    with uqff.open(".") as model, ThreadPoolExecutor(8) as pool:
        monkeypatch.chdir(ROOT)
        assert set(pool.map(lambda _: model["t1"].numpy()[0], range(200))) == {1}
        (tmp_path / "new").write_bytes(pack({"t1": f32([7])}))
        os.replace(tmp_path / "new", tmp_path / model.files[1].name)
        with pytest.raises(uqff.InvalidError, match="changed"):
            model["t1"].numpy()


@needs_posix
@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-", "2</dev/null"])
def test_a_job_that_warns_runs_without_a_stderr(tmp_path, cli, redirection):
    (tmp_path / "w.safetensors").write_bytes(pack({"w.weight": f32(np.ones((32, 32)))}))
    job = ["quantize", tmp_path / "w.safetensors", "-t", "q8_0", "-o"]
    assert "warning" in cli(*job, tmp_path / "expected").err
    ended = run_in_shell(f'exec "$@" {redirection}', "-m", "uqff", *job, tmp_path / "out")
    assert (ended.returncode, "warning" in ended.stdout) == (0, False)
    assert hashes(tmp_path / "out") == hashes(tmp_path / "expected")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_threads_are_fitted_into_a_limited_address_space():
    program = (
        "import threading; from uqff.execution.workers import Crew, choose_thread_count; "
        "count = choose_thread_count(200); together = threading.Barrier(count, timeout=30); "
        "Crew(range(count), lambda _: together.wait()).run(count); print(count)"
    )
    ended = run_in_shell('ulimit -v 1048576 && exec "$@"', "-c", program)
    assert ended.stdout == "4\n", ended.stderr


@pytest.mark.parametrize(("threads", "granted"), [(8, 0), (8, 1), (10**30, 10**30)])
def test_a_job_runs_on_the_threads_that_it_gets(tmp_path, monkeypatch, cli, threads, granted):
    uqff.quantize(TINY, tmp_path / "expected", "q8_0")
    start, started = threading.Thread.start, []

    def start_if_granted(thread):
        if len(started) >= granted:
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    monkeypatch.setattr(threading.Thread, "start", start_if_granted)
    status, _, err = cli("quantize", TINY, "-t", "8", "-o", tmp_path / "out", "--threads", threads)
    assert (status, err) == (0, "")
    assert hashes(tmp_path / "out") == hashes(tmp_path / "expected")


def test_threads_read_each_panel_of_a_transposed_view_once(monkeypatch):
    monkeypatch.setattr(arrange, "UNIT", 64)  # A panel then has 8 rows of 64 values.
    values = np.arange(4 * 64 * 32, dtype=np.float32).reshape(4, 64, 32)
    view, found = arrange.Transposed(ArrayView(values)), {}
    row_count, panels_read = 4 * 32, []
    all_claimed = threading.Barrier(row_count // 2, timeout=30)
    copy_rows, read_columns = arrange.Transposed._copy_rows, arrange.Transposed._read_columns

    def copy_together(*arguments):
        all_claimed.wait()
        return copy_rows(*arguments)

    def read_and_count(self, *panel):
        panels_read.append(panel)
        return read_columns(self, *panel)

    def read_two_rows(row):
        found[row] = view.read_values(row * 64, (row + 2) * 64, view.dtype).view("<f4")
        return 0

    monkeypatch.setattr(arrange.Transposed, "_copy_rows", copy_together)
    monkeypatch.setattr(arrange.Transposed, "_read_columns", read_and_count)
    Crew(range(0, row_count, 2), read_two_rows).run(row_count // 2)
    assert len(panels_read) == row_count // 8
    rows = [found[row] for row in sorted(found)]
    np.testing.assert_array_equal(rows, values.swapaxes(1, 2).reshape(-1, 2 * 64))


@pytest.mark.parametrize("name", ["shard-{:05}-model-00001-of-00001", "model-{:05}-of-00003"])
def test_pieces_are_counted_before_any_header_is_parsed(tmp_path, monkeypatch, name):
    for rank in range(3):
        corners = {f"t{number}": {"saved_offsets": [rank]} for number in range(10)}
        content = pack(dict.fromkeys(corners, f32([1])), {"DCP_SHARDING_INFO": json.dumps(corners)})
        (tmp_path / f"{name.format(rank + 1)}.safetensors").write_bytes(content)
    monkeypatch.setattr(limits, "DCP_PIECES", replace(limits.DCP_PIECES, maximum=30))
    assert len(uqff.load(tmp_path)) == 10
    monkeypatch.setattr(limits, "DCP_PIECES", replace(limits.DCP_PIECES, maximum=29))
    monkeypatch.delattr("uqff.formats.containers.read_container")
    with pytest.raises(uqff.LimitError, match="is 30, above the limit of 29"):
        uqff.open(tmp_path)


@pytest.mark.parametrize(("count", "listed"), [(100, 100), (3000, 11)])
def test_verify_sums_up_a_flood_of_findings(tmp_path, count, listed):
    corners = {f"t{number}": {"saved_offsets": [1]} for number in range(count)}
    content = pack(dict.fromkeys(corners, f32([1])), {"DCP_SHARDING_INFO": json.dumps(corners)})
    (tmp_path / "shard-00001-model-00001-of-00001.safetensors").write_bytes(content)
    result = uqff.verify(tmp_path)
    gaps = [finding for finding in result.findings if finding.rule == "dcp-gap"]
    assert (result.ok, len(gaps), gaps[0].tensor) == (False, listed, "t0")
    assert gaps[-1].message.startswith("2,990 more findings") == (count > listed)
