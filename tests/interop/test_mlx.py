"""mlx_lm runs what we write, and we read what it writes."""

import json

import numpy as np
import pytest

import uqff
from tests.interop import mistral_rs, mlx_lm_runs, saved_models
from tests.interop.mlx_lm_runs import RECIPES, TOKENS, compute_logits
from tests.peers import need, smollm2
from tests.support import TINY, checkpoint, relative_rmse, unpack
from uqff.architectures.mlx_forms import MLX_FORMS

pytestmark = pytest.mark.peer

EXACT = 2e-3
"""How far logits may differ in float32, as a share of their spread. The two GELUs differ most."""

_YARN = {"type": "yarn", "factor": 1.0}
_LONG = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [1.0] * 16}
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "heads": 2}
READ_ONLY = {
    "deepseek_v2": _SIZES | {"config": {"rope_scaling": _YARN}},
    "phimoe": _SIZES
    | {
        "config": {
            "attention_bias": True,
            "lm_head_bias": True,
            "rope_scaling": _LONG | {"short_mscale": 1.0, "long_mscale": 1.0},
        }
    },
}


def compute_expected_logits(folder):
    torch, transformers = need("torch"), need("transformers")
    model_class = getattr(
        transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0]
    )
    model, notes = model_class.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not notes["missing_keys"], notes
    with torch.no_grad():
        return model(torch.tensor(TOKENS)).logits.numpy()


def read_model_type(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", config)["model_type"]


def measure_distance(found, expected):
    return np.abs(found - expected).max() / expected.std()


def test_every_form_is_run():
    assert {name for name, form in MLX_FORMS.items() if form.config} <= RECIPES.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_mlx_lm_computes_what_transformers_does_in_both_directions(name, tmp_path):
    source, dense, ours, theirs, back = (tmp_path / word for word in "sdotb")
    saved_models.build(RECIPES[name]).save_pretrained(source)
    saved_models.write_side_files(RECIPES[name], source)
    uqff.convert(source, dense, "mlx", dtype="f32", strict=True)
    assert measure_distance(compute_logits(dense), compute_expected_logits(source)) < EXACT

    uqff.quantize(source, ours, "afq4", to="mlx", pin={"down|w2": "afq6"}, strict=True)
    assert uqff.verify(ours, original=source).ok
    mlx_lm_runs.convert(dense, theirs, quantize=True, q_bits=4, q_group_size=32)
    for folder in (ours, theirs):
        uqff.convert(folder, back, "safetensors", dtype="f32", force=True, strict=True)
        assert measure_distance(compute_expected_logits(back), compute_logits(folder)) < EXACT
        assert read_model_type(back) == read_model_type(source)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "mistral3", "gemma4"])
def test_the_text_model_is_read_from_what_mlx_lm_makes_of_several_towers(name, tmp_path):
    recipe, source = saved_models.RECIPES[name], tmp_path / "source"
    saved_models.build(recipe).save_pretrained(source)
    saved_models.write_side_files(recipe, source)
    config = json.loads((source / "config.json").read_text())
    uqff.convert(source, tmp_path / "dense", "mlx")  # for a config that mlx_lm reads rightly
    text_config = json.loads((tmp_path / "dense/config.json").read_text())
    text_config["model_type"] = read_model_type(source)
    config |= {"text_config": text_config, "vocab_size": text_config["vocab_size"]}
    (source / "config.json").write_text(json.dumps(config))

    theirs = mlx_lm_runs.convert(source, tmp_path / "theirs", quantize=True, q_group_size=32)
    assert uqff.verify(theirs, original=source).ok
    uqff.convert(theirs, tmp_path / "back", "safetensors", dtype="f32", strict=True)
    assert (
        measure_distance(compute_expected_logits(tmp_path / "back"), compute_logits(theirs)) < EXACT
    )


@pytest.mark.parametrize("name", READ_ONLY)
def test_architectures_that_are_only_read_get_their_tensors_back(name, tmp_path):
    uqff.make_model(source := tmp_path / "source", name, **READ_ONLY[name])
    theirs = mlx_lm_runs.convert(source, tmp_path / "theirs", quantize=True, q_bits=8)
    found, expected = (uqff.load(folder, dtype="f32") for folder in (theirs, source))
    assert found.keys() == expected.keys()
    assert all(relative_rmse(found[key], expected[key]) < 0.02 for key in expected)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (4, 128), (5, 64), (6, 32), (8, 64)])
def test_values_are_those_of_dequantize(bits, group, dtype, tmp_path):
    mx, settings = mlx_lm_runs.core(), {"bits": bits, "group_size": group}
    values = mx.array(np.random.default_rng(bits).normal(size=(24, 256))).astype(getattr(mx, dtype))
    codes, scales, biases = mx.quantize(values, **settings)
    folder = checkpoint(tmp_path / "source", {}, quantization=settings)
    tensors = {"fc.weight": codes, "fc.scales": scales, "fc.biases": biases}
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    expected = mx.dequantize(
        codes, scales.astype(mx.float32), biases.astype(mx.float32), **settings
    )
    found = uqff.load(folder, dtype="f32")["fc.weight"]
    np.testing.assert_allclose(found, np.array(expected), rtol=0, atol=5e-7)  # MLX may fuse


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_the_other_modes_are_refused_by_name(mode, tmp_path):
    mlx_lm_runs.convert(TINY, tmp_path / "source", quantize=True, q_mode=mode)
    with pytest.raises(uqff.UnsupportedError, match=f"MLX in the mode '{mode}'"):
        uqff.quantize(tmp_path / "source", tmp_path / "out", "q8_0")


def test_mistralrs_runs_the_very_layers_of_mlx_lm(tmp_path):
    source = mlx_lm_runs.convert(TINY, tmp_path / "source", quantize=True, q_bits=8)
    uqff.convert(source, tmp_path / "export", "uqff", strict=True)
    stored = {data for *_, data in unpack(tmp_path / "export/afq8-0.uqff")[0].values()}
    entries = unpack(source / "model.safetensors")[0]
    assert all(entries[name][2] in stored for name in entries if "norm" not in name)
    uqff.convert(source, tmp_path / "dense", "safetensors", dtype="f32")
    found, expected = (
        mistral_rs.log_probabilities(model)
        for model in (mistral_rs.load(tmp_path / "export"), mistral_rs.runner(tmp_path / "dense"))
    )
    assert np.abs(found - expected).max() < 0.05  # a misplaced layer moves some by more than 1


def test_smollm2_says_paris(tmp_path):
    uqff.quantize(smollm2(), tmp_path, "afq4", to="mlx", strict=True)
    mlx_lm_runs.core()
    mlx_lm = need("mlx_lm")
    model, tokenizer = mlx_lm.load(str(tmp_path))
    # The template's system prompt would double the time, at a few tokens a second.
    question = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    assert "Paris" in mlx_lm.generate(model, tokenizer, question, max_tokens=6)
