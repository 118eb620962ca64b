"""Single files of `torch.save`: those that torch wrote, and damaged or hostile ones."""

import dataclasses
import io
import re
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import uqff
from tests.pickles import archive, call, mapping, name, number, row, tensor, text
from tests.support import REAL, ROOT, unpack
from uqff import limits
from uqff.formats.pytorch import strides
from uqff.opening.models import open_model
from uqff.storage.source import MemorySource

SAVED = REAL / "torch-2.13/saved"
VALUES = np.arange(6, dtype="<f4")
STORAGE = {"data/0": VALUES.tobytes()}
W = tensor((2, 3))
MODEL = mapping({"w": W})


def read(content):
    """The tensors of a file, and what is skipped in it."""
    with pytest.warns(uqff.UqffWarning, match="skipped"), open_model(content) as model:
        return {key: uqff.Tensor(view).numpy() for key, view in model.views.items()}, model.dropped


def refusal(content):
    with pytest.raises(uqff.UqffError) as caught:
        uqff.open(content)
    assert caught.value.file == "<bytes>"
    assert caught.value.rule in [finding.rule for finding in uqff.verify(content).findings]
    return caught.value


@pytest.mark.parametrize("file", ["variety.pt", "variety-big-endian.pt"])
def test_every_dtype_and_layout_converts_to_what_torch_loads(tmp_path, file):
    output = tmp_path / "out.safetensors"
    uqff.convert(SAVED / file, output, "safetensors")
    assert unpack(output)[0] == unpack(SAVED / "variety.safetensors")[0]
    with uqff.open(output) as model:
        assert [key for key, t in model.items() if t.offset % t.numpy().dtype.alignment] == []
    with uqff.open(SAVED / file) as model:
        assert model.format == "pytorch"
        expected = unpack(SAVED / "variety.safetensors")[0]["permuted"]
        whole = np.frombuffer(expected[2], "<f2").reshape(expected[1])
        np.testing.assert_equal(model["permuted"][1:3, 1, ::2], whole[1:3, 1, ::2])


def test_a_training_checkpoint_gives_its_state_dict_and_lists_the_rest(tmp_path):
    output = tmp_path / "out.safetensors"
    with pytest.warns(uqff.UqffWarning, match="'epoch', 'args', 'optimizer' .outside the state"):
        result = uqff.convert(SAVED / "training.pt", output, "safetensors")
    assert unpack(output)[0] == unpack(SAVED / "training.safetensors")[0]
    assert [each.name for each in result.dropped] == ["args", "epoch", "optimizer"]
    assert [f.rule for f in uqff.verify(SAVED / "training.pt").findings] == ["pytorch-skipped"]


@given(st.data())
def test_any_strides_give_what_numpy_does_in_any_range(data):
    axes = data.draw(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 12)), max_size=4))
    shape, steps = [length for length, _ in axes], [step for _, step in axes]
    values = np.arange(200, dtype="<f4")
    expected = np.ndarray(shape, "<f4", values, 12, [4 * step for step in steps]).flatten()
    content = archive(tensor(shape, steps, 3, count=200), {"data/0": values.tobytes()})
    start = data.draw(st.integers(0, expected.size - 1))
    stop = data.draw(st.integers(start, expected.size))
    with pytest.MonkeyPatch.context() as patch, open_model(content) as model:
        patch.setattr(strides, "_MAX_READ", data.draw(st.integers(1, 60)))
        view = model.views["tensor"]
        assert view.read_values(start, stop, view.dtype).tobytes() == expected[start:stop].tobytes()
        assert (
            struct.unpack_from("<f", content, view.locate_value(start).offset)[0] == expected[start]
        )


def test_a_column_of_a_wide_matrix_is_read_without_the_rest(monkeypatch):
    values = np.arange(8 * 50_000, dtype="<f4")
    content = archive(tensor((8,), (50_000,), 7, count=values.size), {"data/0": values.tobytes()})
    with uqff.open(content) as model:
        sizes, view = [], MemorySource.view
        monkeypatch.setattr(MemorySource, "view", lambda *a: sizes.append(a[2]) or view(*a))
        np.testing.assert_equal(model["tensor"].numpy(), values[7::50_000])
    assert sum(sizes) == 32


