"""Small vision towers and projectors, for the twins of multimodal models.

A description knows its other towers by their prefixes alone, which is enough to convert them. To
generate a model, every tensor must be listed. So each function here gives the towers of one family
a single block of one small size, whatever the real sizes are, and lists their tensors.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from uqff.architectures import siglip
from uqff.architectures.description import Architecture
from uqff.architectures.registry import find_architecture, read_settings
from uqff.architectures.settings import Settings
from uqff.architectures.towers import read_nested
from uqff.core.model import Config
from uqff.quant.codec import Shape

Shapes: TypeAlias = dict[str, Shape]

_SIZES: Config = {
    key: value
    for key, value in siglip.EXAMPLE_CONFIG.items()
    if key not in ("model_type", "vision_use_head")
}
_WIDTH, _MLP_WIDTH = _SIZES["hidden_size"], _SIZES["intermediate_size"]
_HEADS, _IMAGE, _PATCH = _SIZES["num_attention_heads"], _SIZES["image_size"], _SIZES["patch_size"]
_PATCH_COUNT = (_IMAGE // _PATCH) ** 2
_MERGE = 2  # a projector joins a square of so many patches each way into one token
_MERGED_WIDTH = _WIDTH * _MERGE**2


class SmallTowers(NamedTuple):
    """The towers of a twin."""

    keys: Config  # to set at the outer level of its config
    shapes: Shapes


def _list_plain(prefix: str, weights: Shapes) -> Shapes:
    return {f"{prefix}{key}.weight": shape for key, shape in weights.items()}


def _list_biased(prefix: str, weights: Shapes, has_bias: bool = True) -> Shapes:
    biases = {f"{prefix}{key}.bias": shape[:1] for key, shape in weights.items() if has_bias}
    return _list_plain(prefix, weights) | biases


def _list_attention(key: str) -> Shapes:
    return {f"{key}.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"}


def _list_mlp(up: str, down: str) -> Shapes:
    return {up: (_MLP_WIDTH, _WIDTH), down: (_WIDTH, _MLP_WIDTH)}


def _list_gated_mlp(key: str, inputs: int, width: int, outputs: int) -> Shapes:
    widening: Shapes = {f"{key}.{name}_proj": (width, inputs) for name in ("gate", "up")}
    return widening | {f"{key}.down_proj": (outputs, width)}


def _list_norms(*keys: str) -> Shapes:
    return dict.fromkeys(keys, (_WIDTH,))


def _restate_vision(whole: Settings, **sizes: object) -> Config:
    return {"vision_config": {**read_nested(whole, "vision_config").config, **sizes}}


def _is_on(whole: Settings, key: str, default: bool) -> bool:
    return bool(whole.config.get(key, default))


def _list_two_step_projector(whole: Settings, text: Settings, has_bias_by_default: bool) -> Shapes:
    weights: Shapes = {"linear_1": (text.hidden, _WIDTH), "linear_2": (text.hidden, text.hidden)}
    has_bias = _is_on(whole, "multimodal_projector_bias", has_bias_by_default)
    return _list_biased("multi_modal_projector.", weights, has_bias)


def _shrink_llava(whole: Settings, text: Settings) -> SmallTowers:
    """The tower is CLIP's, which differs from SigLIP's by a class token and one more norm."""
    prefix = "vision_tower.vision_model."
    shapes = siglip.list_example_shapes(prefix) | _list_biased(prefix, _list_norms("pre_layrnorm"))
    del shapes[f"{prefix}embeddings.patch_embedding.bias"]
    shapes[f"{prefix}embeddings.class_embedding"] = (_WIDTH,)
    shapes[f"{prefix}embeddings.position_embedding.weight"] = (_PATCH_COUNT + 1, _WIDTH)
    keys = _restate_vision(whole, model_type="clip_vision_model", **_SIZES)
    keys |= {"vision_feature_layer": -1, "image_seq_length": _PATCH_COUNT}
    return SmallTowers(keys, shapes | _list_two_step_projector(whole, text, True))


def _shrink_llava_next(whole: Settings, text: Settings) -> SmallTowers:
    keys, shapes = _shrink_llava(whole, text)
    grids = [[_IMAGE, 2 * _IMAGE], [2 * _IMAGE, _IMAGE]]
    keys |= {"image_grid_pinpoints": grids}
    return SmallTowers(keys, shapes | {"image_newline": (text.hidden,)})


def _shrink_idefics2(whole: Settings, text: Settings) -> SmallTowers:
    """A resampler lets a few learned tokens attend to all the patches."""
    hidden, latents, block = text.hidden, 4, "perceiver_resampler.layers.0."
    norms = ("input_latents_norm", "input_context_norm", "post_attention_layernorm")
    weights: Shapes = {
        **_list_gated_mlp(
            "modality_projection", _WIDTH, text.get_size("intermediate_size"), hidden
        ),
        **{f"{block}self_attn.{name}_proj": (_WIDTH, hidden) for name in "qkv"},
        f"{block}self_attn.o_proj": (hidden, _WIDTH),
        **_list_gated_mlp(f"{block}mlp", hidden, 4 * hidden, hidden),
        **{block + name: (hidden,) for name in norms},
        "perceiver_resampler.norm": (hidden,),
    }
    shapes = siglip.list_example_shapes("model.vision_model.")
    shapes |= _list_plain("model.connector.", weights)
    shapes["model.connector.perceiver_resampler.latents"] = (latents, hidden)
    resampler = {
        **read_nested(whole, "perceiver_config").config,
        "hidden_size": hidden,
        "resampler_depth": 1,
        "resampler_n_latents": latents,
        "resampler_n_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "resampler_head_dim": _WIDTH // _HEADS,
    }
    return SmallTowers(_restate_vision(whole, **_SIZES) | {"perceiver_config": resampler}, shapes)


def _shrink_idefics3(whole: Settings, text: Settings) -> SmallTowers:
    shapes = siglip.list_example_shapes("model.vision_model.")
    shapes["model.connector.modality_projection.proj.weight"] = (text.hidden, _MERGED_WIDTH)
    return SmallTowers(_restate_vision(whole, **_SIZES) | {"scale_factor": _MERGE}, shapes)


def _shrink_lfm2_vl(whole: Settings, text: Settings) -> SmallTowers:
    """The tower is SigLIP 2's, which embeds a patch with a matrix in place of a convolution."""
    prefix, projector = "model.vision_tower.vision_model.", "model.multi_modal_projector."
    shapes = siglip.list_example_shapes(prefix)
    shapes[f"{prefix}embeddings.patch_embedding.weight"] = (_WIDTH, 3 * _PATCH**2)
    weights: Shapes = {"linear_1": (_WIDTH, _MERGED_WIDTH), "linear_2": (text.hidden, _WIDTH)}
    shapes |= _list_biased(projector, weights, _is_on(whole, "projector_bias", True))
    if _is_on(whole, "projector_use_layernorm", True):
        shapes |= _list_biased(projector, {"layer_norm": (_MERGED_WIDTH,)})
    keys = _restate_vision(whole, **_SIZES, num_patches=_PATCH_COUNT, vision_use_head=False)
    keys |= {"downsample_factor": _MERGE, "projector_hidden_size": _WIDTH}
    return SmallTowers(keys | {"vision_feature_layer": -1}, shapes)


