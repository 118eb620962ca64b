"""Weights that are too small for their type draw a warning, and are not called damaged."""

import numpy as np
import pytest

import uqff
from tests.support import checkpoint, f32, relative_rmse, weights
from uqff.quant.types import TYPES

UP = "model.layers.0.mlp.up_proj.weight"


def shrink(folder, factor, rows=slice(None)):
    arrays = weights()
    arrays[UP] = arrays[UP].copy()
    arrays[UP][rows] *= factor / arrays[UP].std()
    return checkpoint(folder, {name: f32(array) for name, array in arrays.items()}), arrays[UP]


@pytest.mark.parametrize("type", TYPES)
def test_the_warning_comes_exactly_when_the_layer_is_lost(tmp_path, type, recwarn):
    source, values = shrink(tmp_path / "source", 1e-8)
    uqff.quantize(source, tmp_path / "out", type)
    is_lost = relative_rmse(uqff.load(tmp_path / "out")[UP], values) > 0.9
    messages = [str(each.message) for each in recwarn if "too small" in str(each.message)]
    assert [f"'{UP}' are too small for {type}" in text for text in messages] == [True] * is_lost


@pytest.mark.parametrize("output", ["out", "out.gguf"])
def test_strict_refuses_it_and_verify_explains_it(tmp_path, output):
    source, _ = shrink(tmp_path / "source", 1e-6)
    with pytest.raises(uqff.InvalidError, match="wipes them to zeros"):
        uqff.quantize(source, tmp_path / output, "q8_0", strict=True)
    assert not (tmp_path / output).exists()
    with pytest.warns(uqff.UqffWarning, match="wipes them to zeros"):
        uqff.quantize(source, tmp_path / output, "q8_0")
    (finding,) = uqff.verify(tmp_path / output, original=source).findings
    assert (finding.severity, "too small for q8_0" in finding.message) == ("warning", True)


def test_a_cast_can_wipe_a_layer_too(tmp_path):
    source, _ = shrink(tmp_path / "source", 1e-9)
    uqff.convert(source, tmp_path / "wide.safetensors", dtype="bf16", strict=True)
    with pytest.warns(uqff.UqffWarning, match="too small for f16"):
        uqff.convert(source, tmp_path / "narrow.safetensors", dtype="f16")


@pytest.mark.parametrize(
    ("factor", "rows"), [(0, slice(None)), (1e-4, slice(None)), (1e-9, slice(8, None))]
)
def test_zeros_small_values_that_survive_and_dead_rows_are_fine(tmp_path, factor, rows):
    source, _ = shrink(tmp_path / "source", factor, rows)
    assert uqff.quantize(source, tmp_path / "out", "q8_0", strict=True).layers


def test_one_dead_expert_among_many_is_named(tmp_path):
    uqff.make_model(tmp_path, "qwen3_moe", hidden_size=64, experts=20, layers=1)
    arrays = uqff.load(tmp_path, dtype="f32")
    dead = "model.layers.0.mlp.experts.19.up_proj.weight"
    uqff.save(tmp_path / "model.safetensors", arrays | {dead: arrays[dead] * np.float32(1e-7)})
    with pytest.warns(uqff.UqffWarning, match=r"matrix 19 of '.*experts\.up_proj\.weight' are"):
        uqff.quantize(tmp_path, tmp_path / "out", "q8_0")
