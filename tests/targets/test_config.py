"""The config that mistral.rs gets. tests/interop/test_published.py holds these rules to it."""

import pytest

import uqff
from tests.sources.published import edit, read

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def export(tmp_path, architecture, without=(), **keys):
    uqff.make_model(tmp_path / "source", architecture, hidden_size=64)
    edit(tmp_path / "source/config.json", without, **keys)
    uqff.quantize(tmp_path / "source", tmp_path / "out", "q8_0")
    return read(tmp_path / "out/config.json")


@pytest.mark.parametrize(
    ("architecture", "without", "keys", "expected"),
    [
        ("llama", ["rope_theta"], {"rope_parameters": {"rope_theta": 7.0}}, {"rope_theta": 7.0}),
        ("llama", ["rope_theta", "hidden_act"], {}, {"rope_theta": 1e4, "hidden_act": "silu"}),
        ("llama", ["architectures"], {}, {"architectures": ["LlamaForCausalLM"]}),
        ("llama", [], {"rope_scaling": {"rope_type": "default"}}, {"rope_scaling": None}),
        (
            "llama",
            [],
            {"rope_scaling": {"type": "linear", "factor": 2}},
            {"rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2}},
        ),
        (
            "qwen2",
            [],
            {"layer_types": 5 * ["full_attention"]},
            {"layer_types": 2 * ["full_attention"]},
        ),
        ("qwen3", [], {"sliding_window": 8}, {"sliding_window": None}),
        ("qwen3_moe", ["num_experts"], {"num_local_experts": 4}, {"num_experts": 4}),
        ("deepseek_v3", ["scoring_func"], {}, {"scoring_func": "sigmoid"}),
        ("gemma", [], {"hidden_act": "gelu"}, {"hidden_act": "gelu_pytorch_tanh"}),
    ],
)
def test_a_setting_is_spelled_as_its_loader_reads_it(
    tmp_path, architecture, without, keys, expected
):
    config = export(tmp_path, architecture, without, **keys)
    assert {key: config[key] for key in expected} == expected
    assert uqff.verify(tmp_path / "out").findings == ()


def test_a_size_that_a_script_computed_becomes_a_whole_number(tmp_path):
    assert (
        repr(export(tmp_path, "llama", max_position_embeddings=64.0)["max_position_embeddings"])
        == "64"
    )


def test_a_nested_text_config_is_spelled_in_its_place(tmp_path):
    uqff.make_model(tmp_path / "source", "gemma3", hidden_size=64)
    text = read(tmp_path / "source/config.json")["text_config"]
    text["rope_parameters"] = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 3.0},
    }
    edit(tmp_path / "source/config.json", text_config=text)
    uqff.quantize(tmp_path / "source", tmp_path / "out", "q8_0")
    text = read(tmp_path / "out/config.json")["text_config"]
    assert (text["rope_theta"], text["rope_local_base_freq"]) == (5.0, 3.0)
    assert text["rope_scaling"] == {"rope_type": "linear", "factor": 8.0}


@pytest.mark.parametrize(
    ("architecture", "keys", "cause"),
    [
        ("qwen2", {"rope_scaling": YARN}, "no rope scaling 'yarn'"),
        ("llama", {"rope_parameters": YARN}, "no rope scaling 'yarn'"),
        ("llama", {"rope_theta": None}, "rope_theta is None"),
        ("llama", {"rms_norm_eps": "1e-5"}, "rms_norm_eps is '1e-5'"),
        ("llama", {"hidden_act": "gelu_fast"}, "no activation 'gelu_fast'"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "not do its task"),
        ("gemma2", {"layer_types": 2 * ["full_attention"]}, "ignores that layer_types"),
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            "sliding_window to all blocks",
        ),
    ],
)
def test_the_job_and_verify_name_a_setting_that_is_lost(tmp_path, architecture, keys, cause):
    with pytest.warns(uqff.UqffWarning, match=cause) as caught:
        export(tmp_path, architecture, **keys)
    (finding,) = uqff.verify(tmp_path / "out").findings
    assert [finding.message] == [str(warning.message) for warning in caught]
