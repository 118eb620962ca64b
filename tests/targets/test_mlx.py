"""`--to mlx`, as far as it shows without mlx_lm."""

import json

import numpy as np
import pytest

import uqff
from tests.support import REAL, ROOT, TINY, checkpoint, f32, hashes, unpack, weights
from uqff.architectures.mlx_forms import MLX_FORMS

ENTRIES = unpack(TINY / "model.safetensors")[0]


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def test_a_pin_gets_settings_of_its_own_and_no_layer_is_cut_by_a_shard(tmp_path):
    pin = {r"0\.mlp\.down": "afq8", "lm_head": "bf16"}
    uqff.quantize(TINY, tmp_path, "afq3", to="mlx", pin=pin, max_shard_size="40KB")
    assert read_config(tmp_path)["quantization"] == {
        "group_size": 64,
        "bits": 3,
        "mode": "affine",
        "model.layers.0.mlp.down_proj": {"group_size": 64, "bits": 8, "mode": "affine"},
    }
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shards.values())) > 1
    assert "lm_head.scales" not in shards
    for name in filter(lambda name: name.endswith(".scales"), shards):
        assert shards[name] == shards[name.replace(".scales", ".weight")]
    assert not uqff.verify(tmp_path, original=TINY).findings


def test_an_importance_matrix_changes_the_codes(tmp_path):
    uqff.quantize(TINY, tmp_path / "plain", "afq4", to="mlx")
    imatrix = REAL / "llama.cpp-9222/imatrix.gguf"
    uqff.quantize(TINY, tmp_path / "guided", "afq4", to="mlx", imatrix=imatrix)
    plain, guided = (unpack(tmp_path / f"{n}/model.safetensors")[0] for n in ("plain", "guided"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert plain[name][:2] == guided[name][:2]
    assert plain[name] != guided[name]


def test_the_head_is_most_exact_where_the_final_norm_has_its_largest_gains(tmp_path):
    original = weights()["lm_head.weight"]
    gains = np.ones(original.shape[1])
    gains[::16] = 30
    source = checkpoint(tmp_path / "source", ENTRIES | {"model.norm.weight": f32(gains)})
    uqff.quantize(source, tmp_path / "out", "afq4", to="mlx")
    errors = np.square(uqff.load(tmp_path / "out", dtype="f32")["lm_head.weight"] - original)
    assert errors[:, ::16].mean() < 0.8 * errors[:, 1::16].mean()


def test_a_folder_for_mlx_is_copied_as_it_is(tmp_path):
    uqff.quantize(TINY, tmp_path / "first", "afq4", to="mlx")
    uqff.convert(tmp_path / "first", tmp_path / "second", "mlx")
    assert hashes(tmp_path / "first") == hashes(tmp_path / "second")


def test_a_dense_folder_has_the_sources_values(tmp_path):
    uqff.convert(TINY, tmp_path, "mlx")
    assert all((weights(tmp_path)[name] == values).all() for name, values in weights().items())
    assert "quantization" not in read_config(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "q4k"}, "MLX has no type q4k"),
        ({"type": "afq4", "pin": {"down": "q8_0"}}, "MLX has no type q8_0"),
        ({"type": "afq4,afq8"}, "holds one model"),
        ({"mix": "Q4_K_M"}, "a mix has GGUF's types"),
        ({"type": "afq4", "name": "mine"}, "set names"),
    ],
)
def test_options_that_mlx_cannot_meet_are_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        uqff.quantize(TINY, tmp_path / "out", to="mlx", **options)


def test_other_types_need_a_fallback(tmp_path):
    with pytest.raises(uqff.UnsupportedError, match=r"MLX has no type q.k; --fallback afq8"):
        uqff.convert(REAL / "mistralrs-0.9.5/q4k", tmp_path, "mlx")
    uqff.convert(REAL / "mistralrs-0.9.5/q4k", tmp_path, "mlx", fallback="afq8")
    assert read_config(tmp_path)["quantization"]["bits"] == 8


def test_the_manual_names_every_architecture():
    rows = (ROOT / "docs/mlx.md").read_text("utf-8").split("| Written and read |")[1].splitlines()
    assert all(f"`{name}`" in rows[0 if form.config else 1] for name, form in MLX_FORMS.items())


def test_an_unknown_architecture_is_refused(tmp_path):
    source = checkpoint(tmp_path / "source", ENTRIES, model_type="new")
    with pytest.raises(uqff.UnsupportedError, match=r"'new', only for .*llama") as caught:
        uqff.quantize(source, tmp_path / "out", "afq4", to="mlx")
    assert caught.value.rule == "mlx-architecture"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_act": "gelu"}, "ignores that hidden_act is 'gelu'"),
        ({"model_type": "mistral", "sliding_window": 8}, "past 8 tokens"),
        (
            {"model_type": "gemma", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
            "has a head of its own|no rope scaling 'linear'",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Classification"),
    ],
)
def test_a_strict_job_refuses_what_mlx_lm_would_misread(config, message, tmp_path):
    source = checkpoint(tmp_path / "source", ENTRIES, **config)
    with pytest.raises(uqff.UqffError, match=message):
        uqff.quantize(source, tmp_path / "out", "afq4", to="mlx", strict=True)


def test_verify_finds_a_rope_that_mlx_lm_misses_and_convert_repairs_it(tmp_path):
    uqff.quantize(TINY, folder := tmp_path / "first", "afq4", to="mlx")
    config = read_config(folder) | {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    del config["rope_theta"]
    (folder / "config.json").write_text(json.dumps(config))
    (finding,) = uqff.verify(folder).findings
    assert (finding.rule, "rope_theta" in finding.message) == ("engine-runs", True)
    uqff.convert(folder, tmp_path / "second", "mlx")
    assert read_config(tmp_path / "second")["rope_theta"] == 5e5
