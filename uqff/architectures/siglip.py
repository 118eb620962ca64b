"""A SigLIP vision tower for generated models. It has one small size, whatever the text model's."""

from typing import Any

from uqff.quant.codec import Shape

EXAMPLE_WIDTH = 64
_MLP_WIDTH, _IMAGE_SIZE, _PATCH_SIZE = 128, 32, 8

EXAMPLE_CONFIG: dict[str, Any] = {
    "model_type": "siglip_vision_model",
    "hidden_size": EXAMPLE_WIDTH,
    "intermediate_size": _MLP_WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": _IMAGE_SIZE,
    "patch_size": _PATCH_SIZE,
    "vision_use_head": False,
}
EXAMPLE_PREPROCESSING: dict[str, Any] = {
    "size": {"height": _IMAGE_SIZE, "width": _IMAGE_SIZE},
    "do_convert_rgb": True,
    "do_resize": True,
    "resample": 2,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def list_example_shapes(prefix: str) -> dict[str, Shape]:
    """Return the tower's tensors, named as in published checkpoints."""
    width, block = EXAMPLE_WIDTH, "encoder.layers.0."
    weights: dict[str, Shape] = {
        "embeddings.patch_embedding": (width, 3, _PATCH_SIZE, _PATCH_SIZE),
        **{f"{block}self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")},
        f"{block}mlp.fc1": (_MLP_WIDTH, width),
        f"{block}mlp.fc2": (width, _MLP_WIDTH),
        f"{block}layer_norm1": (width,),
        f"{block}layer_norm2": (width,),
        "post_layernorm": (width,),
    }
    patches = (_IMAGE_SIZE // _PATCH_SIZE) ** 2
    return {
        **{f"{prefix}{key}.weight": shape for key, shape in weights.items()},
        **{f"{prefix}{key}.bias": shape[:1] for key, shape in weights.items()},
        f"{prefix}embeddings.position_embedding.weight": (patches, width),
    }
