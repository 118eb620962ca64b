"""Converting to UQFF 1.2, above all from the numbered records of UQFF 0.x.

Which tensors are layers, their types and the numbers of records come from exports that mistral.rs
wrote, or from listings of them (see fixtures/README.md). The fixtures hold no real 0.x export of
GLM-4, Phi, Phi-MoE or Qwen 3, so the tests of their special cases rearrange a generated one.
"""

import hashlib
import json

import numpy as np
import pytest

import uqff
from tests.jobs.old_files import (
    OLD,
    SMALL,
    change_config,
    config_of,
    entries,
    lose,
    payloads,
    rewrite,
    sample_id,
)
from tests.support import REAL, TINY, copy, f32, floats, hashes, relative_rmse, unpack, weights
from uqff import InvalidError, UnsupportedError, UqffWarning

MIXED = REAL / "mistralrs-0.3.2/mixed"
GEMMA = REAL / "mistralrs-0.6.0/gemma-q8_0"
MIXTRAL = REAL / "mistralrs-0.6.0/mixtral-q8_0"
QWEN2 = REAL / "mistralrs-0.6.0/qwen2-q8_0"
CURRENT = REAL / "mistralrs-0.9.5"

# The layers that mistral.rs 0.9.5 wrote for a model of each architecture, and those models' sizes.
# It cannot export a generated GLM-4 or GPT-OSS.
LISTED_LAYERS = json.loads((CURRENT / "q8_0-layers.json").read_text())
LISTED_SIZES = {"hidden_size": 128, "intermediate_size": 192, "heads": 2}


def sha256(payload):
    return hashlib.sha256(payload).hexdigest()


def read_current_digests(old):
    """Return the digests of what mistral.rs 0.9.5 wrote for the source of a real 0.x export."""
    return json.loads((CURRENT / f"{old.name}.sha256.json").read_text())


def name_real_records(old):
    """Name each record of a real 0.x export, by finding its blocks in the current export."""
    name_by_digest = {digest: name for name, digest in read_current_digests(old).items()}
    return [name_by_digest[sha256(payload)] for payload in payloads(old)]


# The weight in each record of a model of two blocks. Llama and Qwen 3 have the layers of Qwen 2.
RECORD_NAMES = name_real_records(QWEN2)


def hash_layers(folder):
    return {
        name: sha256(payload)
        for name, (_, _, payload) in entries(folder).items()
        if name.endswith((".weight", ".bias"))
    }


def list_layers(folder):
    """Return the GGML type and the shape of each layer, in the form of `LISTED_LAYERS`."""
    found = {name: payload for name, (_, _, payload) in entries(folder).items()}
    return {
        name: {
            "dtype": int.from_bytes(found[f"{name}.dtype"], "little"),
            "shape": np.frombuffer(found[f"{name}.shape"], "<u4").tolist(),
        }
        for name in found
        if name.endswith(".weight")
    }


@pytest.fixture
def pair(tmp_path):
    """Make a 0.x folder, and the checkpoint that it came from."""

    def make(name, type="q8_0", **options):
        uqff.make_model(tmp_path / "source", name, **SMALL, **options)
        uqff.make_model(tmp_path / "old", name, "uqff-0", type, **SMALL, **options)
        return tmp_path / "old", tmp_path / "source"

    return make


def assert_close_to(folder, source, error=0.01):
    found, expected = uqff.load(folder, dtype="f32"), weights(source)
    assert found.keys() == expected.keys()
    assert max(relative_rmse(found[name], expected[name]) for name in expected) <= error


@pytest.mark.parametrize("old", [old for old in OLD if old not in (GEMMA, MIXTRAL)], ids=sample_id)
def test_payloads_and_side_files_are_untouched(old, tmp_path):
    result = uqff.convert(old, tmp_path, "uqff")
    new = entries(tmp_path)
    assert [new[name][2] for name in RECORD_NAMES] == payloads(old)
    assert unpack(tmp_path / "residual.safetensors")[0] == unpack(old / "residual.safetensors")[0]
    assert (config_of(tmp_path), hashes(tmp_path)["tokenizer.json"]) == (
        config_of(old),
        hashes(old)["tokenizer.json"],
    )
    assert (result.recoded, result.dropped, result.restored) == ((), (), ())


def test_mixtrals_stacks_are_those_of_current_mistral_rs(tmp_path):
    uqff.convert(MIXTRAL, tmp_path, "uqff")
    assert hash_layers(tmp_path) == read_current_digests(MIXTRAL)