@pytest.mark.parametrize(
    ("value", "names", "skipped"),
    [
        (mapping({"state_dict": mapping({"module": MODEL, "n": b"N"})}), "w", "state_dict.n"),
        (mapping({"params": mapping({"lr": number(1)}), "model": MODEL}), "w", "params"),
        (mapping({"model": MODEL, "net": MODEL, "n": b"N"}), "model.w net.w", "n"),
        (mapping({"a": row(W, b"]" + W + b"a"), "log": mapping({"x": b"N"})}), "a.0 a.1.0", "log"),
        (b"}(" + number(7) + W + row() + W + text("n") + b"Nu", "#1 7", "n"),
        (b"}q\0(" + text("w") + W + text("self") + b"h\0u", "w", "self"),
        (mapping({"w": W, "changed": W + b"Nb"}), "w", "changed"),
        (mapping({"w": W, "wide": tensor((1,), kind="ComplexDouble")}), "w", "wide"),
    ],
    ids=["nested", "settings", "two models", "lists", "odd keys", "cycle", "state", "dtype"],
)
def test_names_follow_the_nesting(value, names, skipped):
    tensors, dropped = read(archive(value, STORAGE))
    np.testing.assert_equal(tensors, dict.fromkeys(names.split(), VALUES.reshape(2, 3)))
    assert list(dropped) == [skipped]


_MARKER = """
import pathlib
pathlib.Path("imported").touch()
def mark(*_):
    pathlib.Path("called").touch()
class Mark:
    def __new__(cls, *_):
        mark()
        return object.__new__(cls)
"""
_READER = """
import sys, warnings
sys.modules["torch"] = None
warnings.simplefilter("ignore")
import uqff
assert list(uqff.load("model.pt")) == ["w"]
uqff.verify("model.pt"), uqff.inspect("model.pt"), uqff.diff("model.pt", "model.pt")
print(*(each.name for each in uqff.convert("model.pt", "out", "safetensors").dropped))
assert "marker" not in sys.modules
"""


def test_nothing_that_a_pickle_names_is_imported_or_called(tmp_path):
    (tmp_path / "marker.py").write_text(_MARKER)
    from_type = "torch._tensor._rebuild_from_type_v2"
    others = {
        "builtin": call("os.mkdir", text("made")),
        "call": call("marker.mark"),
        "computed": text("marker") + text("mark") + b"\x93)R",
        "inner": call(from_type, name("marker.mark"), name("torch.Tensor"), row(), b"}"),
        "name": name("marker.mark"),
        "new": name("marker.Mark") + b")\x81}b",
        "new_ex": name("marker.Mark") + b")}\x92",
    }
    (tmp_path / "model.pt").write_bytes(archive(mapping({"w": W} | others), STORAGE))

    def run(script):
        code = f"import sys; sys.path[:0] = ['.', {str(ROOT)!r}]\n{script}"
        done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        marks = [mark for mark in ("imported", "called", "made") if (tmp_path / mark).exists()]
        return done.stdout.decode().split(), marks

    assert run(_READER) == (list(others), [])
    # The markers do work: Python's own reader leaves all three.
    control = mapping({key: value for key, value in others.items() if key != "inner"}) + b"."
    assert run(f"import pickle; pickle.loads({control!r})")[1] == ["imported", "called", "made"]


def _double(times):
    """A tuple that holds the one before twice, and so unfolds into 2**times of the first."""
    return b"q\0" + b"h\0\x86q\0" * times


@pytest.mark.parametrize(
    "value",
    [
        mapping({"model": mapping({"w": W}), "deep": b")" + b"\x85" * 50_000}),
        mapping({"w": W, "wide": b"N" + _double(60)}),
        mapping({"w": W, "object": call("a.b", b"N" + _double(5000))}),
        b"}(" + text("w") + W + b"N" + _double(5000) + b"Nu",
        mapping({"w": W, "far": b"Nr\xff\xff\xff\xff"}),
        mapping({"w": W, "set": b"\x8f(N" + _double(5000) + b"\x90"}),
        mapping({"w": W, "losses": b"](" + b"K\1" * 300_000 + b"e"}),
    ],
    ids=["nesting", "memo", "argument", "key", "memo index", "set", "long list"],
)
def test_a_bomb_beside_the_tensors_is_never_unfolded(value):
    tensors, dropped = read(archive(value, STORAGE))
    assert list(tensors) == ["w"]
    assert len(dropped) < 100


def _case(rule, cause, value, members=STORAGE):
    return pytest.param(archive(value, members), rule, cause, id=f"{rule} {cause}")


