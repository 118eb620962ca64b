"""Jobs that are killed, interrupted or run out of disk, and then run again."""

import collections
import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

import uqff
from tests.support import copy, hashes
from uqff.core.view import View
from uqff.execution import fill, workers
from uqff.storage import disk

sends_signals = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

STAGING = ".uqff-staging"
UNITS = 27  # the embedding and the head have 4 each, and 14 layers and 5 norms one

# Runs a command, and signals itself when one function is called for the nth time.
CHILD = """
import itertools, os, signal, sys, time
from uqff.cli import main
from uqff.core import view
from uqff.core.view import View
from uqff.execution import fill, workers
view._QUANTIZED_UNIT_FACTOR = 1
fill.SYNC_SECONDS, workers._TICK_SECONDS = 0, 0.001
signal.signal(signal.SIGINT, signal.default_int_handler)
number, name, nth, pause = int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
owner, calls = View if name == "read_unit" else os, itertools.count(1)
real = getattr(owner, name)
def signalling(*arguments):
    if next(calls) == nth:
        time.sleep(pause)
        os.kill(os.getpid(), number)
        time.sleep(60 * (name == "read_unit"))
    return real(*arguments)
setattr(owner, name, signalling)
del sys.argv[1:5]
main()
"""


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    """Let a small model have tensors of several units, as it does in the child processes."""
    monkeypatch.setattr("uqff.core.view._QUANTIZED_UNIT_FACTOR", 1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume") / "source"
    uqff.make_model(folder, hidden_size=512, vocab_size=8192, config={"tie_word_embeddings": False})
    return folder


@pytest.fixture(scope="module")
def expected(source):
    uqff.quantize(source, source.with_name("undisturbed"), "q8_0")
    return hashes(source.with_name("undisturbed"))


@pytest.fixture
def units(monkeypatch):
    """List the units that are computed. One whose number is in `faults` raises that instead."""

    class Seen(list):
        faults = None

    seen, real = Seen(), View.read_unit
    seen.faults = {}

    def read_unit(view, start):
        if len(seen) in seen.faults:
            raise seen.faults.pop(len(seen))
        seen.append((view.name, start))
        return real(view, start)

    monkeypatch.setattr(View, "read_unit", read_unit)
    return seen


def make_command(source, output, *more):
    return ["quantize", str(source), "-t", "q8_0", "-o", str(output), *more]


def run_and_signal(number, name, nth, arguments, pause=0):
    """Run a command that sends itself a signal at the `nth` call of the function `name`."""
    call = [sys.executable, "-c", CHILD, *map(str, (int(number), name, nth, pause)), *arguments]
    return subprocess.run(call, capture_output=True, text=True, timeout=50, check=False)


def stop_after(count, units, source, output, type="q8_0", **options):
    """Quantize until `count` units are done, interrupt the job, and return those units."""
    units.faults[count] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        uqff.quantize(source, output, type, threads=1, **options)
    done = list(units)
    units.clear()
    return done


MOMENTS = [
    ("ftruncate", 1),
    ("fsync", 2),
    ("ftruncate", 2),
    ("pwrite", 5),
    ("read_unit", 3),
    ("read_unit", 13),
    ("fsync", 5),
    ("read_unit", UNITS),
    ("replace", 1),
    ("replace", 2),
    ("replace", 4),
    ("unlink", 2),
]


@pytest.mark.parametrize(("name", "nth"), MOMENTS)
@sends_signals
def test_a_killed_job_resumes_to_the_same_bytes(source, expected, tmp_path, cli, name, nth):
    arguments = make_command(source, tmp_path / "out")
    assert run_and_signal(signal.SIGKILL, name, nth, arguments).returncode == -signal.SIGKILL
    assert cli(*arguments).status == 0
    assert hashes(tmp_path / "out") == expected
    assert not (tmp_path / "out" / STAGING).exists()


@sends_signals
def test_a_kill_within_a_shard_loses_only_its_last_moments(
    source, expected, tmp_path, cli, units, monkeypatch
):
    arguments = make_command(source, tmp_path / "out", "--threads", "1")
    run_and_signal(signal.SIGKILL, "read_unit", 20, arguments, pause=1)
    hashed, real = [], fill.hash_staged_range
    monkeypatch.setattr(
        fill,
        "hash_staged_range",
        lambda fd, at, nbytes: hashed.append(nbytes) or real(fd, at, nbytes),
    )
    assert "Resuming" in cli(*arguments).err
    assert len(units) == UNITS - 19
    assert sum(hashed) < (tmp_path / "out" / "q8_0-0.uqff").stat().st_size / 5
    assert hashes(tmp_path / "out") == expected


@pytest.mark.parametrize(
    "job",
    [["convert", "--dtype", "f16", "-o", "a.safetensors"], ["quantize", "-t4", "-o", "a.gguf"]],
)
@sends_signals
def test_an_output_file_resumes_too(source, tmp_path, monkeypatch, cli, units, job):
    def run_in(name):
        monkeypatch.chdir(tmp_path / name)
        units.clear()
        assert cli(*job, source).status == 0
        return len(units), hashes(tmp_path / name)

    for name in ("whole", "out"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "out")
    run_and_signal(
        signal.SIGKILL, "read_unit", 20, [*job, str(source), "--threads", "1"], pause=0.5
    )
    assert os.listdir() == [f".{job[-1]}{STAGING}"]
    (redone, found), (count, whole) = run_in("out"), run_in("whole")
    assert (redone, found) == (count - 19, whole)


@sends_signals
def test_ctrl_c_ends_by_the_signal_even_from_a_stuck_read_and_says_how_to_go_on(
    source, expected, tmp_path, cli, units
):
    arguments = make_command(source, tmp_path / "out", "--threads", "1")
    ended = run_and_signal(signal.SIGINT, "read_unit", 11, arguments)
    staging = tmp_path / "out" / STAGING
    note = f"Run the same command to resume, or remove {staging} to drop the staged files."
    assert (ended.returncode, ended.stderr.splitlines()[-2:]) == (
        -signal.SIGINT,
        ["interrupted", note],
    )
    assert os.listdir(tmp_path / "out") == [STAGING]
    assert cli(*arguments).status == 0
    assert (len(units), hashes(tmp_path / "out")) == (UNITS - 10, expected)


@pytest.mark.parametrize("type", ["hqq4", "fp8", "afq4"])
def test_types_with_several_parts_resume_within_a_tensor(source, tmp_path, units, type):
    options = {"max_shard_size": "3MB", "pin": {"lm_head": type}}
    uqff.quantize(source, tmp_path / "whole", type, threads=1, **options)
    order = list(units)
    units.clear()
    count = [name for name, _ in order].index("lm_head.weight") + 2
    done = stop_after(count, units, source, tmp_path / "out", type, **options)
    uqff.quantize(source, tmp_path / "out", type, threads=1, **options)
    assert (done + units, hashes(tmp_path / "out")) == (order, hashes(tmp_path / "whole"))


@pytest.mark.parametrize("syncs", [0, 8])
def test_only_synced_work_counts(source, expected, tmp_path, monkeypatch, units, syncs):
    """As after a power cut, the shard goes back to its last sync, and the journal loses nothing."""
    stage, real, kept, read_unit = tmp_path / "out" / STAGING, os.fsync, [], View.read_unit

    def fsync(fd):
        if any(os.path.samestat(os.fstat(fd), part.stat()) for part in stage.glob("*.part")):
            if len(kept) == syncs:
                kept.append(kept[-1] if kept else bytes(os.fstat(fd).st_size))
                # A later sync would succeed, and prove nothing.
                raise OSError(errno.EIO, "the disk failed")
            kept.append(next(stage.glob("*.part")).read_bytes())
        real(fd)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        patch.setattr(
            View, "read_unit", lambda *arguments: time.sleep(0.02) or read_unit(*arguments)
        )
        patch.setattr(fill, "SYNC_SECONDS", 0)
        patch.setattr(workers, "_TICK_SECONDS", 0.001)
        with pytest.raises(OSError, match="the disk failed"):
            uqff.quantize(source, tmp_path / "out", "q8_0", threads=1)
    (part,) = stage.glob("*.part")
    part.write_bytes(kept[syncs])
    units.clear()
    uqff.quantize(source, tmp_path / "out", "q8_0")
    assert hashes(tmp_path / "out") == expected
    assert (len(units) < UNITS) == (syncs > 0)


DAMAGE = {
    "part removed": ("*.part", lambda path: path.unlink()),
    "part cut": ("*.part", lambda path: os.truncate(path, 100_000)),
    "journal removed": ("*.done", lambda path: path.unlink()),
    "journal torn": (
        "*.done",
        lambda path: path.write_bytes(b"\xff" * 31 + path.read_bytes()[31:-40]),
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_staging_is_redone(source, expected, tmp_path, units, damage):
    stop_after(15, units, source, tmp_path / "out")
    pattern, harm = DAMAGE[damage]
    harm(next((tmp_path / "out" / STAGING).glob(pattern)))
    uqff.quantize(source, tmp_path / "out", "q8_0")
    assert (len(units), hashes(tmp_path / "out")) == (UNITS, expected)


@pytest.mark.parametrize("change", ["weight", "config", "option"])
def test_a_change_starts_afresh(source, tmp_path, units, cli, change):
    own, more = copy(source, tmp_path / "source"), ["--pin", "lm_head=q4k"] * (change == "option")
    stop_after(15, units, own, tmp_path / "out")
    if change == "weight":  # with its size and its time of change kept, as `rsync --inplace -t` can
        before = (own / "model.safetensors").stat()
        with open(own / "model.safetensors", "r+b") as file:
            file.seek(1 << 20)
            file.write(bytes(4096))
        os.utime(own / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "config":
        (own / "config.json").write_text((own / "config.json").read_text().replace("4096", "2048"))
    assert "afresh" in cli(*make_command(own, tmp_path / "out", *more)).err
    assert len(units) == UNITS
    cli(*make_command(own, tmp_path / "fresh", *more))
    assert hashes(tmp_path / "out") == hashes(tmp_path / "fresh")


def test_a_source_that_changes_during_the_job_is_an_error(source, tmp_path):
    own = copy(source, tmp_path / "source")
    with pytest.raises(uqff.InvalidError, match="changed while"):
        uqff.quantize(
            own,
            tmp_path / "out",
            "q8_0",
            progress=lambda *_: os.utime(own / "model.safetensors", (1, 1)),
        )
    assert not (tmp_path / "out").exists()


def test_staged_work_outlives_a_mistyped_command_and_an_early_interrupt(
    source, tmp_path, units, cli, monkeypatch
):
    stop_after(15, units, source, tmp_path / "out")
    assert cli(*make_command(tmp_path / "typo", tmp_path / "out")).status == 1
    with monkeypatch.context() as patch:
        real = type(tmp_path).exists
        interrupts = [KeyboardInterrupt()]

        def exists(path):
            if path.name == "commit.json" and interrupts:
                raise interrupts.pop()
            return real(path)

        patch.setattr(type(tmp_path), "exists", exists)
        assert cli(*make_command(source, tmp_path / "out")).status == 130
    assert (cli(*make_command(source, tmp_path / "out")).status, len(units)) == (0, UNITS - 15)


@pytest.mark.parametrize(
    "second", [["quantize", "-t", "q4k", "-o", "out"], ["convert", "-o", "out/model.safetensors"]]
)
def test_a_second_job_on_one_output_is_refused(source, tmp_path, second):
    ended = []

    def start_second(*_):
        if not ended:
            call = [sys.executable, "-m", "uqff", *second, source]
            ended.append(
                subprocess.run(call, cwd=tmp_path, capture_output=True, text=True, check=False)
            )

    uqff.convert(source, tmp_path / "out", "safetensors", progress=start_second)
    uqff.convert(source, tmp_path / "alone", "safetensors")
    assert (ended[0].returncode, "another job is writing here" in ended[0].stderr) == (1, True)
    assert hashes(tmp_path / "out") == hashes(tmp_path / "alone")


def test_a_file_that_appears_meanwhile_is_not_replaced_and_no_work_is_lost(
    source, expected, tmp_path, units
):
    theirs = tmp_path / "out" / "config.json"
    with pytest.raises(FileExistsError):
        uqff.quantize(source, tmp_path / "out", "q8_0", progress=lambda *_: theirs.write_text("{}"))
    assert theirs.read_text() == "{}"
    uqff.quantize(source, tmp_path / "out", "q8_0", force=True)
    assert (len(units), hashes(tmp_path / "out")) == (UNITS, expected)


def test_free_space_is_checked_first_and_staged_bytes_count(
    source, expected, tmp_path, units, cli, monkeypatch
):
    nbytes = uqff.quantize(source, tmp_path / "out", "q8_0", dry_run=True).nbytes
    usage = collections.namedtuple("usage", "total free")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: usage(1 << 40, nbytes - 1))
        status, _, err = cli(*make_command(source, tmp_path / "out"))
        assert status == 1
        assert f"needs {nbytes:,} more bytes" in err
        assert units == []
        assert os.listdir(tmp_path) == []
    stop_after(15, units, source, tmp_path / "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(1 << 40, nbytes // 2))
    assert cli(*make_command(source, tmp_path / "out")).status == 0
    assert hashes(tmp_path / "out") == expected


def test_each_sync_and_rename_may_fail(tmp_path, monkeypatch):
    uqff.make_model(tmp_path / "source")
    uqff.quantize(tmp_path / "source", tmp_path / "whole", "q8_0")
    for failing in itertools.count():
        calls, output = itertools.count(), tmp_path / str(failing)

        def faulty(real, calls=calls, failing=failing):
            def call(*arguments):
                if next(calls) == failing:
                    raise OSError(errno.ENOSPC, "No space left on device")
                return real(*arguments)

            return call

        with monkeypatch.context() as patch:
            for owner, name in ((os, "fsync"), (os, "replace"), (disk, "create")):
                patch.setattr(owner, name, faulty(getattr(owner, name)))
            try:
                uqff.quantize(tmp_path / "source", output, "q8_0")
                break
            except OSError:
                pass
        uqff.quantize(tmp_path / "source", output, "q8_0")
        assert hashes(output) == hashes(tmp_path / "whole")
    assert failing > 20


def test_a_descriptor_stays_open_for_a_task_that_an_interrupt_left_behind(monkeypatch):
    monkeypatch.setattr(workers, "_PATIENCE_SECONDS", 0.01)
    release, closed = threading.Event(), threading.Event()
    crew = workers.Crew([0], lambda _: release.wait())

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crew.run(1, interrupt)
    crew.call_when_ended(closed.set)
    assert not closed.is_set()
    release.set()
    assert closed.wait(10)


def test_work_of_other_encoders_is_not_resumed(source, expected, tmp_path, units, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("uqff.execution.recipe.ENCODER_REVISION", 0)
        stop_after(10, units, source, tmp_path / "out")
    uqff.quantize(source, tmp_path / "out", "q8_0")
    assert (len(units), hashes(tmp_path / "out")) == (UNITS, expected)
