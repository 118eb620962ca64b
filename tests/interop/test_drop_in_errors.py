"""An `except` clause that was written for safetensors catches the drop-in's errors too."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import uqff.safetensors
from tests.peers import need
from tests.support import f32, pack

pytestmark = pytest.mark.peer

MISTAKES = {
    "unknown device": lambda s: s.safe_open("file", "pt", "gpu"),
    "device without a number": lambda s: s.safe_open("file", "pt", "cuda:x"),
    "negative device": lambda s: s.safe_open("file", "pt", -1),
    "dtype as device": lambda s: s.torch.load_file("file", need("torch").float16),
    "device without values": lambda s: s.torch.load_file("file", "meta"),
    "device for numpy": lambda s: s.safe_open("file", "np", 0),
    "no framework": lambda s: s.safe_open("file", None),
    "no backend": lambda s: s.safe_open("file", "np", backend=None),
    "file as folder": lambda s: s.safe_open("file/inner", "np"),
    "number as name": lambda s: s.safe_open("file", "np").get_tensor(3),
    "index past the end": lambda s: s.safe_open("file", "np").get_slice("a")[5],
    "too many indexes": lambda s: s.safe_open("file", "np").get_slice("a")[0, 0],
    "step of 0": lambda s: s.safe_open("file", "np").get_slice("a")[::0],
    "torch index past the end": lambda s: s.safe_open("file", "pt").get_slice("a")[5],
    "list for numpy": lambda s: s.numpy.save({"a": [1, 2]}),
    "number for numpy": lambda s: s.numpy.save_file({"a": 1.0}, "out"),
    "tensor for numpy": lambda s: s.numpy.save({"a": need("torch").ones(2)}),
    "no dict": lambda s: s.numpy.save([np.ones(2)]),
    "strings": lambda s: s.numpy.save({"a": np.array(["x"])}),
    "list for torch": lambda s: s.torch.save({"a": [1, 2]}),
    "array for torch": lambda s: s.torch.save_file({"a": np.ones(2)}, "out"),
    "None for torch": lambda s: s.torch.save({"a": None}),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_what_safetensors_raises(mistake, tmp_path, monkeypatch):
    need("torch")
    package = need("safetensors")
    modules = {name: importlib.import_module(f"safetensors.{name}") for name in ("numpy", "torch")}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_bytes(pack({"a": f32([1, 2])}))
    with pytest.raises(Exception, match=r".") as theirs:
        MISTAKES[mistake](SimpleNamespace(safe_open=package.safe_open, **modules))
    is_own_class = theirs.type is package.SafetensorError
    with pytest.raises(uqff.safetensors.SafetensorError if is_own_class else theirs.type):
        MISTAKES[mistake](uqff.safetensors)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_the_version_is_of_the_series_that_it_is_compared_with():
    theirs = need("safetensors").__version__
    assert uqff.safetensors.__version__.split(".")[:2] == theirs.split(".")[:2]
