"""Checkpoints of MLX that are packed by hand. `tests/interop/test_mlx.py` has MLX's own."""

import json

import numpy as np
import pytest

import uqff
from tests.support import TINY, checkpoint, f32, pack, unpack, weights

KEY = "model.layers.0.self_attn.q_proj"


def pack_layer(key, shape, bits=4, group=32):
    """Return the entries of a layer of random codes, and the values that they stand for."""
    rng, (rows, columns) = np.random.default_rng([*shape, len(key)]), shape
    codes = rng.integers(0, 2**bits, shape, np.uint8)
    scales = rng.integers(1, 9, (rows, columns // group)) / 1024
    biases = -scales * rng.integers(0, 2**bits, scales.shape)
    bit_stream = np.unpackbits(codes[..., None], -1, count=bits, bitorder="little")
    words = np.packbits(bit_stream, bitorder="little").tobytes()
    entries = {
        f"{key}.weight": ("U32", (rows, columns * bits // 32), words),
        f"{key}.scales": f32(scales),
        f"{key}.biases": f32(biases),
    }
    return entries, codes * scales.repeat(group, 1) + biases.repeat(group, 1)


def pack_llama(folder, bits=4, settings=(), more=(), **config):
    """tiny-llama with packed projections, and the values of all its tensors."""
    entries, values = unpack(TINY / "model.safetensors")[0], weights()
    for name in [name for name in values if name.endswith("_proj.weight")]:
        layer, values[name] = pack_layer(name[:-7], entries[name][1], bits)
        entries |= layer
    entries = {name: entry for name, entry in (entries | dict(more)).items() if entry}
    settings = {"group_size": 32, "bits": bits, **dict(settings)}
    checkpoint(folder, entries, quantization=settings, **config)
    (folder / "model.safetensors").write_bytes(pack(entries, {"format": "mlx"}))
    index = {"metadata": {}, "weight_map": dict.fromkeys(entries, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder, values


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_a_model_opens_inspects_verifies_and_decodes(bits, tmp_path):
    source, values = pack_llama(tmp_path / "source", bits)
    assert uqff.load(source).keys() == unpack(source / "model.safetensors")[0].keys()
    summary = uqff.inspect(source)
    assert summary.parameters == sum(array.size for array in values.values())
    assert f"afq{bits}" in {share.name for share in summary.types}
    assert {finding.rule for finding in uqff.verify(source).findings} <= {"payload-aligned"}
    uqff.convert(source, tmp_path / "back", "safetensors", dtype="f32")
    for found in (uqff.load(source, dtype="f32"), weights(tmp_path / "back")):
        assert found.keys() == values.keys()
        assert all(np.array_equal(found[name], values[name]) for name in values)
    assert "quantization" not in (tmp_path / "back/config.json").read_text()
    assert unpack(tmp_path / "back/model.safetensors")[1]["format"] == "pt"


def test_layers_go_to_uqff_and_back_with_their_bytes(tmp_path):
    layer, _ = pack_layer(KEY, weights()[f"{KEY}.weight"].shape, 8, 64)
    own = {KEY: {"bits": 8, "group_size": 64}}
    source, _ = pack_llama(tmp_path / "source", settings=own, more=layer)
    uqff.convert(source, tmp_path / "export", "uqff")
    uqff.convert(tmp_path / "export", tmp_path / "back", "mlx")
    before, after = (unpack(tmp_path / f"{name}/model.safetensors") for name in ("source", "back"))
    assert all(after[0][name] == entry for name, entry in before[0].items() if "_proj" in name)
    assert json.loads((tmp_path / "back/config.json").read_text())["quantization"] == {
        "group_size": 32,
        "bits": 4,
        "mode": "affine",
        KEY: {"group_size": 64, "bits": 8, "mode": "affine"},
    }


def test_without_a_dtype_the_tensors_are_copied_and_the_job_says_so(cli, tmp_path):
    source, _ = pack_llama(tmp_path / "source")
    status, _, err = cli("convert", source, "--to", "safetensors", "-o", tmp_path / "copy")
    assert (status, "stay in the form of MLX" in err) == (0, True)
    assert unpack(tmp_path / "copy/model.safetensors")[0] == unpack(source / "model.safetensors")[0]


def test_five_bits_need_a_fallback_and_requantizing_warns(tmp_path):
    source, _ = pack_llama(tmp_path / "source", 5)
    with pytest.raises(uqff.UnsupportedError, match="afq5; --fallback"):
        uqff.convert(source, tmp_path / "export", "uqff")
    assert uqff.convert(source, tmp_path / "export", "uqff", fallback="afq8").recoded
    with pytest.warns(uqff.UqffWarning, match="quantizing twice"):
        uqff.quantize(source, tmp_path / "model.gguf", "q8_0")


@pytest.mark.parametrize(
    ("changes", "rule", "message"),
    [
        ({"settings": {"mode": "mxfp4"}}, "source-method", "mode 'mxfp4'"),
        ({"settings": {KEY: {"mode": "nvfp4"}}}, "source-method", "mode 'nvfp4'"),
        ({"more": {f"{KEY}.scales": ("U8", [1, 1], b"\0")}}, "source-method", "mxfp4"),
        ({"settings": {"bits": 7}}, "source-method", "of 7 bits"),
        ({"model_type": "new", "architectures": []}, "source-method", "architecture 'new'"),
        ({"rope_traditional": True}, "source-method", "rope_traditional"),
        ({"settings": {"bits": 8}}, "source-scales", "the 8 bits"),
        ({"more": {f"{KEY}.biases": None}}, "source-scales", "lacks their scales or their biases"),
        ({"more": {f"{KEY}.biases": f32([0])}}, "source-scales", "needs f32"),
    ],
)
def test_other_forms_and_misfits_are_refused(changes, rule, message, tmp_path):
    source, _ = pack_llama(tmp_path / "source", **changes)
    with pytest.raises(uqff.UqffError, match=message) as caught:
        uqff.convert(source, tmp_path / "out", "uqff")
    assert caught.value.rule == rule
    assert not (tmp_path / "out").exists()