def test_qwen2s_weights_and_biases_are_those_of_current_mistral_rs(tmp_path):
    uqff.convert(QWEN2, tmp_path, "uqff")
    expected = read_current_digests(QWEN2)
    del expected["model.embed_tokens.weight"]  # A 0.x export has it in the residual.
    assert hash_layers(tmp_path) == expected


@pytest.mark.parametrize("name", LISTED_LAYERS)
def test_every_record_becomes_a_layer_that_mistral_rs_writes_too(name, tmp_path):
    uqff.make_model(tmp_path / "old", name, "uqff-0", "q8_0", **LISTED_SIZES)
    uqff.convert(tmp_path / "old", tmp_path / "new", "uqff")
    residual = unpack(tmp_path / "old/residual.safetensors")[0]
    listed = LISTED_LAYERS[name]
    expected = {key: layer for key, layer in listed.items() if key not in residual}

    # A tied model's 0.x export has a record for the head, where today's has the embedding alone.
    prefix = "language_model." if name == "gemma3" else ""
    expected.setdefault(f"{prefix}lm_head.weight", listed[f"{prefix}model.embed_tokens.weight"])
    assert list_layers(tmp_path / "new") == expected


def test_an_unquant_record_becomes_a_layer_that_runs_in_any_dtype(tmp_path):
    assert entries(MIXED)["0"][2][4] == 1
    uqff.convert(MIXED, tmp_path, "uqff")
    new = entries(tmp_path)
    assert (new["lm_head.weight.format"][2], new["lm_head.weight.dtype"][2]) == (
        b"\0",
        b"\1\0\0\0",
    )  # GGML, f16


def test_dense_experts_of_gpt_oss_become_layers_as_they_must_to_run(pair, tmp_path):
    old, source = pair("gpt_oss")
    recoded = uqff.convert(old, tmp_path / "new", "uqff").recoded
    assert {(tensor.name.partition(".mlp.")[2], tensor.type) for tensor in recoded} == {
        ("experts.gate_up_proj.bias", "f32"),
        ("experts.down_proj.bias", "f32"),
    }
    assert_close_to(tmp_path / "new", source)
    uqff.convert(tmp_path / "new", tmp_path / "back", "uqff-0")
    assert_close_to(tmp_path / "back", source)


@pytest.mark.parametrize("name", [*LISTED_LAYERS, "glm4"])
def test_every_architecture_keeps_its_blocks_there_and_back(name, pair, tmp_path):
    old, source = pair(name)
    assert uqff.convert(old, tmp_path / "new", "uqff").recoded == ()
    assert_close_to(tmp_path / "new", source)
    uqff.convert(tmp_path / "new", tmp_path / "back", "uqff-0")
    assert hashes(tmp_path / "back") == hashes(old)


@pytest.mark.parametrize("type", ["fp8", "afq4", "mxfp4", "f16"])
def test_biases_are_widened_without_loss(type, pair, tmp_path):
    old, _ = pair("qwen2", type)
    uqff.convert(old, tmp_path / "new", "uqff")
    name = "model.layers.1.self_attn.k_proj.bias"
    with uqff.open(old) as before:
        assert entries(tmp_path / "new")[name] == ("F32", [32], before[name].numpy("f32").tobytes())


def test_a_tied_model_is_untied_for_mistral_rs_alone(tmp_path):
    uqff.convert(GEMMA, tmp_path, "uqff")
    expected = read_current_digests(GEMMA)
    expected["lm_head.weight"] = expected.pop("model.embed_tokens.weight")
    assert hash_layers(tmp_path) == expected
    assert config_of(GEMMA)["tie_word_embeddings"] is True
    assert config_of(tmp_path)["tie_word_embeddings"] is False

    # This config's `hidden_act` is null, and transformers needs the activation under that key.
    for_transformers = config_of(GEMMA)
    for_transformers["hidden_act"] = for_transformers.pop("hidden_activation")
    with uqff.open(tmp_path, layout="hf") as model:
        assert (model.config, "lm_head.weight" in model) == (for_transformers, False)


def test_glm4_gets_its_gate_rows_and_then_its_up_rows(pair, tmp_path):
    old, _ = pair("glm4")
    uqff.convert(old, tmp_path / "new", "uqff")
    assert entries(tmp_path / "new")["model.layers.0.mlp.gate_up_proj.weight"][2] == b"".join(
        payloads(old)[5:7]
    )


