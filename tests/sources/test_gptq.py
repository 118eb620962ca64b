"""Checkpoints of GPTQ and AWQ: from their makers' packers, and packed here as those do it."""

import json
import pickle

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, checkpoint, copy, f32, unpack, weights

PACKED = REAL / "packers"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}


def pack_words(codes, bits):
    """Pack the last axis, with the first code in the lowest bits of a word."""
    fields = (codes.astype(np.int64) % 2**bits).reshape(len(codes), -1, 32 // bits)
    return (fields << np.arange(0, 32, bits)).sum(-1)


def i32(words):
    return "I32", words.shape, (words % 2**32).astype("<u4").tobytes()


def pack_layer(key, shape, form="v1", bits=4, group=32, reorder=False, zero=None):
    """Return the entries of a layer of random codes, and the values that they stand for."""
    rng, (rows, columns) = np.random.default_rng([*shape, len(key)]), shape
    groups = np.arange(columns) // group
    groups = rng.permutation(groups) if reorder else groups
    codes = rng.integers(0, 2**bits, shape)
    zeros = rng.integers(0, 2**bits, (rows, groups.max() + 1))
    zeros = zeros if zero is None else np.full_like(zeros, zero)
    scales = rng.uniform(0.001, 0.01, zeros.shape).astype("<f2")
    values = ((codes - zeros[:, groups]) * scales[:, groups].astype(float)).astype(np.float32)
    if form == "awq":
        order = np.arange(rows).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        qweight, qzeros = (pack_words(array[order].T, 4) for array in (codes, zeros))
    else:
        qweight, qzeros = pack_words(codes, bits).T, pack_words(zeros.T - (form == "v1"), bits)
    if form == "gptqmodel":  # it subtracts from whole words
        qzeros -= pack_words(np.ones((1, 32 // bits)), bits)
    entries = {
        "qweight": i32(qweight),
        "qzeros": i32(qzeros),
        "scales": ("F16", scales.T.shape, scales.T.tobytes()),
        **({"g_idx": i32(groups)} if reorder else {}),
    }
    return {f"{key}.{leaf}": entry for leaf, entry in entries.items()}, values


def pack_llama(folder, form="v1", settings=GPTQ, more=(), **options):
    """tiny-llama with packed projections, and the values of all its tensors."""
    entries, values = unpack(TINY / "model.safetensors")[0], weights()
    for name in [name for name in values if name.endswith("_proj.weight")]:
        layer, values[name] = pack_layer(name[:-7], entries.pop(name)[1], form, **options)
        entries |= layer
    return checkpoint(folder, entries | dict(more), quantization_config=settings), values


@pytest.mark.parametrize("name", ["gptq2", "gptq4", "gptq8", "awq4"])
def test_values_are_those_that_the_makers_decode(name):
    expected = np.fromfile(PACKED / name / "decoded.f32", "<f4").reshape(32, 96)
    assert uqff.load(PACKED / name, dtype="f32").keys() == {"fc.weight"}
    with uqff.open(PACKED / name, layout="hf") as model:
        assert model["fc.weight"].type == name
        assert np.array_equal(model["fc.weight"].numpy(), expected)


FORMS = {
    "v1": GPTQ,
    "v2": GPTQ | {"checkpoint_format": "gptq_v2"},
    "gptqmodel": GPTQ | {"meta": {"quantizer": ["gptqmodel:4.2.5"]}},
    "awq": AWQ,
}


@pytest.mark.parametrize(
    ("form", "bits", "group", "reorder"),
    [
        *[(form, 4, 32, False) for form in FORMS],
        ("v1", 2, 16, True),
        ("v2", 8, 128, True),
        ("gptqmodel", 2, 128, False),
        ("v1", 4, 320, False),
    ],
)
def test_any_range_of_values_is_decoded(form, bits, group, reorder, tmp_path, monkeypatch):
    monkeypatch.setattr("uqff.core.view.UNIT", 1000)
    monkeypatch.setattr("uqff.sources.packed_views.UNIT", 200)
    monkeypatch.setattr("uqff.sources.packed_views._CHEAP_TO_SKIP", 20)
    entries, values = pack_layer("fc", (48, 320), form, bits, group, reorder)
    settings = FORMS[form] | {"bits": bits, "group_size": -1 if group == 320 else group}
    folder = checkpoint(tmp_path / "source", entries, quantization_config=settings)
    assert np.array_equal(uqff.load(folder, dtype="f32")["fc.weight"], values)
    assert np.array_equal(uqff.load(folder, dtype="f16")["fc.weight"], values.astype("f2"))
    with uqff.open(folder, layout="hf") as model:
        for index in [(13, slice(35, 99)), (47, 319), slice(5, 19), (slice(None), 77)]:
            assert np.array_equal(model["fc.weight"][index], values[index])
    with uqff.open(folder / "model.safetensors", layout="hf") as model:
        whole = uqff.Tensor(model["fc.weight"]._view)  # this one takes its bytes along
        assert np.array_equal(pickle.loads(pickle.dumps(whole)).numpy(), values)


def test_a_symmetric_checkpoint_is_decoded(tmp_path):
    settings = GPTQ | {"sym": True, "desc_act": True}
    source, values = pack_llama(tmp_path / "source", settings=settings, reorder=True, zero=8)
    found = uqff.load(source, dtype="f32")
    assert all(np.array_equal(found[name], values[name]) for name in values)


def test_each_layer_may_have_its_own_bits_and_groups(tmp_path):
    first, second = pack_layer("a", (32, 64)), pack_layer("bb", (32, 64), bits=8, group=64)
    settings = GPTQ | {"dynamic": {"bb": {"bits": 8, "group_size": 64}}}
    folder = checkpoint(tmp_path / "source", first[0] | second[0], quantization_config=settings)
    found = uqff.load(folder, dtype="f32")
    assert np.array_equal(found["a.weight"], first[1])
    assert np.array_equal(found["bb.weight"], second[1])


@pytest.mark.parametrize("form", ["v1", "awq"])
def test_a_model_opens_inspects_verifies_diffs_and_requantizes(form, tmp_path):
    source, values = pack_llama(tmp_path / "source", form, FORMS[form], reorder=form == "v1")
    dense = checkpoint(tmp_path / "dense", {name: f32(array) for name, array in values.items()})
    stored = unpack(source / "model.safetensors")[0].keys()
    with uqff.open(source) as model:
        assert model.keys() == stored == uqff.load(source).keys()

    summary, type = uqff.inspect(source), "awq4" if form == "awq" else "gptq4"
    assert summary.parameters == sum(array.size for array in values.values())
    assert type in {share.name for share in summary.types}
    assert sum(share.nbytes for share in summary.types) == summary.nbytes
    assert {finding.rule for finding in uqff.verify(source).findings} <= {"payload-aligned"}
    compared = uqff.diff(dense, source)
    assert compared.equal
    assert type in {tensor.type_b for tensor in compared.tensors}

    uqff.quantize(dense, tmp_path / "expected.gguf", "q8_0")
    with pytest.warns(uqff.UqffWarning, match="quantizing twice"):
        uqff.quantize(source, tmp_path / "found.gguf", "q8_0")
    assert uqff.diff(tmp_path / "expected.gguf", tmp_path / "found.gguf").equal
    with pytest.raises(uqff.UnsupportedError, match=f"no type {type}; --fallback"):
        uqff.convert(source, tmp_path / "kept", "uqff")
    uqff.convert(source, tmp_path / "back", "safetensors", dtype="f32")
    assert all(np.array_equal(array, values[n]) for n, array in weights(tmp_path / "back").items())
    assert "quantization_config" not in json.loads((tmp_path / "back/config.json").read_text())


def test_an_old_checkpoint_has_its_settings_apart_and_biases_of_zero(tmp_path):
    key = "model.layers.0.self_attn.q_proj"
    bias = {f"{key}.bias": f32(np.zeros(len(weights()[f"{key}.weight"])))}
    source, values = pack_llama(tmp_path / "source", settings=None, more=bias)
    with pytest.raises(uqff.UnsupportedError, match="no quantization_config names"):
        uqff.load(source, dtype="f32")
    (source / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    found = uqff.load(source, dtype="f32")
    assert found.keys() == values.keys()
    assert np.array_equal(found[f"{key}.weight"], values[f"{key}.weight"])


def test_gpt2_gets_its_matrices_transposed(tmp_path):
    entries, values = pack_layer("transformer.h.0.attn.c_proj", (32, 32))
    folder = checkpoint(tmp_path / "source", entries, quantization_config=GPTQ, model_type="gpt2")
    (found,) = uqff.load(folder, dtype="f32").values()
    assert np.array_equal(found, values.T)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"is_marlin_format": True}, "Marlin"),
        (GPTQ | {"format": "bitblas"}, "bitblas"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"adapter": {"name": "lora"}}, "EoRA"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"zero_point": False}, "without zero points"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "compressed-tensors"}, "GPTQ or AWQ"),
        ({"quant_method": "auto-round"}, "auto-round"),
    ],
)
def test_other_forms_are_refused_by_name(settings, name, tmp_path):
    entries, _ = pack_layer("fc", (32, 64))
    folder = checkpoint(tmp_path / "source", entries, quantization_config=settings)
    with pytest.raises(uqff.UnsupportedError, match=name):
        uqff.load(folder, dtype="f32")
    with uqff.open(folder, layout="hf") as model:
        assert model.keys() == entries.keys() == {row.name for row in uqff.inspect(folder).tensors}


