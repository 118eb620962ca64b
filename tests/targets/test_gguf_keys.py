"""Configs and tokenizers as GGUF's keys, and back."""

import json
from dataclasses import replace

import numpy as np
import pytest

import uqff
from tests.support import REAL, TINY, checkpoint, copy, f32, pack, unpack
from uqff.gguf_mapping.splitters import find_splitter_by_name
from uqff.opening.models import open_model
from uqff.sources.plain import show_as_checkpoint

ENTRIES = unpack(TINY / "model.safetensors")[0]
TOKENIZER = json.loads((TINY / "tokenizer.json").read_text("utf-8"))
ODD_VALUES = (
    None,
    0,
    -1,
    3,
    2**32 - 1,
    2**63,
    1e-45,
    0.5,
    float("nan"),
    float("inf"),
    True,
    "x",
    [],
    [[1]],
    ["x", 2],
)


def llama3(factor, low, high, length):
    ends = {
        "low_freq_factor": low,
        "high_freq_factor": high,
        "original_max_position_embeddings": length,
    }
    return {"rope_type": "llama3", "factor": factor, **ends}


def divisors(scaling, theta):
    """By Meta's definition, for heads of 64."""
    _, factor, low, high, length = scaling.values()
    turns = length / (2 * np.pi * theta ** (np.arange(32) / 32))
    smooth = (turns - low) / (high - low)
    return np.where(
        turns > high, 1, np.where(turns < low, factor, 1 / ((1 - smooth) / factor + smooth))
    )


def converted(tmp_path, files=None, **config):
    source = checkpoint(tmp_path / "source", ENTRIES, **config)
    for name, content in (files or {}).items():
        (source / name).write_text(
            content if isinstance(content, str) else json.dumps(content), "utf-8"
        )
    uqff.convert(source, tmp_path / "model.gguf")
    return uqff.open(tmp_path / "model.gguf", layout="hf")


@pytest.mark.parametrize("scaling", [llama3(8.0, 1.0, 4.0, 8192), llama3(32.0, 1.25, 6.0, 2048)])
def test_llama3_scaling_comes_back_as_it_was(scaling, tmp_path):
    config = converted(tmp_path, rope_scaling=scaling, rope_theta=500000).config
    assert (config["rope_scaling"], config["rms_norm_eps"]) == (scaling, 1e-5)
    np.testing.assert_allclose(
        uqff.open(tmp_path / "model.gguf")["rope_freqs.weight"], divisors(scaling, 5e5), 1e-6
    )


@pytest.mark.parametrize(
    "scaling", [llama3(4, 1, 1.01, 3000), llama3(4, 1, 1.4, 3000), llama3(8, 1, 4, 100_000)]
)
def test_scaling_that_the_divisors_do_not_pin_down_comes_back_as_an_equal_one(scaling, tmp_path):
    found = converted(tmp_path, rope_scaling=scaling).config["rope_scaling"]
    np.testing.assert_allclose(divisors(found, 1e4), divisors(scaling, 1e4), 1e-5)


def test_the_rope_tensor_of_a_mistral_rs_export_becomes_its_config(tmp_path):
    export, scaling = (
        copy(REAL / "mistralrs-0.9.5" / "q4k", tmp_path / "export"),
        llama3(8.0, 1.0, 4.0, 1024),
    )
    residual = unpack(export / "residual.safetensors")[0]
    (export / "residual.safetensors").write_bytes(
        pack(residual | {"model.rope_freqs.weight": f32(divisors(scaling, 1e4))})
    )
    with uqff.open(export, layout="hf") as model:
        assert (model.config["rope_scaling"], set(model)) == (scaling, set(ENTRIES))
    (export / "residual.safetensors").write_bytes(
        pack(residual | {"model.rope_freqs.weight": f32([2, 1] * 16)})
    )
    with pytest.raises(uqff.UnsupportedError, match="no llama3 rope scaling"):
        uqff.open(export, layout="hf")


def test_biases_that_a_gguf_lacks_are_zeros(tmp_path):
    uqff.make_model(tmp_path / "source", "qwen2", hidden_size=32)
    uqff.convert(tmp_path / "source", tmp_path / "model.gguf")
    content = (tmp_path / "model.gguf").read_bytes().replace(b"qwen2", b"llama")
    assert uqff.verify(content).ok
    with uqff.open(content, layout="hf") as model:
        assert model.config["attention_bias"]
        assert model["model.layers.1.self_attn.v_proj.bias"].numpy().all()
        assert model["model.layers.1.self_attn.o_proj.bias"].numpy().tolist() == [0] * 32


