"""Against the `safetensors` package, and transformers."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import uqff
from tests.formats.safetensors.headers import ACCEPTED, REFUSED, REFUSED_BY_US_ONLY
from tests.peers import need, smollm2
from uqff.formats.safetensors import streaming
from uqff.quant.dtypes import DTYPES
from uqff.safetensors import numpy as ours
from uqff.safetensors import safe_open
from uqff.safetensors import torch as ours_torch

pytestmark = pytest.mark.peer

WHOLE_BYTES = [dtype for dtype in DTYPES.values() if dtype.bits >= 8]


@st.composite
def arrays(draw):
    dtype, shape = (
        draw(st.sampled_from(WHOLE_BYTES)).numpy,
        draw(st.lists(st.integers(0, 4), max_size=3)),
    )
    nbytes = int(np.prod(shape)) * dtype.itemsize
    return np.frombuffer(draw(st.binary(min_size=nbytes, max_size=nbytes)), dtype).reshape(shape)


TENSORS = st.dictionaries(st.text(max_size=6), arrays(), min_size=1, max_size=8)
METADATA = st.none() | st.dictionaries(
    st.text(max_size=4), st.text(), max_size=1
)  # theirs has no order for more


def described(tensors):
    return {
        name: (array.dtype.name, array.shape, array.tobytes()) for name, array in tensors.items()
    }


def read_by_them(content):
    entries = need("safetensors").deserialize(content)
    return {
        n: (DTYPES[e["dtype"].lower()].array_name, tuple(e["shape"]), bytes(e["data"]))
        for n, e in entries
    }


@given(TENSORS, METADATA)
def test_save_file_gives_their_bytes_and_we_read_them(tmp_path, tensors, metadata):
    need("safetensors.numpy").save_file(tensors, tmp_path / "theirs", metadata)
    ours.save_file(tensors, tmp_path / "ours", metadata)
    assert (
        (tmp_path / "ours").read_bytes()
        == ours.save(tensors, metadata)
        == (tmp_path / "theirs").read_bytes()
    )
    assert described(ours.load_file(tmp_path / "theirs")) == described(tensors)
    assert described(uqff.load(tmp_path / "theirs")) == described(tensors)
    with (
        need("safetensors").safe_open(tmp_path / "ours", "np") as a,
        safe_open(tmp_path / "ours", "np") as b,
    ):
        assert (a.keys(), a.metadata()) == (b.keys(), b.metadata())


@settings(max_examples=40)
@given(TENSORS, st.none() | st.integers(1, 200))
def test_they_read_what_we_stream_convert_and_edit(tmp_path_factory, monkeypatch, tensors, limit):
    monkeypatch.setattr(streaming, "SMALL_NBYTES", 8)
    monkeypatch.setattr(streaming, "WAITING_NBYTES", 16)
    folder = tmp_path_factory.mktemp("streamed")
    with uqff.Writer(folder / "m.safetensors", max_shard_size=limit) as writer:
        for name, array in tensors.items():
            writer.add(name, array)
    found = [read_by_them(path.read_bytes()) for path in folder.glob("*.safetensors")]
    assert functools.reduce(dict.__or__, found) == described(tensors)
    uqff.convert(folder, folder / "merged.safetensors")
    uqff.edit(folder / "merged.safetensors", set={"k": "v"})
    assert read_by_them((folder / "merged.safetensors").read_bytes()) == described(tensors)


@pytest.mark.parametrize("case", [*ACCEPTED, *REFUSED_BY_US_ONLY])
def test_they_accept(case):
    assert isinstance(
        need("safetensors").deserialize(ACCEPTED.get(case) or REFUSED_BY_US_ONLY[case][0]), list
    )


@pytest.mark.parametrize("case", REFUSED)
def test_they_refuse(case):
    with pytest.raises(need("safetensors").SafetensorError):
        need("safetensors").deserialize(REFUSED[case][0])


def raw(tensor):
    flat = tensor.contiguous().reshape(-1)
    return (
        tensor.dtype,
        tensor.shape,
        flat.view(need("torch").uint8).tolist() if flat.numel() else [],
    )


def test_torch_tensors_of_every_dtype(tmp_path):
    torch, theirs, path = need("torch"), need("safetensors.torch"), tmp_path / "m"
    names = [dtype.array_name for dtype in WHOLE_BYTES if dtype.name != "bool"] + [
        "float4_e2m1fn_x2"
    ]
    if torch.__version__ < "2.8":  # It lacks the newest of the narrow floats.
        names = [name for name in names if hasattr(torch, name)]
    tensors = {
        name: torch.arange(96, dtype=torch.uint8).reshape(4, 24).view(getattr(torch, name))
        for name in names
    }
    tensors |= {
        "bool": torch.tensor([True, False]),
        "scalar": torch.tensor(1.5),
        "empty": torch.ones(0, 3),
    }
    ours_torch.save_file(tensors, path, {"format": "pt"})
    assert (
        path.read_bytes()
        == theirs.save(tensors, {"format": "pt"})
        == ours_torch.save(tensors, {"format": "pt"})
    )
    for found in (ours_torch.load_file(path), ours_torch.load(path.read_bytes())):
        assert {name: raw(t) for name, t in found.items()} == {
            name: raw(t) for name, t in tensors.items()
        }
    with safe_open(path, "pt") as file:
        for name in ("bfloat16", "int64"):
            for index in (
                np.s_[1:3],
                np.s_[-1, 2],
                np.s_[..., None, ::2],
                [2, 0],
                torch.tensor([1, 1]),
                np.s_[9:],
            ):
                assert raw(file.get_slice(name)[index]) == raw(tensors[name][index])
        assert raw(file.get_slice(names[-1])[1:, :2])[:2] == (getattr(torch, names[-1]), (3, 2))
    grid = tensors["bfloat16"]
    views = {
        "t": grid.T,
        "step": grid[:, ::2],
        "wide": grid[0].expand(3, -1),
        "grad": torch.ones(2).requires_grad_(),
    }
    assert ours_torch.save(views) == theirs.save(
        {name: t.detach().contiguous().clone() for name, t in views.items()}
    )


def test_models_with_tied_weights(tmp_path):
    torch, theirs = need("torch"), need("safetensors.torch")

    def tied():
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5))
        model[1].weight = model[0].weight
        return model

    model, fresh = tied(), tied()
    theirs.save_model(model, str(tmp_path / "theirs"))
    ours_torch.save_model(model, tmp_path / "ours")
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    assert ours_torch.load_model(fresh, tmp_path / "ours") == (set(), [])
    assert torch.equal(fresh[1].weight, model[0].weight)
    other = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    assert ours_torch.load_model(other, tmp_path / "ours", False) == theirs.load_model(
        other, tmp_path / "ours", False
    )
    with pytest.raises(RuntimeError, match=r"Missing.*1\.weight.*Unexpected.*1\.bias"):
        ours_torch.load_model(other, tmp_path / "ours")


def test_transformers_loads_our_shards_of_a_real_model(tmp_path):
    torch, transformers = need("torch"), need("transformers")

    def logits(folder):
        with torch.no_grad():
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            return model(torch.tensor([[1, 504, 3575, 282, 4649, 314]])).logits

    expected = logits(smollm2())
    uqff.convert(smollm2(), tmp_path, "safetensors", max_shard_size="100MB")
    assert len(list(tmp_path.glob("model-*-of-00003.safetensors"))) == 3
    assert torch.equal(logits(tmp_path), expected)
    with (
        uqff.open(smollm2()) as model,
        uqff.Writer(tmp_path / "model.safetensors", max_shard_size="70MB") as writer,
    ):
        for name, tensor in model.items():
            writer.add(name, tensor)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 3
    assert torch.equal(logits(tmp_path), expected)
