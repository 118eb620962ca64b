"""LFM2, most of whose blocks hold a short convolution: dense, a mixture, or with a vision tower."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from uqff.architectures.config_reader import ConfigReader, assume_even_heads
from uqff.architectures.description import Architecture, MistralRsLoader, add_towers
from uqff.architectures.example import Dimensions
from uqff.architectures.modules import Attention
from uqff.architectures.parts import (
    NUMBERED_PROJECTIONS,
    ExpertForm,
    Experts,
    Linear,
    ModulePart,
    Parameter,
)
from uqff.architectures.roles import Role, Tower
from uqff.architectures.rope import read_rope
from uqff.architectures.settings import Settings
from uqff.architectures.towers import CLIP_RENAMES
from uqff.core.model import Config
from uqff.limits import MAX_BLOCKS_OR_EXPERTS

_ATTENTION = Attention(
    output_name="out_proj", head_norms=True, head_norm_names=("q_layernorm", "k_layernorm")
)
_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
}


def _has_attention(settings: Settings, block: int) -> bool:
    kind = settings.get_block_entry("layer_types", block)
    if kind is not None:
        return kind != "conv"
    return settings.get("full_attn_idxs") is None or block in settings.get_list("full_attn_idxs")


def _list_attention_or_convolution(settings: Settings, block: int) -> Iterator[ModulePart]:
    if _has_attention(settings, block):
        yield from _ATTENTION(settings, block)
        return
    hidden, role, has_bias = settings.hidden, Role.RECURRENT, settings.get_flag("conv_bias")
    yield Linear("conv.in_proj", role, 3 * hidden, hidden, has_bias)
    yield Parameter("conv.conv.weight", role, (hidden, 1, settings.get_size("conv_L_cache")))
    if has_bias:
        yield Parameter("conv.conv.bias", role, (hidden,))
    yield Linear("conv.out_proj", role, hidden, hidden, has_bias)


def _compute_mlp_width(settings: Settings) -> int:
    """The dense model states a nominal width, from which the true one is worked out."""
    key = "intermediate_size" if settings.get("block_ff_dim") is None else "block_ff_dim"
    width = settings.get_size(key)
    if not settings.get_flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if settings.get("block_ffn_dim_multiplier") is None:
        return width
    width = int(settings.get_real("block_ffn_dim_multiplier") * width)
    return width + -width % settings.get_size("block_multiple_of")


def _list_mlp(settings: Settings, width: int) -> Iterator[ModulePart]:
    yield Linear("feed_forward.w1", Role.GATE, width, settings.hidden)
    yield Linear("feed_forward.w3", Role.UP, width, settings.hidden)
    yield Linear("feed_forward.w2", Role.DOWN, settings.hidden, width)


def _make_example(sizes: Dimensions) -> dict[str, Any]:
    return {
        "layer_types": sizes.alternate("conv", "full_attention"),
        "norm_eps": 1e-5,
        "conv_L_cache": 3,
        "conv_bias": False,
        "block_auto_adjust_ff_dim": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    }


def _restate(settings: Settings) -> Config:
    """mistral.rs knows only the spelling of transformers 5, which the first models do not have."""
    blocks = range(settings.blocks)
    kinds = ["full_attention" if _has_attention(settings, block) else "conv" for block in blocks]
    keys: Config = {"layer_types": kinds}
    rope = read_rope(settings)
    if rope.get("rope_theta") != _DEFAULTS["rope_theta"]:
        keys["rope_parameters"] = {**rope.config, "rope_theta": rope.get("rope_theta")}
    return keys


_READER = ConfigReader(
    needed_keys=("num_key_value_heads",),
    rope_scalings=(),
    reads_rope_parameters=True,
    restate=_restate,
    assume=assume_even_heads,
)

LFM2 = Architecture(
    name="lfm2",
    class_name="Lfm2ForCausalLM",
    attention=_list_attention_or_convolution,
    mlp=lambda settings, _: _list_mlp(settings, _compute_mlp_width(settings)),
    norms={"operator_norm": Role.ATTENTION_NORM, "ffn_norm": Role.MLP_NORM},
    final_norm="embedding_norm",
    defaults=_DEFAULTS
    | {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    is_tied_by_default=True,
    mistralrs=MistralRsLoader(config=_READER, assumes_tied=True),
    example=_make_example,
)


def _list_moe(settings: Settings, block: int) -> Iterator[ModulePart]:
    if block < settings.get_count("num_dense_layers"):
        yield from _list_mlp(settings, settings.get_size("intermediate_size"))
        return
    count = settings.get_size("num_experts", most=MAX_BLOCKS_OR_EXPERTS)
    hidden, width = settings.hidden, settings.get_size("moe_intermediate_size")
    yield Linear("feed_forward.gate", Role.ROUTER, count, hidden)
    yield Experts("feed_forward.experts", count, hidden, width, NUMBERED_PROJECTIONS)
    if settings.get_flag("use_expert_bias"):
        yield Parameter("feed_forward.expert_bias", Role.ROUTER, (count,))


def _make_moe_example(sizes: Dimensions) -> dict[str, Any]:
    return _make_example(sizes) | {
        "num_dense_layers": min(1, sizes.layers - 1),
        "num_experts": sizes.experts,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": sizes.intermediate_size,
        "use_expert_bias": True,
        "norm_topk_prob": True,
    }


LFM2_MOE = replace(
    LFM2,
    name="lfm2_moe",
    class_name="Lfm2MoeForCausalLM",
    mlp=_list_moe,
    expert_form=ExpertForm.NUMBERED,
    defaults=_DEFAULTS | {"num_dense_layers": 2, "use_expert_bias": True, "num_experts_per_tok": 4},
    example=_make_moe_example,
)

LFM2_VL = add_towers(
    LFM2,
    name="lfm2_vl",
    class_name="Lfm2VlForConditionalGeneration",
    body="model.language_model.",
    renames=CLIP_RENAMES,
    towers={"model.vision_tower.": Tower.VISION, "model.multi_modal_projector.": Tower.PROJECTOR},
    mistralrs=MistralRsLoader(
        config=_READER,
        is_multimodal=True,
        plain_keys=r"\.multi_modal_projector\.|\.patch_embedding$",
        assumes_tied=True,
    ),
)

ARCHITECTURES = (LFM2, LFM2_MOE, LFM2_VL)