def test_stop_tokens_and_named_templates_survive(tmp_path):
    templates = [
        {"name": "default", "template": "{{ a }}"},
        {"name": "tool_use", "template": "{{ b }}"},
    ]
    files = {
        "tokenizer_config.json": {"eos_token": {"content": "<x0>"}, "chat_template": templates},
        "generation_config.json": {"eos_token_id": [2, 259, 260]},
    }
    keys = converted(tmp_path, files).metadata
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("bos", "eos", "eot", "eom")] == [
        1,
        259,
        2,
        260,
    ]
    assert (keys["tokenizer.chat_template.tool_use"], keys["tokenizer.chat_templates"]) == (
        "{{ b }}",
        ["tool_use"],
    )
    uqff.convert(tmp_path / "model.gguf", back := tmp_path / "back", "safetensors")
    assert json.loads((back / "generation_config.json").read_text())["eos_token_id"] == [
        259,
        2,
        260,
    ]
    assert json.loads((back / "tokenizer_config.json").read_text())["chat_template"] == templates


def test_the_token_list_is_as_long_as_the_embedding(tmp_path):
    vocab = {text: number for text, number in TOKENIZER["model"]["vocab"].items() if number < 286}
    added = [
        {"id": 287, "content": "<think>", "special": False},
        {"id": 288, "content": "<image>", "special": True},
    ]
    tokenizer = TOKENIZER | {"model": TOKENIZER["model"] | {"vocab": vocab}, "added_tokens": added}
    with pytest.warns(uqff.UqffWarning, match="<image>"):
        keys = converted(
            tmp_path, {"tokenizer.json": tokenizer, "chat_template.jinja": "{{ c }}"}
        ).metadata
    assert keys["tokenizer.ggml.tokens"][285:] == ["<x26>", "[PAD286]", "<think>"]
    assert (keys["tokenizer.ggml.token_type"][285:], keys["tokenizer.chat_template"]) == (
        [1, 5, 4],
        "{{ c }}",
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": {"type": "Unigram"}}, "only BPE"),
        (
            {"pre_tokenizer": TOKENIZER["pre_tokenizer"] | {"add_prefix_space": True}},
            "pre_tokenizer",
        ),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"added_tokens": [{"id": 0, "content": "<s>"}]}, "two ids"),
        ({"model": TOKENIZER["model"] | {"vocab": {"a": 288}}}, "288 rows"),
        (
            {"post_processor": {"single": [{"SpecialToken": {"id": "<x0>"}}, {"Sequence": {}}]}},
            "adds '<x0>'",
        ),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(changes, cause, tmp_path):
    with pytest.raises(uqff.UnsupportedError, match=rf"tokenizer\.json: .*{cause}") as caught:
        converted(tmp_path, {"tokenizer.json": TOKENIZER | changes})
    assert caught.value.rule == "gguf-tokenizer"


def test_the_weights_outlive_a_tokenizer_that_cannot_be_rebuilt(tmp_path):
    uqff.convert(TINY, tmp_path / "model.gguf")
    content = (tmp_path / "model.gguf").read_bytes().replace(b"gpt-2", b"other")
    with pytest.warns(uqff.UqffWarning, match="pre-tokenizer 'other'"):
        uqff.convert(content, tmp_path / "back", "safetensors")
    assert unpack(tmp_path / "back" / "model.safetensors")[0] == ENTRIES
    assert not (tmp_path / "back" / "tokenizer.json").exists()


@pytest.mark.filterwarnings("ignore::uqff.UqffWarning")
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gemma3_text", "phi3"])
def test_any_value_of_any_key_gives_a_model_or_our_error(name, tmp_path):
    factors = {"type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}
    scaling = {
        "llama": llama3(8, 1, 4, 64),
        "qwen3_moe": {"type": "yarn", "factor": 2},
        "phi3": factors,
    }.get(name)
    uqff.make_model(tmp_path / "source", name, hidden_size=32, config={"rope_scaling": scaling})
    uqff.convert(tmp_path / "source", tmp_path / "model.gguf")
    refused = 0
    with open_model(tmp_path / "model.gguf") as model:
        (file,) = model.files
        for key in file.metadata:
            for value in ODD_VALUES:
                keys = {k: v for k, v in (file.metadata | {key: value}).items() if v is not None}
                try:
                    changed = show_as_checkpoint(
                        replace(model, files=(replace(file, metadata=keys),))
                    )
                    json.dumps(changed.config, allow_nan=False)
                    changed.assets() if key.startswith("tokenizer") else None
                except uqff.UqffError:
                    refused += 1
    assert refused > 100


def test_deepseeks_single_digits_are_written_unless_a_merge_would_join_them(tmp_path):
    *steps, _, byte_level = find_splitter_by_name("deepseek-llm").steps
    steps += [{"type": "Digits", "individual_digits": True}, byte_level]
    tokenizer = TOKENIZER | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    keys = converted(tmp_path / "a", {"tokenizer.json": tokenizer}).metadata
    assert keys["tokenizer.ggml.pre"] == "deepseek-llm"
    tokenizer["model"] = TOKENIZER["model"] | {"merges": [["1", "2"]]}
    with pytest.raises(uqff.UnsupportedError, match="would merge digits"):
        converted(tmp_path / "b", {"tokenizer.json": tokenizer})
