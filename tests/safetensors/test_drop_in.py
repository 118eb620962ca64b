"""The drop-in for the `safetensors` package, checked against bytes that are packed by hand."""

import errno
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from tests.support import f32, pack, unpack
from uqff.safetensors import SafetensorError, safe_open
from uqff.safetensors.numpy import load, load_file, save, save_file

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "any name"
    path.write_bytes(
        pack({"z": ("U8", [1], b"\7"), "grid": f32(GRID), "none": f32(GRID[:0])}, {"k": "v"})
    )
    return path


def test_the_bytes_are_the_references():
    header = (
        '{"__metadata__":{"a":"é","b":"/"},"y":{"dtype":"I16","shape":[],"data_offsets":[0,2]},'
        '"x":{"dtype":"U8","shape":[1],"data_offsets":[2,3]}}     '
    ).encode()
    found = save({"x": np.array([7], np.uint8), "y": np.array(258, np.int16)}, {"b": "/", "a": "é"})
    assert found == len(header).to_bytes(8, "little") + header + b"\2\1\7"
    assert load(save({}, {})) == {}


@pytest.mark.parametrize(
    "array",
    [
        GRID.T,
        GRID[::-1, :, ::2],
        np.broadcast_to(GRID[0, 0], (5, 4)),
        GRID.astype(">f4"),
        GRID.astype(">f4").T[1],
    ],
)
def test_any_strides_and_byte_order_keep_their_values(array, path):
    save_file({"a": array}, path)
    assert unpack(path)[0] == {
        "a": ("F32", list(array.shape), np.array(array.tolist(), "<f4").tobytes())
    }
    assert save({"a": array}) == path.read_bytes()


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"]
)
def test_narrow_floats_load(name):
    found = load(save({"a": np.array([[0.5, 1], [2, 4]]).astype(getattr(ml_dtypes, name)).T}))["a"]
    assert (found.dtype.name, found.tolist()) == (name, [[0.5, 2], [1, 4]])


@pytest.mark.parametrize("backend", ["mmap", "pread"])
def test_safe_open(backend, path):
    with safe_open(path, framework="np", device="cpu", backend=backend) as file:
        assert (file.keys(), file.offset_keys()) == (["grid", "none", "z"], ["z", "grid", "none"])
        assert (file.metadata(), list(file.get_tensors())) == ({"k": "v"}, ["z", "grid", "none"])
        grid, part = file.get_tensor("grid"), file.get_slice("grid")
        assert file.get_slice("none")[:].shape == (0, 3, 4)
        with pytest.raises(SafetensorError, match="'absent'"):
            file.get_tensor("absent")
    assert (grid.flags.writeable, grid.flags.aligned) == (True, True)
    assert (part.get_shape(), part.get_dtype()) == ([2, 3, 4], "F32")
    s = np.s_
    for index in (
        s[-1],
        s[:, -2:],
        s[::-1, ..., ::-2],
        s[5:9],
        s[1:0],
        s[None, 1],
        s[[1, 0], 1],
        s[1, 2, 3],
        (),
    ):
        np.testing.assert_array_equal(part[index], GRID[index], strict=True)
    with pytest.raises(IndexError):
        part[2]
    with pytest.raises(SafetensorError, match="closed"):
        file.keys()


def test_errors(path):
    for arguments, options in ((("jax",), {}), (("np", "cuda"), {}), (("np",), {"backend": "x"})):
        with pytest.raises(SafetensorError):
            safe_open(path, *arguments, **options)
    with pytest.raises(FileNotFoundError):
        load_file(path.with_name("absent"))
    with pytest.raises(SafetensorError, match="no such folder") as failed:
        save_file({}, path.with_name("absent") / "m")
    assert (isinstance(failed.value, OSError), failed.value.errno) == (True, errno.ENOENT)
    assert str(pickle.loads(pickle.dumps(failed.value))) == str(failed.value)
    with pytest.raises(TypeError):
        save({}, {"step": 1})
    with pytest.raises(ValueError, match="__metadata__"):
        save({"__metadata__": GRID})
    with pytest.raises(SafetensorError, match="cut short") as caught:
        load(path.read_bytes()[:-1])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.rule, str(copy)) == ("data-in-bounds", str(caught.value))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes")
def test_saving_over_an_open_file_keeps_its_mode_and_its_arrays(path):
    path.chmod(0o604)
    with safe_open(path, "numpy") as file:
        save_file({"other": GRID + 1}, path)
        np.testing.assert_array_equal(file.get_tensor("grid"), GRID)
    assert (list(load_file(path)), path.stat().st_mode & 0o777) == (["other"], 0o604)


def test_large_tensors_load_and_writers_take_turns(path):
    tensors = {f"t{number}": np.full(300_000, number, np.float32) for number in range(3)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: save_file(tensors, path), range(4)))
    assert os.listdir(path.parent) == [path.name]
    np.testing.assert_equal(load_file(path), tensors)


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
def test_a_file_system_without_locks_or_modes_is_written_to(path, monkeypatch):
    def failing(code):
        def call(*_, **__):
            raise OSError(code, os.strerror(code))

        return call

    monkeypatch.setattr("fcntl.flock", failing(errno.EINVAL))
    monkeypatch.setattr("os.chmod", failing(errno.ENOSYS))
    monkeypatch.setattr("time.sleep", failing(errno.ETIMEDOUT))  # there is nobody to wait for
    save_file({"a": GRID}, path)
    assert unpack(path)[0] == {"a": ("F32", [2, 3, 4], GRID.astype("<f4").tobytes())}
