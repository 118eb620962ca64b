"""Converting and quantizing to GGUF, and back."""

import json

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, checkpoint, copy, f32, hashes, relative_rmse, unpack, weights
from uqff.gguf_mapping.forms import GGUF_ARCHITECTURES

SAMPLE = REAL / "llama.cpp-9222" / "tiny-llama-Q4_K_M-00001-of-00002.gguf"
SMALL = {"hidden_size": 64, "layers": 4}


def stored(path):
    with uqff.open(path) as model:
        return {
            name: (t.type, t.shape, [part.tobytes() for part in t.parts.values()])
            for name, t in model.items()
        }


def metadata(path):
    with uqff.open(path) as model:
        return model.metadata


def test_a_real_gguf_keeps_every_byte_through_uqff(tmp_path):
    assert uqff.convert(SAMPLE, tmp_path / "uqff", "uqff").recoded == ()
    assert uqff.convert(tmp_path / "uqff", tmp_path / "back.gguf").recoded == ()
    assert stored(tmp_path / "back.gguf") == stored(SAMPLE)
    theirs, ours = metadata(SAMPLE), metadata(tmp_path / "back.gguf")
    assert all(
        ours[key] == value
        for key, value in theirs.items()
        if key.startswith(("llama.", "tokenizer."))
    )


def test_q_and_k_of_a_real_gguf_are_as_close_to_the_source_as_the_other_layers(tmp_path):
    uqff.convert(SAMPLE, tmp_path / "uqff", "uqff")
    errors = {
        tensor.name: tensor.relative_rmse for tensor in uqff.diff(TINY, tmp_path / "uqff").tensors
    }
    turned = [errors.pop(name) for name in list(errors) if "q_proj" in name or "k_proj" in name]
    assert len(turned) == 4
    assert max(turned) < 1.03 * max(errors.values()) < 0.1
    found = uqff.load(SAMPLE)
    assert all(relative_rmse(found[name], values) < 0.1 for name, values in weights().items())


@pytest.mark.filterwarnings("ignore:.*mistral.rs routes as Tencent")
@pytest.mark.parametrize("name", GGUF_ARCHITECTURES)
def test_every_architecture_keeps_its_bytes_and_keys_through_uqff(name, tmp_path):
    uqff.make_model(tmp_path / "source", name, **SMALL)
    uqff.quantize(tmp_path / "source", first := tmp_path / "first.gguf", "q4_0")
    assert uqff.verify(first, original=tmp_path / "source").findings == ()
    if GGUF_ARCHITECTURES[name].architecture.mistralrs is None:
        # It is written for mistral.rs as another architecture, with other values.
        with pytest.raises(uqff.UnsupportedError, match="--fallback"):
            uqff.convert(first, tmp_path / "uqff", "uqff")
        return
    uqff.convert(first, tmp_path / "uqff", "uqff")
    uqff.convert(tmp_path / "uqff", tmp_path / "second.gguf")
    assert (tmp_path / "second.gguf").read_bytes() == first.read_bytes()


def test_q_rows_are_paired_and_gemma_norms_gain_one(tmp_path):
    uqff.convert(TINY, tmp_path / "llama.gguf")
    source = weights()["model.layers.0.self_attn.q_proj.weight"]
    found = uqff.open(tmp_path / "llama.gguf")["blk.0.attn_q.weight"]
    assert found.type == "bf16"
    np.testing.assert_array_equal(found.numpy("f32")[[0, 1, 2, 65]], source[[0, 32, 1, 96]])
    uqff.make_model(tmp_path / "gemma", "gemma2", **SMALL)
    uqff.convert(tmp_path / "gemma", tmp_path / "gemma.gguf")
    found = uqff.open(tmp_path / "gemma.gguf")["output_norm.weight"].numpy()
    np.testing.assert_array_equal(found, weights(tmp_path / "gemma")["model.norm.weight"] + 1)


def test_rows_that_mistral_rs_kept_adjacent_are_not_turned_twice(tmp_path):
    export = copy(REAL / "mistralrs-0.9.5" / "q4k", tmp_path / "export")
    config = json.loads((export / "config.json").read_text()) | {
        "_mistralrs_qk_rope_layout": "adjacent"
    }
    (export / "config.json").write_text(json.dumps(config))
    uqff.convert(export, tmp_path / "model.gguf")
    payload = unpack(export / "q4k-0.uqff")[0]["model.layers.1.self_attn.k_proj.weight"][2]
    assert stored(tmp_path / "model.gguf")["blk.1.attn_k.weight"] == ("q4k", (64, 256), [payload])