def test_an_experts_only_file_leaves_attention_in_the_residual(pair, tmp_path):
    old, source = pair("phimoe", layers=1)
    rewrite(
        old / "q8_0-0.uqff",
        lambda e: {"0": e["0"]} | {str(n - 4): e[str(n)] for n in range(5, len(e))},
    )
    dense = {
        name: entry
        for name, entry in unpack(source / "model.safetensors")[0].items()
        if "self_attn" in name
    }
    rewrite(old / "residual.safetensors", lambda found: found | dense)
    uqff.convert(old, tmp_path / "new", "uqff")
    assert dense.items() <= unpack(tmp_path / "new/residual.safetensors")[0].items()
    assert_close_to(tmp_path / "new", source)
    lose(old, "_proj.bias")
    with pytest.raises(InvalidError, match=r"lacks .*q_proj\.bias"):
        uqff.convert(old, tmp_path / "refused", "uqff")


def test_stacked_records_carry_over(pair, tmp_path):
    old, source = pair("qwen3_moe", layers=1, experts=2)
    blocks = payloads(old)[5:]

    def stack(number, shape):
        data = blocks[number] + blocks[number + 3]
        record = (
            b"\3\1\0\0\0"
            + len(data).to_bytes(4, "little")
            + b"\0"
            + np.array([8, 3, 2, *shape], "<u4").tobytes()
        )
        return "U8", [len(record + data)], record + data

    stacks = {"5": stack(0, (128, 64)), "6": stack(1, (128, 64)), "7": stack(2, (64, 128))}
    rewrite(old / "q8_0-0.uqff", lambda found: {name: found[name] for name in "01234"} | stacks)
    uqff.convert(old, tmp_path / "new", "uqff")
    assert (
        entries(tmp_path / "new")["model.layers.0.mlp.experts.up_proj.weight"][2]
        == blocks[1] + blocks[4]
    )
    assert_close_to(tmp_path / "new", source)


def test_an_embedding_model_has_no_head(pair, tmp_path):
    old, _ = pair("qwen3")
    before = payloads(old)
    rewrite(
        old / "q8_0-0.uqff", lambda found: {str(n - 1): found[str(n)] for n in range(1, len(found))}
    )
    rewrite(
        old / "residual.safetensors",
        lambda found: {name.removeprefix("model."): e for name, e in found.items()},
    )
    uqff.convert(old, tmp_path / "new", "uqff")
    new = entries(tmp_path / "new")
    assert [new[name.removeprefix("model.")][2] for name in RECORD_NAMES[1:]] == before[1:]


@pytest.mark.parametrize(
    ("name", "type"),
    [
        ("mixtral", "hqq8"),
        ("mixtral", "fp8"),
        ("mixtral", "f8q8"),
        ("glm4", "fp8"),
        ("glm4", "hqq8"),
    ],
)
def test_what_cannot_be_joined_without_loss_needs_a_fallback(name, type, pair, tmp_path):
    old, source = pair(name, type)
    with pytest.raises(UnsupportedError, match=f"{type}.*--fallback") as caught:
        uqff.convert(old, tmp_path / "new", "uqff")
    assert (caught.value.rule, (tmp_path / "new").exists()) == ("type-kept", False)
    changes = [
        c
        for c in uqff.convert(old, tmp_path / "new", "uqff", fallback="q8_0").recoded
        if "bias" not in c.name
    ]
    assert {(change.source_type, change.type) for change in changes} == {(type, "q8_0")}
    assert all("experts" in change.name or "gate_up" in change.name for change in changes)
    assert_close_to(tmp_path / "new", source, 0.05)


def test_experts_of_mixed_types_need_a_fallback(pair, tmp_path):
    old, _ = pair("mixtral")
    uqff.make_model(tmp_path / "other", "mixtral", "uqff-0", "q4_0", **SMALL)
    rewrite(old / "q8_0-0.uqff", lambda found: found | {"6": entries(tmp_path / "other")["6"]})
    with pytest.raises(UnsupportedError, match="q4_0 and q8_0"):
        uqff.convert(old, tmp_path / "new", "uqff")
    (change,) = uqff.convert(old, tmp_path / "new", "uqff", fallback="f32").recoded
    assert change.name == "model.layers.0.block_sparse_moe.experts.gate_proj.weight"


