"""Hunyuan, dense or a mixture."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from uqff.architectures.config_reader import ConfigReader
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.gguf_form import (
    GgufForm,
    GgufViews,
    TypedKey,
    make_setting_error,
    read_attention_bias,
    read_expert_counts,
)
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.modules import Attention, GatedMlp, list_shared_expert
from uqff.architectures.parts import NAMED_PROJECTIONS, Experts, Linear, ModulePart
from uqff.architectures.roles import Role
from uqff.architectures.settings import Settings
from uqff.core.model import Config
from uqff.limits import MAX_BLOCKS_OR_EXPERTS


def _make_example(sizes: Dimensions) -> dict[str, Any]:
    return {"head_dim": sizes.head_dim, "attention_bias": False, "use_qk_norm": True}


def _check_head_norms(form: GgufForm, settings: Settings) -> list[TypedKey]:
    if settings.get("use_qk_norm") is False:
        raise make_setting_error("use_qk_norm", False, f"always has those norms in a {form.name}")
    return []


def _read_head_norms(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    if keys.get("rope.dimension_sections"):  # It is the text model of a vision model.
        raise keys.make_unsupported_error("rope.dimension_sections")
    return {"use_qk_norm": True}


# Its `dynamic` scaling has an `alpha`, which raises theta from the first token on.
_READER = ConfigReader(rope_scalings=("dynamic",), rope_kind_key="type")

HUNYUAN_DENSE = Architecture(
    name="hunyuan_v1_dense",
    class_name="HunYuanDenseV1ForCausalLM",
    attention=Attention(
        bias="attention_bias", head_norms=True, head_norm_names=("query_layernorm", "key_layernorm")
    ),
    mlp=GatedMlp(),
    defaults={
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    },
    mistralrs=MistralRsLoader(config=_READER),
    gguf=GgufForm(
        "hunyuan-dense",
        writers=(_check_head_norms,),
        readers=(read_attention_bias, _read_head_norms),
        rope_scalings=("dynamic",),
    ),
    example=_make_example,
)


def _list_moe(settings: Settings, block: int) -> Iterator[ModulePart]:
    count = settings.select_block("num_experts", block).get_size(
        "num_experts", most=MAX_BLOCKS_OR_EXPERTS
    )
    hidden, width = settings.hidden, settings.get_size("intermediate_size")
    yield Linear("mlp.gate.wg", Role.ROUTER, count, hidden)
    yield Experts("mlp.experts", count, hidden, width, NAMED_PROJECTIONS)
    yield from list_shared_expert("mlp.shared_mlp", settings, width)


def _make_moe_example(sizes: Dimensions) -> dict[str, Any]:
    return _make_example(sizes) | {
        "num_experts": sizes.experts,
        "moe_topk": 2,
        "moe_intermediate_size": sizes.intermediate_size,
        "use_mixed_mlp_moe": True,
        "num_shared_expert": 1,
        "routed_scaling_factor": 1.0,
    }


def _restate_moe(settings: Settings) -> Config:
    """transformers always has these, and so does not save the keys that ask for them."""
    fixed = {"use_qk_norm": True, "use_mixed_mlp_moe": True, "num_shared_expert": 1}
    usual = fixed | {"moe_topk": 1, "moe_intermediate_size": settings.get("intermediate_size")}
    return {key: value for key, value in usual.items() if settings.get(key) is None}


def _get_uniform_size(settings: Settings, key: str, otherwise: int | None = None) -> int:
    """Return a size that a config may list for each block, and that GGUF states once."""
    sizes = {
        settings.select_block(key, block).get_size(key, otherwise)
        for block in range(settings.blocks)
    }
    if len(sizes) > 1:
        raise make_setting_error(key, settings.get(key), "has one value for all blocks")
    return sizes.pop()


def _write_moe_keys(form: GgufForm, settings: Settings) -> Iterator[TypedKey]:
    width = settings.get_size("intermediate_size")
    yield "expert_count", "u32", _get_uniform_size(settings, "num_experts")
    yield "expert_used_count", "u32", _get_uniform_size(settings, "moe_topk", 1)
    yield "expert_feed_forward_length", "u32", width
    yield "expert_shared_feed_forward_length", "u32", width


def _read_moe_keys(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    width = settings.get_size("intermediate_size")
    if keys.get_size("expert_shared_feed_forward_length", width) != width:
        raise keys.make_unsupported_error("expert_shared_feed_forward_length")
    count, used = read_expert_counts(keys, views)
    return {"num_experts": count, "moe_topk": used}


HUNYUAN_MOE = replace(
    HUNYUAN_DENSE,
    name="hunyuan_v1_moe",
    class_name="HunYuanMoEV1ForCausalLM",
    mlp=_list_moe,
    mistralrs=MistralRsLoader(
        config=_READER._replace(restate=_restate_moe),
        quantizes_routers=True,
        deviation="routes as Tencent's own code does, which limits the tokens that an expert takes",
    ),
    gguf=GgufForm(
        "hunyuan-moe",
        writers=(_check_head_norms, _write_moe_keys),
        readers=(read_attention_bias, _read_head_norms, _read_moe_keys),
        has_experts=True,
        rope_scalings=("dynamic",),
    ),
    example=_make_moe_example,
)

ARCHITECTURES = (HUNYUAN_DENSE, HUNYUAN_MOE)