def _shrink_mistral3(whole: Settings, text: Settings) -> SmallTowers:
    block = {
        **_list_attention("attention"),
        **_list_gated_mlp("feed_forward", _WIDTH, _MLP_WIDTH, _WIDTH),
        **_list_norms("attention_norm", "ffn_norm"),
    }
    front: Shapes = {"patch_conv": (_WIDTH, 3, _PATCH, _PATCH), **_list_norms("ln_pre")}
    merger: Shapes = {"patch_merger.merging_layer": (_WIDTH, _MERGED_WIDTH), **_list_norms("norm")}
    shapes = {
        **_list_plain("vision_tower.", front),
        **_list_plain("vision_tower.transformer.layers.0.", block),
        **_list_plain("multi_modal_projector.", merger),
        **_list_two_step_projector(whole, text, False),
    }
    keys = _restate_vision(whole, **_SIZES, head_dim=_WIDTH // _HEADS)
    return SmallTowers(keys | {"spatial_merge_size": _MERGE, "vision_feature_layer": -1}, shapes)


def _list_llama_vision_block(prefix: str, has_attention_bias: bool) -> Shapes:
    rest = _list_mlp("mlp.fc1", "mlp.fc2")
    rest |= _list_norms("input_layernorm", "post_attention_layernorm")
    attention = _list_biased(prefix, _list_attention("self_attn"), has_attention_bias)
    return attention | _list_biased(prefix, rest)


def _shrink_llama4(whole: Settings, text: Settings) -> SmallTowers:
    """Its MLP must be as wide as the patches that the adapter joins."""
    prefix, block = "vision_model.", "vision_model.model.layers.0."
    adapter: Shapes = {"fc1": (_WIDTH, _MERGED_WIDTH), "fc2": (_WIDTH, _WIDTH)}
    mlp: Shapes = {"fc1": (_MERGED_WIDTH, _WIDTH), "fc2": (_WIDTH, _MERGED_WIDTH)}
    shapes: Shapes = {
        f"{prefix}class_embedding": (_WIDTH,),
        f"{prefix}positional_embedding_vlm": (_PATCH_COUNT + 1, _WIDTH),
        f"{prefix}patch_embedding.linear.weight": (_WIDTH, 3 * _PATCH**2),
        **_list_biased(prefix, _list_norms("layernorm_pre", "layernorm_post")),
        **_list_llama_vision_block(block, has_attention_bias=True),
        **_list_biased(f"{block}mlp.", mlp),
        **_list_plain(f"{prefix}vision_adapter.mlp.", adapter),
        "multi_modal_projector.linear_1.weight": (text.hidden, _WIDTH),
    }
    widths = dict.fromkeys(
        ("projector_input_dim", "projector_output_dim", "vision_output_dim"), _WIDTH
    )
    sizes = (
        _SIZES | widths | {"intermediate_size": _MERGED_WIDTH, "pixel_shuffle_ratio": 1 / _MERGE}
    )
    return SmallTowers(_restate_vision(whole, **sizes), shapes)


def _shrink_mllama(whole: Settings, text: Settings) -> SmallTowers:
    """An image is cut into tiles, and each arrangement of tiles has embeddings of its own."""
    ratios, tiles = [[1, 1], [1, 2], [2, 1]], 2
    rows, positions, outputs = len(ratios) + 1, _PATCH_COUNT + 1, 2 * _WIDTH
    global_block = "global_transformer.layers.0."
    tower: Shapes = {
        "class_embedding": (_WIDTH,),
        "patch_embedding.weight": (_WIDTH, 3, _PATCH, _PATCH),
        "gated_positional_embedding.embedding": (positions, _WIDTH),
        "gated_positional_embedding.tile_embedding.weight": (rows, tiles * positions * _WIDTH),
        **{f"{key}_positional_embedding.gate": (1,) for key in ("gated", "pre_tile", "post_tile")},
        **{
            f"{key}_tile_positional_embedding.embedding.weight": (rows, tiles * _WIDTH)
            for key in ("pre", "post")
        },
        **_list_biased("", _list_norms("layernorm_pre", "layernorm_post")),
        **_list_llama_vision_block("transformer.layers.0.", has_attention_bias=False),
        **_list_llama_vision_block(global_block, has_attention_bias=False),
        **{f"{global_block}gate_{key}": (1,) for key in ("attn", "ffn")},
    }
    shapes = {f"vision_model.{name}": shape for name, shape in tower.items()}
    shapes |= _list_biased("", {"multi_modal_projector": (text.hidden, outputs)})
    keys = _restate_vision(
        whole,
        **_SIZES,
        attention_heads=_HEADS,
        num_global_layers=1,
        intermediate_layers_indices=[0],
        max_num_tiles=tiles,
        supported_aspect_ratios=ratios,
        vision_output_dim=outputs,
    )
    return SmallTowers(keys, shapes)


_QWEN_SIZES: Config = {
    "depth": 1,
    "num_heads": _HEADS,
    "patch_size": _PATCH,
    "temporal_patch_size": 2,
    "spatial_merge_size": _MERGE,
}
_QWEN_PATCHES: Shapes = {"patch_embed.proj": (_WIDTH, 3, 2, _PATCH, _PATCH)}
_QWEN_ATTENTION: Shapes = {
    "blocks.0.attn.qkv": (3 * _WIDTH, _WIDTH),
    "blocks.0.attn.proj": (_WIDTH, _WIDTH),
}


def _list_qwen_merger(first: str, second: str, text: Settings) -> Shapes:
    return {first: (_MERGED_WIDTH, _MERGED_WIDTH), second: (text.hidden, _MERGED_WIDTH)}


def _restate_qwen_vision(whole: Settings, text: Settings, **more: object) -> Config:
    widths = {
        "hidden_size": _WIDTH,
        "intermediate_size": _MLP_WIDTH,
        "out_hidden_size": text.hidden,
    }
    return _restate_vision(whole, **_QWEN_SIZES, **widths, **more)


def _shrink_qwen2_vl(whole: Settings, text: Settings) -> SmallTowers:
    biased = {
        **_QWEN_ATTENTION,
        **_list_mlp("blocks.0.mlp.fc1", "blocks.0.mlp.fc2"),
        **_list_norms("blocks.0.norm1", "blocks.0.norm2", "merger.ln_q"),
        **_list_qwen_merger("merger.mlp.0", "merger.mlp.2", text),
    }
    widths = {"embed_dim": _WIDTH, "mlp_ratio": _MLP_WIDTH // _WIDTH, "hidden_size": text.hidden}
    shapes = _list_plain("visual.", _QWEN_PATCHES) | _list_biased("visual.", biased)
    return SmallTowers(_restate_vision(whole, **_QWEN_SIZES, **widths), shapes)


def _shrink_qwen2_5_vl(whole: Settings, text: Settings) -> SmallTowers:
    plain = _QWEN_PATCHES | _list_norms("blocks.0.norm1", "blocks.0.norm2", "merger.ln_q")
    biased = {
        **_QWEN_ATTENTION,
        **_list_gated_mlp("blocks.0.mlp", _WIDTH, _MLP_WIDTH, _WIDTH),
        **_list_qwen_merger("merger.mlp.0", "merger.mlp.2", text),
    }
    keys = _restate_qwen_vision(whole, text, fullatt_block_indexes=[0], window_size=_IMAGE)
    return SmallTowers(keys, _list_plain("visual.", plain) | _list_biased("visual.", biased))


def _shrink_qwen3_5(whole: Settings, text: Settings) -> SmallTowers:
    biased = {
        **_QWEN_PATCHES,
        **_QWEN_ATTENTION,
        **_list_mlp("blocks.0.mlp.linear_fc1", "blocks.0.mlp.linear_fc2"),
        **_list_norms("blocks.0.norm1", "blocks.0.norm2", "merger.norm"),
        **_list_qwen_merger("merger.linear_fc1", "merger.linear_fc2", text),
    }
    shapes = _list_biased("model.visual.", biased)
    shapes["model.visual.pos_embed.weight"] = (_PATCH_COUNT, _WIDTH)
    return SmallTowers(
        _restate_qwen_vision(whole, text, num_position_embeddings=_PATCH_COUNT), shapes
    )


def _shrink_qwen3_vl(whole: Settings, text: Settings) -> SmallTowers:
    """Qwen3.5's tower, with one more merger that feeds the text model's first block."""
    keys, shapes = _shrink_qwen3_5(whole, text)
    keys["vision_config"]["deepstack_visual_indexes"] = [0]
    merger = _list_qwen_merger("linear_fc1", "linear_fc2", text) | {"norm": (_MERGED_WIDTH,)}
    return SmallTowers(keys, shapes | _list_biased("model.visual.deepstack_merger_list.0.", merger))


def _leave_out(whole: Settings, text: Settings) -> SmallTowers:
    """For a model whose towers are optional."""
    return SmallTowers({"vision_config": None, "audio_config": None}, {})


_SHRINKERS: dict[str, Callable[[Settings, Settings], SmallTowers]] = {
    "gemma4": _leave_out,
    "gemma4_unified": _leave_out,
    "idefics2": _shrink_idefics2,
    "idefics3": _shrink_idefics3,
    "smolvlm": _shrink_idefics3,
    "lfm2_vl": _shrink_lfm2_vl,
    "llama4": _shrink_llama4,
    "llava": _shrink_llava,
    "llava_next": _shrink_llava_next,
    "mistral3": _shrink_mistral3,
    "mllama": _shrink_mllama,
    "qwen2_vl": _shrink_qwen2_vl,
    "qwen2_5_vl": _shrink_qwen2_5_vl,
    "qwen3_vl": _shrink_qwen3_vl,
    "qwen3_vl_moe": _shrink_qwen3_vl,
    "qwen3_5": _shrink_qwen3_5,
    "qwen3_5_moe": _shrink_qwen3_5,
}
"""By `model_type`, a function of the settings of the whole model and of its small text model."""


def are_towers_listed(architecture: Architecture) -> bool:
    """Tell whether all the tensors of an architecture are known, so that one can be generated."""
    has_example = architecture.example_towers is not None
    return not architecture.towers or has_example or architecture.name in _SHRINKERS


def find_small_towers(config: Config) -> SmallTowers | None:
    """Return the small towers for a config whose text model is small already, if any are known."""
    architecture = find_architecture(config)
    shrink = None if architecture is None else _SHRINKERS.get(architecture.name)
    return None if shrink is None else shrink(Settings(config, {}), read_settings(config))
