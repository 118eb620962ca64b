"""Packing LoRA adapters for tiny-llama by hand, as PEFT lays them out."""

import json

import numpy as np

from tests.support import TINY, f32, pack, weights

BASE = weights()
QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
RANK, ALPHA = 3, 6


def make_factors(modules=(QUERY, DOWN), seed=0, base=BASE):
    """Return A and B for each module."""
    random = np.random.default_rng(seed)
    shapes = {module: base[f"{module}.weight"].shape for module in modules}
    return {
        module: tuple(
            random.normal(0, 0.05, shape).astype("f4")
            for shape in [(RANK, inputs), (outputs, RANK)]
        )
        for module, (outputs, inputs) in shapes.items()
    }


def name_factors(factors, template="base_model.model.{module}.lora_{half}.weight"):
    return {
        template.format(module=module, half=half): factor
        for module, pair in factors.items()
        for half, factor in zip("AB", pair, strict=True)
    }


def write_adapter(folder, tensors=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = name_factors(make_factors()) if tensors is None else tensors
    entries = {name: f32(values) for name, values in tensors.items()}
    (folder / "adapter_model.safetensors").write_bytes(pack(entries))
    usual = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}
    usual["base_model_name_or_path"] = str(TINY)
    (folder / "adapter_config.json").write_text(json.dumps(usual | config))
    return folder


def merge(factors, weight=1, base=BASE):
    """The merged weights, by the formula of LoRA in float64."""
    merged = dict(base)
    for module, (down, up) in factors.items():
        product = up.astype("f8") @ down
        merged[f"{module}.weight"] = base[f"{module}.weight"] + weight * ALPHA / RANK * product
    return merged
