import json

import ml_dtypes
import numpy as np
import pytest

import uqff
from tests.support import checkpoint, f32, unpack

RNG = np.random.default_rng(0)
CODES = RNG.normal(0, 50, (20, 96)).astype(ml_dtypes.float8_e4m3fn)
WEIGHT = ("F8_E4M3", CODES.shape, CODES.tobytes())
FP8 = {"quant_method": "fp8", "weight_block_size": [8, 64]}
GRID = RNG.uniform(0.001, 0.01, (3, 2)).astype(np.float32)
ROWS = RNG.uniform(0.001, 0.01, (20, 1)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "scales", "factors"),
    [
        ("weight_scale_inv", GRID, np.kron(GRID, np.ones((8, 64), np.float32))[:20, :96]),
        ("weight_scale", np.float32(0.003), np.float32(0.003)),
        ("weight_scale_inv", np.float32([0.003]), np.float32(0.003)),
        ("weight_scale", ROWS, ROWS),
    ],
    ids=["blocks", "scalar", "one", "rows"],
)
def test_fp8_scales_are_multiplied_in(tmp_path, name, scales, factors, monkeypatch):
    monkeypatch.setattr("uqff.core.view.UNIT", 250)
    entries = {"fc.weight": WEIGHT, f"fc.{name}": f32(scales), "fc.input_scale": f32(1)}
    folder = checkpoint(tmp_path / "source", entries, quantization_config=FP8)
    result = uqff.quantize(folder, tmp_path / "out", "q8_0", pin={"fc": "f32"})
    assert (
        unpack(tmp_path / "out/q8_0-0.uqff")[0]["fc.weight"][2]
        == f32(CODES.astype(np.float32) * factors)[2]
    )
    assert {entry.name for entry in result.dropped} == entries.keys() - {"fc.weight"}
    assert unpack(tmp_path / "out/residual.safetensors")[0] == {}
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())


def test_each_fused_expert_gets_its_own_scales(tmp_path):
    codes = {"gate_up_proj": np.ones((2, 64, 32)), "down_proj": np.ones((2, 32, 32))}
    scales = {"gate_up_proj": [[[1], [2]], [[3], [4]]], "down_proj": [5, 6]}
    entries = {f"m.experts.{name}_scale_inv": f32(values) for name, values in scales.items()}
    entries |= {
        f"m.experts.{name}": ("F8_E4M3", ones.shape, b"\x38" * ones.size)
        for name, ones in codes.items()
    }
    folder = checkpoint(
        tmp_path / "source", entries, quantization_config=FP8 | {"weight_block_size": [32, 32]}
    )
    uqff.quantize(folder, tmp_path / "out", "q8_0", pin={".": "f32"})
    found = {
        name[10:-12]: np.unique(array).tolist()
        for name, array in uqff.load(tmp_path / "out").items()
    }
    assert found == {
        "0.gate": [1],
        "0.up": [2],
        "1.gate": [3],
        "1.up": [4],
        "0.down": [5],
        "1.down": [6],
    }


INTEGERS = ("I8", [4, 32], bytes(128))


@pytest.mark.parametrize(
    ("entries", "settings", "rule", "message"),
    [
        ({"fc.weight": WEIGHT}, FP8, "source-scales", "has none"),
        (
            {"fc.weight": WEIGHT, "fc.weight_scale_inv": f32(GRID.T)},
            FP8,
            "source-scales",
            r"\[2, 3\]",
        ),
        ({"fc.qweight": INTEGERS}, {"quant_method": "gptq"}, "source-method", "gptq"),
        ({"fc.qweight": INTEGERS}, {"quant_method": "awq"}, "source-method", "awq"),
        ({"fc.qweight": INTEGERS}, None, "source-method", "GPTQ or AWQ"),
        (
            {"fc.weight": INTEGERS, "fc.weight.absmax": f32([1])},
            None,
            "source-method",
            "bitsandbytes",
        ),
        ({"fc.weight": INTEGERS, "fc.weight_scale": f32(1)}, None, "source-method", "not FP8"),
        ({"up_proj.weight": INTEGERS, "up_proj.scales": f32([1])}, None, "source-method", "MLX"),
        *[
            (
                {"fc.weight": WEIGHT, f"fc.{name}": f32(0.01)},
                None,
                "source-method",
                "not named weight_scale",
            )
            for name in ("scale", "scale_weight", "qscale_weight", "weight.scale")
        ],
        ({"fc.weight": INTEGERS, "fc.scales": f32([1])}, {"bits": 4}, "source-method", "not FP8"),
        (
            {"fc.weight._data": INTEGERS, "fc.weight._scale": f32(1)},
            None,
            "source-method",
            "not FP8",
        ),
        (
            {"fc.weight": WEIGHT, "fc.weight_scale": ("U8", [20, 1], bytes(20))},
            FP8,
            "source-scales",
            "not floats",
        ),
    ],
)
def test_scales_are_never_ignored(tmp_path, entries, settings, rule, message):
    folder = checkpoint(tmp_path / "source", entries, quantization_config=settings)
    with pytest.raises(uqff.UqffError, match=message) as caught:
        uqff.quantize(folder, tmp_path / "out", "q8_0")
    assert caught.value.rule == rule


def test_a_method_that_only_the_text_model_declares_counts(tmp_path):
    folder = checkpoint(
        tmp_path / "source", {"fc.weight": WEIGHT}, text_config={"quantization_config": FP8}
    )
    with pytest.raises(uqff.InvalidError, match="has none"):
        uqff.quantize(folder, tmp_path / "out", "q8_0")


def test_a_learned_scale_beside_a_mask_or_an_index_table_is_no_quantization(tmp_path):
    plain = {
        "attn.position_index": ("I64", [2, 2], bytes(32)),
        "attn.bias": INTEGERS,
        "attn.logit_scale": f32([2]),
    }
    uqff.quantize(
        checkpoint(tmp_path / "source", {"fc.weight": WEIGHT, **plain}), tmp_path / "out", "q8_0"
    )
    assert unpack(tmp_path / "out/residual.safetensors")[0].keys() == plain.keys()


@pytest.mark.filterwarnings("ignore:.*has no config.json")
def test_scales_that_were_saved_as_uqff_are_multiplied_in(tmp_path):
    uqff.save(tmp_path / "saved.uqff", {"fc.weight": CODES, "fc.weight_scale": ROWS})
    uqff.quantize(tmp_path / "saved.uqff", tmp_path / "out", "q8_0", pin={"fc": "f32"})
    assert (
        unpack(tmp_path / "out/q8_0-0.uqff")[0]["fc.weight"][2]
        == f32(CODES.astype(np.float32) * ROWS)[2]
    )


def test_load_applies_the_scales_if_it_is_given_a_dtype(tmp_path):
    entries = {"fc.weight": WEIGHT, "fc.weight_scale": f32(ROWS), "fc.input_scale": f32(1)}
    folder = checkpoint(tmp_path / "source", entries, quantization_config=FP8)
    expected = CODES.astype(np.float32) * ROWS
    for dtype in (np.float32, ml_dtypes.bfloat16):
        found = uqff.load(folder, dtype=dtype)
        assert found.keys() == {"fc.weight"}
        assert found["fc.weight"].tobytes() == expected.astype(dtype).tobytes()
    with uqff.open(folder, layout="hf") as model:
        assert np.array_equal(model["fc.weight"].numpy(), expected)
    stored = uqff.load(folder)
    assert (stored.keys(), stored["fc.weight"].tobytes()) == (entries.keys(), CODES.tobytes())
