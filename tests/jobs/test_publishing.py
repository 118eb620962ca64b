"""Things change while a job runs. It then publishes either a whole model or nothing."""

import os
import shutil

import numpy as np
import pytest

import uqff
from tests.support import TINY, checkpoint, copy, f32, hashes
from uqff.core import recode
from uqff.formats.safetensors import streaming

STAGING = ".uqff-staging"
UP = "model.layers.0.mlp.up_proj.weight"


def once(action, share=0.5):
    """Return a progress callback that acts when this share of the job is done."""
    pending = [action]
    return lambda done, total: done >= share * total and pending and pending.pop()()


def quantize(source, output, progress, **options):
    options = {"max_shard_size": "200KB", "threads": 1, "progress": progress} | options
    return uqff.quantize(source, output, "q8_0", **options)


def overwrite(path, offset, content):
    """Change a file in place, and set its time back, as `rsync --inplace -t` and `cp -p` do."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def source(tmp_path):
    return copy(TINY, tmp_path / "source") / "model.safetensors"


def assert_refused_as_changed(source, output, change):
    with pytest.raises(uqff.InvalidError, match=r"model\.safetensors.*changed while") as caught:
        quantize(source, output, once(change))
    assert (caught.value.rule, output.exists()) == ("source-stable", False)


@pytest.mark.parametrize("content", [bytes(2), b"\xff" * 1_000_000], ids=["one value", "NaN"])
def test_a_source_that_is_rewritten_with_its_size_and_time_kept(source, tmp_path, content):
    assert_refused_as_changed(source, tmp_path / "out", lambda: overwrite(source, 1000006, content))


def test_a_new_mode_does_not_hide_new_content(source, tmp_path):
    def change():
        overwrite(source, 1_000_000, bytes(500_000))
        source.chmod(0o400)

    assert_refused_as_changed(source, tmp_path / "out", change)


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
def test_a_file_object_that_is_rewritten(source, tmp_path):
    with source.open("rb", buffering=0) as file:
        out = tmp_path / "out"
        assert_refused_as_changed(file, out, lambda: overwrite(source, 1_000_000, bytes(500_000)))


HARMLESS = {
    "mode": lambda path: path.chmod(0o400),
    "link": lambda path: os.link(path, path.with_name("backup")),
    "rename": lambda path: path.rename(path.with_name("moved")),
    "removal": lambda path: path.unlink(),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_a_source_whose_bytes_stay_is_no_error(source, tmp_path, change):
    quantize(source, tmp_path / "out", once(lambda: HARMLESS[change](source)))
    quantize(TINY, tmp_path / "new", None)
    assert hashes(tmp_path / "out") == hashes(tmp_path / "new")


def test_a_source_that_grows_between_the_two_passes_of_fp8(tmp_path, monkeypatch):
    folder = checkpoint(tmp_path / "source", {UP: f32(np.ones((4, 32)))})
    path, real = folder / "model.safetensors", recode.find_peak

    def find_peak(*arguments):
        overwrite(path, path.stat().st_size - 4, np.array(9, "<f4").tobytes())
        return real(*arguments)

    with uqff.open(path, mmap=False) as model:
        monkeypatch.setattr(recode, "find_peak", find_peak)
        with pytest.raises(uqff.InvalidError, match=f"{UP}.*changed while") as caught:
            uqff.encode(model[UP], "fp8")
    assert caught.value.rule == "source-stable"


@pytest.mark.parametrize("name", ["", "m.gguf"])
@pytest.mark.parametrize("share", [0.5, 1])
def test_a_job_whose_output_was_removed_leaves_its_successor_alone(tmp_path, name, share):
    out, left = tmp_path / "out", {}

    def interrupt():
        raise KeyboardInterrupt

    def start_again():
        shutil.rmtree(out)
        with pytest.raises(KeyboardInterrupt):
            quantize(TINY, out / name, once(interrupt, 0.2))
        left.update(hashes(out))

    with pytest.raises(FileNotFoundError, match="removed or replaced"):
        quantize(TINY, out / name, once(start_again, share))
    assert left
    assert hashes(out) == left
    quantize(TINY, out / name, None)
    assert uqff.verify(out / name, original=TINY).findings == ()


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_staged_file_that_is_lost_leaves_the_old_output_whole(tmp_path, harm):
    uqff.quantize(TINY, tmp_path, "q8_0")
    before = hashes(tmp_path)

    def lose():
        harm(max((tmp_path / STAGING).glob("*.part"), key=os.path.getsize))

    with pytest.raises(FileNotFoundError, match="removed or replaced"):
        quantize(TINY, tmp_path, once(lose, 1), force=True)
    assert {name: hashes(tmp_path)[name] for name in before} == before
    quantize(TINY, tmp_path, None, force=True)
    assert uqff.verify(tmp_path, original=TINY).findings == ()


def test_a_writer_whose_folder_was_removed_leaves_its_successor_alone(tmp_path):
    path, first = tmp_path / "out/m.safetensors", uqff.Writer(tmp_path / "out/m.safetensors")
    first.__enter__()
    shutil.rmtree(path.parent)
    with uqff.Writer(path) as second:
        second.add("b", np.ones(2))
        with pytest.raises(FileNotFoundError, match="removed or replaced"):
            first.__exit__(None, None, None)
    assert list(uqff.load(path)) == ["b"]


def test_a_writer_does_not_fill_a_lost_file_with_zeros(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "SMALL_NBYTES", 0)

    def write():
        with uqff.Writer(tmp_path / "m.safetensors") as writer:
            writer.add("a", np.ones(2))
            next(tmp_path.glob(".*/*.part")).unlink()
            writer.add("b", np.ones(2))

    with pytest.raises(FileNotFoundError, match="removed or replaced"):
        write()
    assert os.listdir(tmp_path) == []


ARRIVALS = {
    "weights that would displace ours": (
        lambda out: uqff.convert(TINY, out / "model.safetensors"),
        "would load these weights",
    ),
    "a folder under a file's name": (lambda out: (out / "config.json").mkdir(), "in the way"),
}


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_a_folder_that_can_no_longer_take_the_files_gets_none(tmp_path, arrival):
    arrive, cause = ARRIVALS[arrival]
    with pytest.raises(OSError, match=cause) as caught:
        quantize(TINY, tmp_path, once(lambda: arrive(tmp_path)), force=True)
    assert "to resume" in caught.value.__notes__[0]
    assert len(os.listdir(tmp_path)) == 2
    assert not (tmp_path / STAGING / "commit.json").exists()


def test_a_variant_that_is_removed_meanwhile_does_not_leave_ours_without_a_residual(tmp_path):
    uqff.quantize(TINY, tmp_path, "q4k")

    def clear():
        for path in tmp_path.glob("[!.]*"):
            path.unlink()

    with pytest.raises(OSError, match="its files have changed"):
        quantize(TINY, tmp_path, once(clear))
    quantize(TINY, tmp_path, None)
    assert uqff.verify(tmp_path, original=TINY).findings == ()


def test_an_earlier_gguf_that_arrives_meanwhile_is_replaced_too(tmp_path):
    def arrive():
        for name in ("m.gguf", "notes.txt"):
            (tmp_path / name).write_text("old")

    quantize(TINY, tmp_path / "m.gguf", once(arrive), force=True)
    assert [(tmp_path / name).exists() for name in ("m.gguf", "notes.txt")] == [False, True]


@pytest.mark.filterwarnings("ignore::uqff.errors.UqffWarning")
def test_a_small_edit_to_the_file_behind_a_file_object_is_noticed(tmp_path):
    path = copy(TINY, tmp_path / "source") / "model.safetensors"
    os.utime(path, (1, 1))

    def edit(done, total):
        with path.open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(bytes(2))

    with path.open("rb") as file, pytest.raises(uqff.InvalidError, match="changed"):
        uqff.quantize(file, tmp_path / "out", "q8_0", progress=edit)
