"""`uqff.edit` changes a file's metadata and nothing else, even if it is cut off half-way."""

import errno
import itertools
import os

import numpy as np
import pytest

import uqff
from tests.support import REAL, hashes, pack, unpack
from uqff.storage import system_calls

ENTRIES = {"first": ("F32", [2], b"12345678"), "second": ("U8", [3], b"abc")}


@pytest.fixture
def full(tmp_path):
    path = tmp_path / "m.safetensors"
    path.write_bytes(pack(ENTRIES, {"format": "pt"}))
    return path


@pytest.fixture
def roomy(full):
    uqff.edit(full, set={"note": "old" * 30})
    return full


def test_a_full_header_is_rewritten_once_and_then_has_room(full, cli):
    full.chmod(0o640)
    mode = full.stat().st_mode & 0o777  # Windows keeps only whether a file may be written.
    status, out, _ = cli("edit", full, "--set", "note=" + "é=" * 50)
    assert (status, "no room" in out) == (0, True)
    before = full.stat()
    assert "in place" in cli("edit", full, "--set", "more=" + "x" * 3000, "--unset", "absent").out
    assert "already" in cli("edit", full, "--set", "format=pt").out
    assert unpack(full) == (ENTRIES, {"format": "pt", "note": "é=" * 50, "more": "x" * 3000})
    assert (full.stat().st_ino, full.stat().st_size) == (before.st_ino, before.st_size)
    assert before.st_mode & 0o777 == mode
    assert os.listdir(full.parent) == [full.name]


def test_metadata_without_format_is_pointed_out_and_none_is_left_out(roomy, cli):
    assert "format=pt" in cli("edit", roomy, "--unset", "format").err
    assert uqff.edit(roomy, unset="note").in_place
    assert unpack(roomy) == (ENTRIES, None)


def test_links_and_unknown_fields_stay(tmp_path):
    text = b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1],"x":[1.5]}}'
    (tmp_path / "blob").write_bytes(len(text).to_bytes(8, "little") + text + b"z")
    (tmp_path / "m.safetensors").symlink_to("blob")
    uqff.edit(tmp_path / "m.safetensors", set=["k=v"])
    assert (tmp_path / "m.safetensors").is_symlink()
    assert text[1:] in (tmp_path / "blob").read_bytes()
    assert unpack(tmp_path / "blob") == ({"a": ("U8", [1], b"z")}, {"k": "v"})


def test_digests_survive(tmp_path):
    uqff.convert(REAL / "safetensors-0.2.8/misaligned.safetensors", tmp_path / "m.safetensors")
    entries, metadata = unpack(tmp_path / "m.safetensors")
    assert uqff.edit(tmp_path / "m.safetensors", set={"k": "v"}).in_place
    assert unpack(tmp_path / "m.safetensors") == (entries, metadata | {"k": "v"})


@pytest.mark.parametrize(
    "arguments",
    [[], ["--set", "k"], ["--set", "uqff.digests={}"], ["--set", "k=v", "--unset", "k"]],
)
def test_wrong_calls(arguments, full, cli):
    before = hashes(full.parent)
    assert cli("edit", full, *arguments).status == 2
    assert hashes(full.parent) == before


@pytest.mark.parametrize(
    ("name", "cause"), [("", "name one"), ("no/file", "No such"), ("g", "GGUF"), ("m", "cut short")]
)
def test_bad_files(name, cause, full, cli):
    (full.parent / "g").write_bytes(b"GGUF" + bytes(20))
    (full.parent / "m").write_bytes(full.read_bytes()[:-1])
    status, _, err = cli("edit", full.parent / name, "--set", "k=v")
    assert (status, cause in err) == (1, True)
    assert sorted(os.listdir(full.parent)) == ["g", "m", full.name]


