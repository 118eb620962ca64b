"""Experts in every form, models without a loader, and packed experts that are damaged."""

import json
import re
import shutil

import numpy as np
import pytest

import uqff
from tests.support import f32, pack, unpack, weights

SMALL = {"hidden_size": 64, "intermediate_size": 96, "heads": 2, "experts": 3, "layers": 1}


def rewrite(source, folder, entries, **settings):
    """Copy a model, with other tensors and with these keys of its config changed."""
    shutil.copytree(source, folder)
    (folder / "model.safetensors").write_bytes(pack(entries))
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


def as_entries(values):
    return {name: f32(array) for name, array in values.items()}


def quantize(source):
    export = source.with_name(f"{source.name}-export")
    uqff.quantize(source, export, "q8_0")
    return unpack(export / "q8_0-0.uqff")[0]


def stack_as_mlx(module, gate, up, down):
    stacks = {"gate": gate, "up": up, "down": down}
    return {f"{module}.switch_mlp.{name}_proj.weight": stack for name, stack in stacks.items()}


def fuse(module, gate, up, down):
    return {
        f"{module}.experts.gate_up_proj": np.hstack([gate, up]),
        f"{module}.experts.down_proj": down,
    }


def fuse_transposed(*arguments):
    return {name: stack.swapaxes(1, 2) for name, stack in fuse(*arguments).items()}


@pytest.mark.parametrize("form", [stack_as_mlx, fuse, fuse_transposed])
@pytest.mark.parametrize(
    ("architecture", "module", "matrices"),
    [
        ("qwen3_moe", "mlp", "gate_proj up_proj down_proj"),
        ("mixtral", "block_sparse_moe", "w1 w3 w2"),
        ("lfm2_moe", "feed_forward", "w1 w3 w2"),
    ],
)
def test_experts_in_any_form_give_the_same_export(architecture, module, matrices, form, tmp_path):
    uqff.make_model(source := tmp_path / "source", architecture, **SMALL)
    values, module = weights(source), f"model.layers.0.{module}"
    stacks = [
        np.stack([values.pop(f"{module}.experts.{n}.{matrix}.weight") for n in range(3)])
        for matrix in matrices.split()
    ]
    other = rewrite(source, tmp_path / "other", as_entries(values | form(module, *stacks)))
    assert quantize(other) == quantize(source)
    assert {finding.rule for finding in uqff.verify(other).findings} <= {"payload-aligned"}
    assert uqff.verify(tmp_path / "other-export", original=other).findings == ()


def test_gpt_oss_as_mlx_stacks_it_comes_back_interleaved(tmp_path):
    uqff.make_model(source := tmp_path / "source", "gpt_oss", **SMALL)
    values, key = weights(source), "model.layers.0.mlp.experts"
    for name, (fused, rows) in {
        "gate_proj": ("gate_up_proj", slice(0, None, 2)),
        "up_proj": ("gate_up_proj", slice(1, None, 2)),
        "down_proj": ("down_proj", slice(None)),
    }.items():
        values[f"{key}.{name}.weight"] = values[f"{key}.{fused}"].swapaxes(1, 2)[:, rows]
        values[f"{key}.{name}.bias"] = values[f"{key}.{fused}_bias"][:, rows]
    values = {name: array for name, array in values.items() if not re.search("_(proj|bias)$", name)}
    other = rewrite(source, tmp_path / "other", as_entries(values))
    uqff.convert(other, tmp_path / "export", "uqff")
    assert uqff.verify(tmp_path / "export", original=source).ok
    uqff.convert(tmp_path / "export", tmp_path / "back", "safetensors")
    assert unpack(tmp_path / "back/model.safetensors")[0] == unpack(source / "model.safetensors")[0]


@pytest.mark.parametrize("scales", [None, ("U8", (3, 64, 2), bytes(384)), f32(np.ones((3, 64, 3)))])
def test_packed_experts_without_fitting_scales_are_refused(scales, tmp_path):
    uqff.make_model(source := tmp_path / "source", "gpt_oss", **SMALL)
    entries, key = unpack(source / "model.safetensors")[0], "model.layers.0.mlp.experts.down_proj"
    del entries[key]
    entries[f"{key}_blocks"] = ("U8", (3, 64, 3, 16), bytes(3 * 64 * 3 * 16))
    entries |= {f"{key}_scales": scales} if scales else {}
    with pytest.raises(uqff.InvalidError, match="MXFP4 experts need") as caught:
        quantize(rewrite(source, tmp_path / "other", entries))
    assert (caught.value.rule, caught.value.tensor) == ("source-scales", f"{key}_blocks")


@pytest.mark.parametrize(
    ("model_type", "class_name", "warning"),
    [
        ("olmo2", "Olmo2ForCausalLM", "0.9.5 has no loader"),
        ("ministral3", "Ministral3ForCausalLM", "has no loader for the architecture 'ministral3'"),
        ("voxtral_realtime", "VoxtralRealtimeForConditionalGeneration", "go with params.json"),
    ],
)
def test_a_model_without_a_loader_gets_a_warning_and_no_command(
    model_type, class_name, warning, tmp_path
):
    uqff.make_model(source := tmp_path / "source", "mistral", config={"head_dim": 32}, **SMALL)
    entries = unpack(source / "model.safetensors")[0]
    other = rewrite(
        source, tmp_path / "other", entries, model_type=model_type, architectures=[class_name]
    )
    with pytest.warns(uqff.UqffWarning, match=warning):
        assert uqff.quantize(other, tmp_path / "export", "q8_0").commands == ()


def test_a_text_model_that_the_loader_takes_for_another_gets_a_warning(tmp_path):
    uqff.make_model(source := tmp_path / "source", "qwen2", **SMALL)
    entries = unpack(source / "model.safetensors")[0]
    entries = {f"language_model.{name}": entry for name, entry in entries.items()}
    other = rewrite(source, tmp_path / "other", entries)
    config = {
        "model_type": "llava",
        "text_config": json.loads((source / "config.json").read_text()),
    }
    (other / "config.json").write_text(json.dumps(config))
    with pytest.warns(uqff.UqffWarning, match="will refuse this qwen2"):
        quantize(other)