@pytest.mark.filterwarnings("ignore:mistral.rs cannot load")
@pytest.mark.parametrize("type", ["afq4", "hqq4", "fp8", "f8q8", "q8_1", "q8k"])
def test_a_type_that_llama_cpp_cannot_run_needs_a_fallback(type, tmp_path):
    uqff.quantize(TINY, tmp_path / "uqff", "q4k", pin={"q_proj": type})
    with pytest.raises(uqff.UnsupportedError, match=rf"q_proj.*{type}.*--fallback"):
        uqff.convert(tmp_path / "uqff", tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()
    result = uqff.convert(tmp_path / "uqff", tmp_path / "model.gguf", fallback="q8_0")
    assert [(entry.source_type, entry.type) for entry in result.recoded] == [(type, "q8_0")] * 2
    errors = {
        tensor.name: tensor.relative_rmse
        for tensor in uqff.diff(tmp_path / "uqff", tmp_path / "model.gguf").tensors
    }
    assert all(error < 0.01 if "q_proj" in name else error == 0 for name, error in errors.items())


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": 16}}),
        ("mistral", {"sliding_window": 64}),
        ("mixtral", {"sliding_window": 64}),
        ("phi3", {"sliding_window": 2047}),
        ("phi3", {"head_dim": 32}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 64}),
        ("qwen3", {"rope_scaling": {"factor": 2, "rope_type": "llama3"}}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"mlp_only_layers": [1]}),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}),
        ("gemma2", {"query_pre_attn_scalar": 144}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"layer_types": ["full_attention"] * 4}),
        ("gemma2", {"tie_word_embeddings": False}),
        ("gemma3_text", {"sliding_window_pattern": 6}),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
    ],
)
def test_a_setting_that_llama_cpp_would_get_wrong_is_refused_by_name(name, changes, tmp_path):
    uqff.make_model(tmp_path / "source", name, config=changes, **SMALL)
    inner = changes.get("rope_scaling", changes)
    with pytest.raises(
        uqff.UnsupportedError, match="rope_type" if "rope_type" in inner else list(inner)[-1]
    ) as caught:
        uqff.convert(tmp_path / "source", tmp_path / "model.gguf")
    assert caught.value.rule == "gguf-setting"


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen3_next", {}, "architecture is 'qwen3_next'"),
        ("qwen3", {"attention_bias": True}, "o_proj.bias"),
    ],
)
def test_a_model_that_llama_cpp_would_not_load_is_refused(name, changes, cause, tmp_path):
    uqff.make_model(tmp_path / "source", name, config=changes, **SMALL)
    with pytest.raises(uqff.UnsupportedError, match=cause):
        uqff.quantize(tmp_path / "source", tmp_path / "model.gguf", "q8_0")


def test_no_tensor_vanishes_and_none_may_be_missing(tmp_path):
    entries = unpack(TINY / "model.safetensors")[0]
    source = checkpoint(
        tmp_path / "more",
        entries | {"model.rotary_emb.inv_freq": f32([1])},
        tie_word_embeddings=True,
    )
    dropped = uqff.convert(source, tmp_path / "model.gguf").dropped
    assert [entry.name for entry in dropped] == ["model.rotary_emb.inv_freq"]
    del entries["model.norm.weight"]
    with pytest.raises(uqff.InvalidError, match=r"model\.norm\.weight.*missing"):
        uqff.convert(checkpoint(tmp_path / "less", entries), tmp_path / "less.gguf")


def test_quantizing_a_gguf_gives_the_tensors_that_its_checkpoint_gives(tmp_path):
    uqff.convert(TINY, tmp_path / "bf16.gguf")
    options = {
        "pin": {r"layers\.1\.mlp\.down_proj": "q6k"},
        "imatrix": SAMPLE.with_name("imatrix.dat"),
    }
    uqff.quantize(tmp_path / "bf16.gguf", tmp_path / "a.gguf", "q4k", **options)
    uqff.quantize(TINY, tmp_path / "b.gguf", "q4k", **options)
    assert stored(tmp_path / "a.gguf") == stored(tmp_path / "b.gguf")
    assert stored(tmp_path / "a.gguf")["blk.1.ffn_down.weight"][0] == "q6k"
    assert metadata(tmp_path / "a.gguf")["general.file_type"] == 14


def test_a_folder_gets_a_file_for_each_type_whatever_the_threads(tmp_path):
    planned = uqff.quantize(TINY, tmp_path / "a", "q4k,mxfp4", to="gguf", dry_run=True)
    for folder, threads in (("a", 1), ("b", 3)):
        uqff.quantize(TINY, tmp_path / folder, "q4k,mxfp4", to="gguf", threads=threads)
    assert list(hashes(tmp_path / "a")) == ["model-mxfp4.gguf", "model-q4k.gguf"]
    assert hashes(tmp_path / "a") == hashes(tmp_path / "b")
    assert planned.nbytes == sum(path.stat().st_size for path in (tmp_path / "a").iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ("quantize", "-t", "afq4"),
        ("quantize", "-t", "q8k"),
        ("quantize", "-t", "q4k,q6k"),
        ("quantize", "-t", "q4k", "--pin", "q_proj=hqq4"),
        ("convert", "--fallback", "afq4"),
        ("convert", "--dtype", "f64"),
    ],
)
def test_a_wrong_call_writes_nothing(arguments, cli, tmp_path):
    assert cli(*arguments, TINY, "-o", tmp_path / "model.gguf").status == 2
    assert list(tmp_path.iterdir()) == []