def test_afq_experts_are_kept_with_a_warning(pair, tmp_path):
    old, source = pair("mixtral", "afq8")
    with pytest.warns(UqffWarning, match="Metal"):
        assert uqff.convert(old, tmp_path / "new", "uqff").recoded == ()
    assert_close_to(tmp_path / "new", source)


@pytest.mark.parametrize("to", ["uqff", "uqff-0"])
def test_a_type_that_mistral_rs_cannot_load_needs_a_fallback(to, pair, tmp_path):
    with pytest.warns(UqffWarning, match="q8_1"):
        old, source = pair("llama", "q8_1")
    with pytest.raises(UnsupportedError, match="cannot load q8_1"):
        uqff.convert(old, tmp_path / "new", to)
    uqff.convert(old, tmp_path / "new", to, fallback="q8_0")
    assert_close_to(tmp_path / "new", source)


@pytest.mark.parametrize("to", ["uqff", "uqff-0", "safetensors"])
@pytest.mark.parametrize(
    ("name", "fragment"),
    [
        ("phimoe", ".gate."),
        ("deepseek_v3", "e_score"),
        ("gemma3_text", "_norm"),
        ("gpt_oss", "model"),
    ],
)
def test_missing_tensors_are_named_and_restored(name, fragment, to, pair, tmp_path):
    old, source = pair(name)
    lost = lose(old, fragment)
    with pytest.raises(InvalidError, match="--original") as caught:
        uqff.convert(old, tmp_path / "new", to)
    assert any(name in str(caught.value) for name in lost)
    assert list(uqff.convert(old, tmp_path / "new", to, original=source).restored) == lost
    assert_close_to(tmp_path / "new", source)


@pytest.mark.parametrize("options", [{"seed": 1}, {"experts": 3}], ids=["values", "shapes"])
def test_another_models_checkpoint_is_no_original(options, pair, tmp_path):
    old, _ = pair("phimoe")
    lose(old, ".gate.")
    uqff.make_model(tmp_path / "other", "phimoe", **SMALL, **options)
    with pytest.raises(InvalidError) as caught:
        uqff.convert(old, tmp_path / "new", "uqff", original=tmp_path / "other")
    assert caught.value.rule == "original-matches"


