"""The vision tower of a generated Gemma 3. It has one small size, whatever the size of the text model."""

from typing import Any

from uqff.quant.codec import Shape
from uqff.testing import tokenizer

_WIDTH, _INNER, _IMAGE, _PATCH, _TOKENS = 64, 128, 32, 8, 4

CONFIG: dict[str, Any] = {
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": _WIDTH,
        "intermediate_size": _INNER,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": _IMAGE,
        "patch_size": _PATCH,
        "vision_use_head": False,
    },
    "mm_tokens_per_image": _TOKENS,
    "boi_token_index": tokenizer.IMAGE_START_ID,
    "eoi_token_index": tokenizer.IMAGE_END_ID,
    "image_token_index": tokenizer.IMAGE_ID,
}

FILES: dict[str, dict[str, Any]] = {
    "preprocessor_config.json": {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": _IMAGE, "width": _IMAGE},
        "do_convert_rgb": True,
        "do_resize": True,
        "resample": 2,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    },
    "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": _TOKENS},
}


def tensors(text_width: int) -> dict[str, Shape]:
    """Named as in published checkpoints."""
    tower, block = "vision_tower.vision_model.", "encoder.layers.0."
    biased: dict[str, Shape] = {
        "embeddings.patch_embedding": (_WIDTH, 3, _PATCH, _PATCH),
        **{f"{block}self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in ("q", "k", "v", "out")},
        f"{block}mlp.fc1": (_INNER, _WIDTH),
        f"{block}mlp.fc2": (_WIDTH, _INNER),
        f"{block}layer_norm1": (_WIDTH,),
        f"{block}layer_norm2": (_WIDTH,),
        "post_layernorm": (_WIDTH,),
    }
    return {
        **{f"{tower}{key}.weight": shape for key, shape in biased.items()},
        **{f"{tower}{key}.bias": shape[:1] for key, shape in biased.items()},
        f"{tower}embeddings.position_embedding.weight": ((_IMAGE // _PATCH) ** 2, _WIDTH),
        "multi_modal_projector.mm_input_projection_weight": (_WIDTH, text_width),
        "multi_modal_projector.mm_soft_emb_norm.weight": (_WIDTH,),
    }
