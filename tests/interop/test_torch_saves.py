"""What torch and transformers save as pickles, we read as `torch.load` does."""

import json
import shutil
import zipfile

import numpy as np
import pytest

import uqff
from tests.interop import mistral_rs
from tests.interop.server import serving
from tests.interop.torch_saves import describe, make_variety, save_big_endian
from tests.peers import need, smollm2
from tests.support import TINY, copy, weights

pytestmark = pytest.mark.peer


def describe_all(tensors):
    return {name: describe(tensor) for name, tensor in tensors.items()}


def load(source):
    return describe_all(uqff.load(source, framework="torch"))


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_every_dtype_and_layout_in_every_protocol(tmp_path, protocol):
    torch, path = need("torch"), tmp_path / "a.pt"
    torch.save(make_variety(), path, pickle_protocol=protocol)
    assert load(path) == describe_all(torch.load(path, weights_only=False))


def test_a_big_endian_save(tmp_path):
    torch, path = need("torch"), tmp_path / "a.pt"
    save_big_endian(make_variety(), path)
    found, theirs = load(path), describe_all(torch.load(path, weights_only=False))
    assert found == describe_all(make_variety())
    # torch itself forgets to swap the dtypes that have no class of storage.
    assert {found[name][0] for name in found if found[name] != theirs[name]} <= {
        torch.uint16,
        torch.uint32,
        torch.uint64,
    }


def test_large_strided_tensors_are_right_across_units_of_work(tmp_path):
    torch, path = need("torch"), tmp_path / "a.pt"
    wide = torch.randn(300, 20_000).bfloat16()
    cube = wide.view(30, 10, 20_000)
    views = [wide.t(), wide[:, 5:9001], wide[:, ::3], wide[1:, 7:].t(), cube.permute(2, 0, 1)]
    torch.save(views, path)
    assert load(path) == describe_all({str(n): view for n, view in enumerate(torch.load(path))})


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor", "ignore:TypedStorage")
def test_tensors_that_are_more_than_their_bytes_are_skipped(tmp_path):
    torch, path = need("torch"), tmp_path / "a.pt"
    plain, wave = torch.ones(2, 2), torch.ones(2, dtype=torch.complex64)
    others = {
        "conjugated": wave.conj(),
        "complex128": wave.to(torch.complex128),
        "meta": plain.to("meta"),
        "negated": plain._neg_view(),
        "numpy": np.ones(2),
        "quantized": torch.quantize_per_tensor(plain, 0.5, 0, torch.qint8),
        "sparse": plain.to_sparse(),
    }
    torch.save({"plain": plain} | others, path)
    with pytest.warns(uqff.UqffWarning, match="skipped"):
        result = uqff.convert(path, tmp_path / "a.safetensors", "safetensors")
    assert {each.name for each in result.dropped} == others.keys()
    assert load(tmp_path / "a.safetensors") == describe_all({"plain": plain})


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_other_forms_are_refused_by_name(tmp_path):
    torch, path = need("torch"), tmp_path / "a.pt"
    module = torch.nn.Linear(2, 2)
    legacy = {"_use_new_zipfile_serialization": False}
    for cause, save in (
        ("legacy", lambda: torch.save(module.state_dict(), path, **legacy)),
        ("legacy", lambda: torch.save(module.state_dict(), path, pickle_protocol=4, **legacy)),
        ("linear.Linear.*state_dict", lambda: torch.save(module, path)),
        ("TorchScript", lambda: torch.jit.trace(module, torch.ones(2)).save(path)),
    ):
        save()
        with pytest.raises(uqff.UnsupportedError, match=cause):
            uqff.open(path)


def test_more_storages_than_a_plain_zip_holds(tmp_path):
    torch, path = need("torch"), tmp_path / "a.pt"
    torch.save(
        {"model": {"w": torch.ones(2)}, "rest": [torch.zeros(1) for _ in range(66_000)]}, path
    )
    assert len(zipfile.ZipFile(path).namelist()) > 0xFFFF
    with pytest.warns(uqff.UqffWarning, match="'rest'"):
        assert load(path) == describe_all({"w": torch.ones(2)})


def test_shards_of_huggingface_hub_on_a_web_server(tmp_path, monkeypatch):
    need("requests")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    folder = copy(TINY, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    tensors = need("safetensors.torch").load_file(TINY / "model.safetensors")
    save = need("huggingface_hub").save_torch_state_dict
    save(
        {k: v.clone() for k, v in tensors.items()},
        folder,
        max_shard_size="600KB",
        safe_serialization=False,
    )
    index = json.loads((folder / "pytorch_model.bin.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    with serving() as server:
        url = server.add("/m", folder)
        assert uqff.inspect(url).format == "pytorch"
        assert server.sent < 0.15 * index["metadata"]["total_size"]
        np.testing.assert_equal(uqff.load(url, dtype="f32"), weights())


def test_smollm2_from_torch_save_says_paris(tmp_path):
    torch, source = need("torch"), tmp_path / "source"
    shutil.copytree(smollm2(), source, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    model = need("transformers").AutoModelForCausalLM.from_pretrained(smollm2())
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    shares = {share.name: share.parameters for share in uqff.inspect(source).components}
    assert (shares["embedding"], shares["head"]) == (model.lm_head.weight.numel(), 0)
    result = uqff.quantize(source, tmp_path / "out", "q8_0", strict=True)
    assert [each.name for each in result.dropped] == ["lm_head.weight"]
    runner = mistral_rs.load(tmp_path / "out")
    assert "Paris" in mistral_rs.complete(runner, "The capital of France is")