def test_three_bits_and_scaled_activations_are_refused(tmp_path):
    with pytest.raises(uqff.UnsupportedError, match="gptq of 3 bits"):
        uqff.load(PACKED / "gptq3", dtype="f32")
    more = {"model.layers.0.mlp.act.scales": f32([2])}
    source, _ = pack_llama(tmp_path / "source", "awq", AWQ, more)
    with pytest.raises(uqff.UnsupportedError, match="scaled activations"):
        uqff.load(source, dtype="f32")


KEY = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (GPTQ | {"bits": 8}, {}, "not those of gptq with 8 bits"),
        (GPTQ | {"group_size": 16}, {}, "does not fit a group_size of 16"),
        (GPTQ | {"desc_act": True}, {}, "no g_idx"),
        (GPTQ | {"sym": True}, {"form": "v2", "zero": 8}, "were 'gptq_v2'"),
        (FORMS["v2"] | {"sym": True}, {"zero": 8}, "were 'gptq'"),
        (AWQ, {}, "group_size|needs i32"),
        (GPTQ, {"more": {f"{KEY}.weight": f32([1])}}, "only one of them"),
        (GPTQ, {"more": {f"{KEY}.qzeros": ("I32", [0, 0], b"")}}, "needs a matrix"),
    ],
)
def test_tensors_that_do_not_fit_the_settings_are_an_error(settings, options, message, tmp_path):
    source, _ = pack_llama(tmp_path / "source", settings=settings, **options)
    with pytest.raises(uqff.InvalidError, match=message):
        uqff.load(source, dtype="f32")
    found = {(finding.rule, finding.severity) for finding in uqff.verify(source).findings}
    assert ("source-scales", "error") in found


@pytest.mark.parametrize(
    ("leaf", "damage", "rule"),
    [("g_idx", b"\x03\0\0\0", "source-scales"), ("scales", b"\0\x7e\0\x7e", "values-finite")],
)
def test_verify_reads_the_groups_and_the_scales(leaf, damage, rule, tmp_path):
    folder = copy(PACKED / "gptq4", tmp_path / "source")
    content = (folder / "model.safetensors").read_bytes()
    data = unpack(folder / "model.safetensors")[0][f"fc.{leaf}"][2]
    (folder / "model.safetensors").write_bytes(content.replace(data, damage + data[4:]))
    assert [(f.rule, f.tensor) for f in uqff.verify(folder).findings] == [(rule, "fc.weight")]