@pytest.mark.parametrize(
    ("content", "rule", "cause"),
    [
        _case("limit-nesting", "65", W + b"\x85" * 65),
        _case("limit-nesting", "depth", b"}q\0(" + text("w") + W + text("model") + b"h\0u"),
        _case("limit-pickle", "multiple", tensor((1 << 20, 1 << 20), (0, 0), count=6)),
        _case("limit-pickle", "names", mapping({"k" * 60_000: row(W + b"q\0", b"h\0" * 600)})),
        _case("limit-elements", "product", tensor((1 << 40, 1 << 40), (0, 0), count=6)),
        _case("limit-rank", "33", tensor((1,) * 33, count=6)),
        _case("limit-name", "65,536", mapping({"k" * 65_536: W})),
        _case("entry-size", "has 24 bytes", tensor((2, 3), count=1 << 60)),
        _case("entry-size", "4 bytes past", tensor((2, 3), offset=1)),
        _case("entry-size", "8 bytes past", tensor((2, 3), (3, 2))),
        _case("pytorch-pickle", "strides", tensor((2, 3), (-3, 1), offset=3)),
        _case("pytorch-pickle", "offset", tensor((2, 3), offset=1 << 100)),
        _case("pytorch-pickle", "one stride", tensor((2, 3), (1,))),
        _case("pytorch-pickle", "0 arguments", call("torch._utils._rebuild_tensor_v2")),
        _case("pytorch-pickle", "no storage", call("torch._utils._rebuild_tensor", b"NNNN")),
        _case("pytorch-pickle", "remain", b"\x8e" + struct.pack("<Q", 1 << 60)),
        _case("pytorch-pickle", "not made", b"h\5"),
        _case("pytorch-pickle", "INST", b"(ia\nb\n"),
        _case("pytorch-pickle", "surrogate", mapping({"\ud800": W})),
        _case("names-unique", "two", mapping({"a.b": W, "a": mapping({"b": W})})),
        _case("pytorch-archive", "lacks 'data/0'", W, {}),
        _case("pytorch-archive", "byte order", W, STORAGE | {"byteorder": b"middle"}),
        _case("format-known", "TorchScript", W, STORAGE | {"constants.pkl": b""}),
        _case("format-known", "LlamaModel.*state_dict", name("a.LlamaModel") + b")\x81}b"),
        pytest.param(archive(W, STORAGE)[:-30], "pytorch-archive", "cut short", id="cut"),
        pytest.param(archive(W, STORAGE) * 2, "format-known", "distcp", id="two archives"),
        pytest.param(
            archive(W, STORAGE, zipfile.ZIP_DEFLATED), "format-known", "compressed", id="deflated"
        ),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(content, rule, cause):
    error = refusal(content)
    assert error.rule == rule
    assert re.search(cause, error.message)


@pytest.mark.parametrize(
    ("limit", "needed"),
    [("PICKLE_ENTRIES", 3), ("PICKLE_INSTRUCTIONS", 33), ("ZIP_DIRECTORY_NBYTES", 122)],
)
def test_a_limit_takes_its_maximum_and_no_more(monkeypatch, limit, needed):
    content, cap = archive(row(W + b"q\0", b"h\0" * 2), STORAGE), getattr(limits, limit)
    monkeypatch.setattr(limits, limit, dataclasses.replace(cap, maximum=needed))
    assert len(uqff.load(content)) == 3
    monkeypatch.setattr(limits, limit, dataclasses.replace(cap, maximum=needed - 1))
    assert refusal(content).rule == "limit-pickle"


def test_a_member_cannot_claim_more_than_the_file_holds():
    content = bytearray(archive(tensor((1 << 28,)), STORAGE))
    struct.pack_into("<II", content, content.rindex(b"PK\1\2") + 20, 1 << 30, 1 << 30)
    assert refusal(content).rule == "pytorch-archive"


def test_zip64_is_read(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 8)
        content = archive(W, STORAGE)
    assert b"PK\6\6" in content
    np.testing.assert_equal(uqff.load(content), {"tensor": VALUES.reshape(2, 3)})


def test_a_changed_pickle_is_noticed():
    content = archive(mapping({"weight": W}), STORAGE).replace(b"weight", b"weighs")
    assert [(f.rule, f.severity) for f in uqff.verify(content).findings] == [
        ("pytorch-checksum", "error")
    ]


def test_a_failed_read_is_not_blamed_on_the_file():
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell() > 100:
                raise ConnectionError("down")
            return super().read(size)

    with pytest.raises(ConnectionError):
        uqff.open(Failing(archive(W, STORAGE)))
