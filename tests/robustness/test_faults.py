"""The Nth write, sync or rename fails, for every N.

Either the old data stays whole, or the new data can be completed.
"""

import errno
import itertools
import os
import shutil

import numpy as np
import pytest

import uqff
from tests.support import checkpoint, copy, f32, hashes

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="kills a forked process"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]

CALLS = ("pwrite", "fsync", "replace", "ftruncate", "unlink")
KILLED = 77


def make_arrays(value):
    return {
        f"{name}.weight": np.full((2, 32), value + number, np.float32)
        for number, name in enumerate("abc")
    }


def write_one_by_one(path, tensors, **options):
    with uqff.Writer(path, **options) as out:
        for name, array in tensors.items():
            out.add(name, array)


def edit(folder, value, length):
    if value == 1:
        uqff.save(folder / "model.uqff", make_arrays(1), metadata={"note": "old" * 500})
    else:
        uqff.edit(folder / "model.uqff", set={"note": "n" * length})


# Each job writes the old data when given 1, and the new data when given 2. The old data has three
# shards, and the new has two.
JOBS = {
    "save": lambda _, out, n: uqff.save(
        out / "model.safetensors", make_arrays(n), max_shard_size=256 * n
    ),
    "save-one-file": lambda _, out, n: uqff.save(out / "model.safetensors", make_arrays(n)),
    "Writer": lambda _, out, n: write_one_by_one(
        out / "model.safetensors", make_arrays(n), max_shard_size=256 * n
    ),
    "Writer-uqff": lambda _, out, n: write_one_by_one(
        out / "model.uqff", make_arrays(n), max_shard_size=257 * n
    ),
    "quantize": lambda src, out, n: uqff.quantize(
        src[n], out, "q8_0", max_shard_size=90 * n, force=True, threads=1
    ),
    "convert": lambda src, out, n: uqff.convert(
        src[n], out, "safetensors", max_shard_size=256 * n, force=True, threads=1
    ),
    "edit-in-place": lambda _, out, n: edit(out, n, 2000),
    "edit-rewriting": lambda _, out, n: edit(out, n, 20_000),
}


def inject(patch, nth, fail):
    """Make the `nth` of `CALLS` fail, and return a list that gets its name when it has.

    A write is half done before it fails.
    """
    counter, hit = itertools.count(), []

    def wrap(name, real):
        def call(*arguments, **options):
            if next(counter) != nth:
                return real(*arguments, **options)
            if name == "pwrite":
                real(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
            hit.append(name)
            return fail()

        return call

    for name in CALLS:
        patch.setattr(os, name, wrap(name, getattr(os, name)))
    return hit


def fill_the_disk(job, nth):
    """Run a job whose `nth` call finds the disk full, and return whether it got that far."""

    def fail():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        hit = inject(patch, nth, fail)
        try:
            job()
        except OSError as error:
            return error.errno == errno.ENOSPC or pytest.fail(repr(error))
    assert hit in ([], ["unlink"]), "only a fault in clearing up may pass unreported"
    return bool(hit)


def kill(job, nth):
    """Run a job in a process that dies at the `nth` call, and return whether it got that far."""
    if not (child := os.fork()):
        try:
            inject(pytest.MonkeyPatch(), nth, lambda: os._exit(KILLED))
            job()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, KILLED)
    return status == KILLED


def hash_visible_files(folder):
    return {name: digest for name, digest in hashes(folder).items() if not name.startswith(".")}


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
@pytest.mark.parametrize("fault", [fill_the_disk, kill])
@pytest.mark.parametrize("name", JOBS)
def test_every_write_sync_and_rename_may_fail(tmp_path, name, fault, record_property):
    entries = {n: {key: f32(array) for key, array in make_arrays(n).items()} for n in (1, 2)}
    sources = {
        n: checkpoint(tmp_path / f"source{n}", entries[n], model_type="other", number=n)
        for n in (1, 2)
    }
    old, out = tmp_path / "old", tmp_path / "out"
    JOBS[name](sources, old, 1)
    JOBS[name](sources, copy(old, tmp_path / "new"), 2)
    before, after = hashes(old), hashes(tmp_path / "new")
    assert before != after
    for nth in itertools.count():
        shutil.rmtree(out, ignore_errors=True)
        copy(old, out)
        if not fault(lambda: JOBS[name](sources, out, 2), nth):
            break
        if hash_visible_files(out) not in (before, after):
            rules = [finding.rule for finding in uqff.verify(out).findings]
            assert "publish-complete" in rules, nth
            for source in (out, *out.glob("model*"), *out.glob("*.uqff")):
                with pytest.raises(uqff.InvalidError, match="interrupted"):
                    uqff.open(source)
        JOBS[name](sources, out, 2)
        assert hashes(out) == after, nth
    assert (nth > 3, hashes(out)) == (True, after)
    record_property("faults", nth)