@pytest.mark.parametrize("call", ["write_some", "fsync", "replace"])
@pytest.mark.parametrize("note", ["new", "new" * 5000], ids=["in place", "rewritten"])
def test_any_failed_call_leaves_the_old_or_the_new(call, note, roomy, monkeypatch):
    owner = system_calls if call == "write_some" else os
    old, real = roomy.read_bytes(), getattr(owner, call)
    for failing in itertools.count():
        calls = itertools.count()
        roomy.write_bytes(old)

        def flaky(*arguments, calls=calls, failing=failing):
            if next(calls) != failing:
                return real(*arguments)
            if call == "write_some":
                real(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
            raise OSError(errno.ENOSPC, "full")

        with monkeypatch.context() as patch:
            patch.setattr(owner, call, flaky)
            try:
                uqff.edit(roomy, set={"note": note})
                break
            except OSError:
                new = ENTRIES, {"format": "pt", "note": note}
                assert roomy.read_bytes() == old or unpack(roomy) == new
        assert os.listdir(roomy.parent) == [roomy.name]
    assert failing > 0


def tear(path, monkeypatch):
    """Edit until the disk dies, having written the new header up to the middle of a name."""
    real, inode = system_calls.write_some, path.stat().st_ino
    lives = iter([True])

    def dying(fd, data, offset):
        if os.fstat(fd).st_ino != inode:
            return real(fd, data, offset)
        if next(lives, False):
            real(fd, data[: bytes(data).index(b"second") + 3], offset)
        raise OSError(errno.EIO, "gone")

    with monkeypatch.context() as patch:
        patch.setattr(system_calls, "write_some", dying)
        with pytest.raises(OSError, match="gone"):
            uqff.edit(path, set={"note": "old" * 30 + "!"})


def test_a_torn_header_is_refused_until_it_is_mended(roomy, monkeypatch):
    tear(roomy, monkeypatch)
    assert list(unpack(roomy)[0]) == ["first", "secnd"]  # valid, and wrong
    for read in (uqff.open, lambda path: uqff.open(path.parent), uqff.safetensors.numpy.load_file):
        with pytest.raises(uqff.UqffError, match="uqff edit"):
            read(roomy)
    assert not uqff.verify(roomy).ok
    uqff.edit(roomy, set={"note": "new"})
    assert unpack(roomy) == (ENTRIES, {"format": "pt", "note": "new"})
    assert os.listdir(roomy.parent) == [roomy.name]


def test_a_journal_is_not_applied_to_another_file(roomy, monkeypatch):
    tear(roomy, monkeypatch)
    other = {"other": ("U8", [9000], bytes(9000))}
    roomy.write_bytes(pack(other))
    assert list(uqff.open(roomy)) == ["other"]
    uqff.edit(roomy, set={"k": "v"})
    assert unpack(roomy) == (other, {"k": "v"})


@pytest.mark.parametrize("name", ["blob", "snapshot"])
def test_a_blob_of_the_hubs_cache_is_never_changed(full, tmp_path, cli, name):
    repository = tmp_path / "models--org--name"
    blob, link = repository / "blobs/5d41", repository / "snapshots/main/m.safetensors"
    for path in (blob, link):
        path.parent.mkdir(parents=True)
    full.rename(blob)
    if name == "snapshot":
        link.symlink_to("../../blobs/5d41")
    before = hashes(repository)
    status, _, err = cli("edit", blob if name == "blob" else link, "--set", "k=v")
    assert (status, "edit a copy" in err, hashes(repository)) == (1, True, before)


def test_a_hard_link_keeps_its_bytes(roomy, tmp_path):
    os.link(roomy, tmp_path / "backup")
    before = roomy.read_bytes()
    assert not uqff.edit(roomy, set={"k": "v"}).in_place
    assert ((tmp_path / "backup").read_bytes(), unpack(roomy)[1]["k"]) == (before, "v")


@pytest.mark.parametrize("suffix", [".safetensors", ".uqff"])
def test_the_name_of_a_sharded_save_stands_for_all_its_shards(tmp_path, suffix):
    arrays = {f"{name}.weight": np.ones((2, 32), "f4") for name in "abc"}
    uqff.save(tmp_path / f"m{suffix}", arrays, max_shard_size=300)
    assert uqff.edit(tmp_path / f"m{suffix}", set={"k": "v"}).changed
    assert [unpack(shard)[1]["k"] for shard in tmp_path.glob(f"*{suffix}")] == ["v"] * 3
