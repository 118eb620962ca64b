import json

import pytest

import uqff
from tests.support import TINY, unpack

LARGE = {
    "vocab_size": 150_000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "bos_token_id": 149_998,
    "eos_token_id": [149_999, 149_997],
    "pad_token_id": None,
}


def twin(folder, model_type, keys, **options):
    result = uqff.make_model(folder, like=LARGE | {"model_type": model_type} | keys, **options)
    assert result.nbytes < 20e6
    assert uqff.verify(folder).findings == ()
    return json.loads((folder / "config.json").read_text())


def test_a_twin_keeps_the_switches_and_takes_the_sizes(tmp_path):
    switches = {"mlp_bias": True, "tie_word_embeddings": True, "rope_theta": 5e5, "mine": "kept"}
    config = twin(tmp_path, "llama", switches | {"head_dim": 256}, hidden_size=64)
    assert config.items() >= switches.items()
    assert (config["eos_token_id"], config["pad_token_id"], config["head_dim"]) == (2, None, 32)
    entries = unpack(tmp_path / "model.safetensors")[0]
    assert "lm_head.weight" not in entries
    assert entries["model.layers.1.mlp.up_proj.bias"][1] == [128]
    assert entries["model.layers.1.self_attn.k_proj.weight"][1] == [64, 64]


SLIDING, FULL = "sliding_attention", "full_attention"
WINDOWS = {"layer_types": ([SLIDING] * 5 + [FULL]) * 4, "sliding_window_pattern": 6}
QWEN_MOE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("model_type", "keys", "layers", "expected"),
    [
        (
            "gemma3_text",
            WINDOWS,
            None,
            {"layer_types": [SLIDING, FULL], "sliding_window_pattern": 2},
        ),
        (
            "gemma3_text",
            WINDOWS,
            3,
            {"layer_types": [SLIDING, SLIDING, FULL], "sliding_window_pattern": 3},
        ),
        (
            "gemma3_text",
            WINDOWS,
            7,
            {"layer_types": WINDOWS["layer_types"][:7], "sliding_window_pattern": 6},
        ),
        ("smollm3", {"no_rope_layers": [1, 1, 1, 0] * 6}, None, {"no_rope_layers": [1, 1, 1, 0]}),
        (
            "qwen3_moe",
            QWEN_MOE | {"mlp_only_layers": [17, 20]},
            None,
            {"mlp_only_layers": [1], "num_experts": 4, "num_experts_per_tok": 2},
        ),
        (
            "qwen2",
            {"use_sliding_window": True, "max_window_layers": 21},
            None,
            {"max_window_layers": 1},
        ),
        ("llama", {"num_key_value_heads": 32}, None, {"num_key_value_heads": 4}),
        ("llama", {"num_key_value_heads": 1}, None, {"num_key_value_heads": 1}),
    ],
)
def test_a_twin_has_a_block_of_each_kind(model_type, keys, layers, expected, tmp_path):
    config = twin(tmp_path, model_type, keys, layers=layers, hidden_size=64)
    assert {key: config[key] for key in expected} == expected


def test_the_factors_of_longrope_fit_the_twins_heads(tmp_path):
    factors = [1 + number / 64 for number in range(64)]
    scaling = {"type": "longrope", "short_factor": factors, "long_factor": factors}
    config = twin(tmp_path, "phi3", {"rope_scaling": scaling}, hidden_size=64)
    assert config["rope_scaling"]["long_factor"] == factors[::8]


def test_a_twin_says_that_it_is_not_quantized(tmp_path):
    with pytest.warns(uqff.UqffWarning, match="not quantized"):
        config = twin(tmp_path, "llama", {"quantization_config": {"quant_method": "fp8"}})
    assert "quantization_config" not in config


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": LARGE, "hidden_size": 64}, "config sets hidden_size to 4096; .* like="),
        ({"config": {"text_config": LARGE}, "layers": 2}, "num_hidden_layers to 24"),
        ({"config": {"num_experts": 64}, "experts": 4}, "num_experts to 64"),
        ({"like": {"model_type": "bert"}}, "'bert' is not described"),
        ({"like": TINY, "architecture": "qwen2"}, "leave the architecture out"),
        ({"like": TINY / "model.safetensors"}, "made from a config.json"),
        ({"like": {"model_type": "gemma3n", "text_config": {}}}, "only the text model"),
        ({"like": TINY, "hidden_size": 100}, "multiple of 8"),
        ({"big_endian": True}, "choose the format gguf"),
        ({"format": "gguf", "misalign": True}, "misaligned-tensor"),
    ],
)
def test_a_contradiction_is_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        uqff.make_model(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_twin_that_would_stay_large_is_refused(tmp_path):
    keys = {"model_type": "deepseek_v2", "n_routed_experts": 64, "n_shared_experts": 500}
    latent = dict.fromkeys(
        ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"], 64
    )
    with pytest.raises(ValueError, match=r"shared_experts.* would have the shape"):
        uqff.make_model(tmp_path, like=LARGE | keys | latent | {"moe_intermediate_size": 64})


def test_the_command_takes_a_config_as_an_editor_saves_it(cli, tmp_path):
    text = json.dumps(LARGE | {"model_type": "qwen2"}, indent=2).replace("\n", "\r\n")
    (tmp_path / "real.json").write_bytes(text.encode("utf-8-sig"))
    printed = cli("fixtures", "model", "-o", tmp_path / "a", "--like", tmp_path / "real.json")
    assert (printed.status, "qwen2 with" in printed.out) == (0, True)
    (tmp_path / "real.json").write_text('{"model_type": "qwen2"}')
    printed = cli("fixtures", "model", "-o", tmp_path / "b", "--like", tmp_path / "real.json")
    assert (printed.status, "real.json: " in printed.err) == (1, True)