def test_phi_gets_its_norm_renamed_and_its_heads_bias_back(pair, tmp_path):
    old, source = pair("phi")
    rewrite(
        old / "residual.safetensors",
        lambda e: {name.replace("final_layernorm", "norm"): e[name] for name in e},
    )
    head = entries(old)["0"][2]
    bare = head[:9] + b"\0" + head[10 : 26 + len(payloads(old)[0])]
    rewrite(old / "q8_0-0.uqff", lambda found: found | {"0": ("U8", [len(bare)], bare)})
    with pytest.warns(UqffWarning, match=r"lacks lm_head\.bias"):
        uqff.convert(old, tmp_path / "plain", "uqff")
    assert "model.final_layernorm.bias" in unpack(tmp_path / "plain/residual.safetensors")[0]
    with pytest.warns(UqffWarning, match="zeros"):
        uqff.convert(old, tmp_path / "dense", "safetensors")
    assert weights(tmp_path / "dense")["lm_head.bias"].tolist() == [0] * 288
    assert uqff.convert(old, tmp_path / "new", "uqff", original=source).restored == (
        "lm_head.bias",
    )
    assert entries(tmp_path / "new")["lm_head.bias"] == (
        "F32",
        [288],
        weights(source)["lm_head.bias"].tobytes(),
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_gemma3s_projector_gets_its_name_and_shape_back(transposed, tmp_path):
    uqff.make_model(tmp_path / "old", "gemma3", "uqff-0", hidden_size=96)
    name, residual = (
        "multi_modal_projector.mm_input_projection_weight",
        tmp_path / "old/residual.safetensors",
    )
    right = floats(unpack(residual)[0][name])
    lose(tmp_path / "old", name)
    rewrite(
        residual, lambda found: found | {f"{name}.weight": f32(right.T if transposed else right)}
    )
    uqff.convert(tmp_path / "old", tmp_path / "new", "uqff")
    assert unpack(tmp_path / "new/residual.safetensors")[0][name] == (
        "F32",
        [64, 96],
        right.tobytes(),
    )


def test_a_lone_file_takes_all_else_from_the_original(tmp_path):
    (tmp_path / "mixed.uqff").write_bytes((MIXED / "mixed.uqff").read_bytes())
    with (
        pytest.warns(UqffWarning, match="no config"),
        pytest.raises(UnsupportedError, match="--original"),
    ):
        uqff.convert(tmp_path / "mixed.uqff", tmp_path / "new", "uqff")
    with pytest.warns(UqffWarning, match="no config"):
        result = uqff.convert(tmp_path / "mixed.uqff", tmp_path / "new", "uqff", original=TINY)
    assert set(result.restored) == unpack(MIXED / "residual.safetensors")[0].keys()
    assert hashes(tmp_path / "new")["tokenizer.json"] == hashes(TINY)["tokenizer.json"]
    assert_close_to(tmp_path / "new", TINY, 0.12)


@pytest.mark.parametrize(
    ("changes", "warning", "remedy"),
    [
        ({"model_type": "other"}, "unknown", "uqff quantize"),
        ({"num_hidden_layers": 3}, "15 records", "own config"),
        ({"num_key_value_heads": 2}, "k_proj", "own config"),
    ],
)
def test_names_are_never_guessed(changes, warning, remedy, tmp_path):
    old = copy(MIXED, tmp_path / "old")
    change_config(old, **changes)
    with pytest.warns(UqffWarning, match=warning), pytest.raises(UnsupportedError, match=remedy):
        uqff.convert(old, tmp_path / "new", "uqff")


@pytest.mark.parametrize("release", ["0.8.4", "0.9.5"])
def test_named_layers_stay_as_they_are(release, tmp_path):
    source = REAL / f"mistralrs-{release}/q4k"
    uqff.convert(source, tmp_path, "uqff")
    assert entries(tmp_path) == entries(source) | {"uqff.version.minor": ("U32", [], b"\2\0\0\0")}


def test_the_nulls_of_mistral_rs_do_not_reach_transformers(tmp_path):
    uqff.convert(REAL / "mistralrs-0.9.5/q4k", tmp_path, "safetensors")
    found, expected = (
        json.loads((folder / "tokenizer_config.json").read_text()) for folder in (tmp_path, TINY)
    )
    assert found == expected | {"pad_token": None}


def test_a_checkpoint_becomes_dense_layers(tmp_path):
    uqff.convert(TINY, tmp_path, "uqff")
    new, dense = unpack(tmp_path / "bf16-0.uqff")[0], unpack(TINY / "model.safetensors")[0]
    layers = list_layers(CURRENT / "q4k")
    assert list_layers(tmp_path).keys() == layers.keys()
    for name in layers:
        assert new[name][2] == dense[name][2]
        assert new[f"{name}.dtype"][2] == b"\x1e\0\0\0"  # GGML's number for bf16


@pytest.mark.parametrize("name", LISTED_LAYERS)
def test_a_checkpoint_gets_the_layers_that_mistral_rs_gives_it(name, tmp_path):
    uqff.make_model(tmp_path / "source", name, **LISTED_SIZES)
    uqff.convert(tmp_path / "source", tmp_path / "new", "uqff")
    found = {key: layer["shape"] for key, layer in list_layers(tmp_path / "new").items()}
    assert found == {key: layer["shape"] for key, layer in LISTED_LAYERS[name].items()}


@pytest.mark.parametrize("options", [{"dtype": "f64"}, {"fallback": "q8k"}])
def test_options_that_mistral_rs_could_not_run_are_refused(options, tmp_path):
    with pytest.raises(ValueError, match="choose"):
        uqff.convert(MIXED, tmp_path, "uqff", **options)


def test_a_fused_glm4_layer_that_mistral_rs_cannot_cut_needs_a_fallback(tmp_path):
    uqff.make_model(tmp_path / "dense", "glm4", layers=1)
    arrays, fused = uqff.load(tmp_path / "dense"), "model.layers.0.mlp.gate_up_proj.weight"
    (tmp_path / "dense/model.safetensors").unlink()
    uqff.save(
        tmp_path / "dense/residual.safetensors",
        {name: array for name, array in arrays.items() if name != fused},
    )
    uqff.save(tmp_path / "dense/fp8-0.uqff", {fused: uqff.encode(arrays[fused], "fp8")})
    with pytest.raises(uqff.UnsupportedError, match=r"cuts this layer in two.*--fallback"):
        uqff.convert(tmp_path / "dense", tmp_path / "out", "uqff")
    result = uqff.convert(tmp_path / "dense", tmp_path / "out", "uqff", fallback="hqq8")
    assert [(entry.name, entry.type) for entry in result.recoded] == [(fused, "q8_0")]
