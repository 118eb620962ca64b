"""The calls that differ between systems."""

import errno
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import uqff
from tests.support import TINY, hashes
from uqff.storage import disk, system_calls


@pytest.fixture
def fd(tmp_path):
    descriptor = disk.create(tmp_path / "file")
    yield descriptor
    os.close(descriptor)


def test_threads_write_and_read_one_descriptor_at_their_own_offsets(fd, tmp_path):
    rows = np.random.default_rng(0).integers(0, 256, (500, 1001), np.uint8)
    system_calls.resize(fd, rows.size)

    def round_trip(number):
        disk.write_at(fd, rows[number].tobytes(), number * 1001)
        out = np.empty(1001, np.uint8)
        return disk.read_at(fd, out, number * 1001) == 1001 and np.array_equal(out, rows[number])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(round_trip, range(500)))
    assert (tmp_path / "file").read_bytes() == rows.tobytes()


def test_offsets_above_four_gigabytes_and_the_end_of_a_file(fd):
    out = np.empty(8, np.uint8)
    system_calls.resize(fd, 5 << 30)
    disk.write_at(fd, b"far", 5 << 30)
    assert (disk.read_at(fd, out, (5 << 30) - 1), bytes(out[:4])) == (4, b"\0far")
    assert disk.read_at(fd, out, 6 << 30) == 0
    system_calls.resize(fd, 0)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fcntl")
@pytest.mark.parametrize(
    ("code", "expected"),
    [(0, ["full"]), (errno.ENOTSUP, ["full", "plain"]), (errno.EIO, ["full", "raised"])],
)
def test_a_system_with_a_full_sync_uses_it(fd, monkeypatch, code, expected):
    import fcntl

    calls = []

    def control(*arguments):
        assert arguments == (fd, 51)
        calls.append("full")
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("plain"))
    try:
        system_calls.sync(fd)
    except OSError:
        calls.append("raised")
    assert calls == expected


@pytest.mark.skipif(sys.platform != "win32", reason="other systems replace open files")
def test_on_windows_an_open_file_stops_a_job_before_it_replaces_any(tmp_path):
    uqff.quantize(TINY, tmp_path, "q8_0")
    before = hashes(tmp_path)
    with (tmp_path / "tokenizer.json").open(), pytest.raises(PermissionError, match="close it"):
        uqff.quantize(TINY, tmp_path, "q8_0", force=True, max_shard_size="500KB")
    assert {name: hashes(tmp_path)[name] for name in before} == before
    uqff.quantize(TINY, tmp_path, "q8_0", force=True, max_shard_size="500KB")
    assert not (tmp_path / ".uqff-staging").exists()
