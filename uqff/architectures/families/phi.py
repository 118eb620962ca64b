"""Phi 2 (whose `model_type` is `phi`), Phi 3, the mixture Phi 3.5 MoE, and two with towers."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import EXAMPLE_CONTEXT, Dimensions
from uqff.architectures.families.mistral import MIXTRAL_RENAMES, make_mixtral_example
from uqff.architectures.gguf_form import (
    LAYER_NORM_EPSILON_KEY,
    QKV,
    WINDOW_KEY,
    GgufForm,
    GgufViews,
    TypedKey,
    check_window_unused,
    read_window,
    require_flag,
    state_keys,
)
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.modules import Attention, UngatedMlp, list_fused_mlp, list_numbered_experts
from uqff.architectures.parts import ExpertForm, Linear, ModulePart
from uqff.architectures.roles import NORMS, Role, Tower
from uqff.architectures.rope import ORIGINAL_CONTEXT, read_rope
from uqff.architectures.settings import Settings
from uqff.core.model import Config
from uqff.core.view import View


def _rename_final_norm(views: dict[str, View], config: Config) -> None:
    """mistral.rs saves the final norm under a name that it cannot load."""
    for leaf in ("weight", "bias"):
        if f"model.norm.{leaf}" in views:
            views.setdefault(f"model.final_layernorm.{leaf}", views.pop(f"model.norm.{leaf}"))


PHI = Architecture(
    name="phi",
    class_name="PhiForCausalLM",
    attention=Attention(bias=True, output_name="dense", head_layer_norms="qk_layernorm"),
    mlp=UngatedMlp("fc1", "fc2", bias=True),
    norms={"input_layernorm": Role.ATTENTION_NORM},  # attention and the MLP run side by side
    norms_have_bias=True,
    head_bias=True,
    final_norm="final_layernorm",
    defaults={
        "hidden_act": "gelu_new",
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "qk_layernorm": False,
    },
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys(
                "layer_norm_eps",
                "partial_rotary_factor",
                "qk_layernorm",
                without=("num_key_value_heads",),
            ),
            rope_scalings=(),
            assume=assume_even_heads,
        ),
        export_repairs=(_rename_final_norm,),
    ),
    gguf=GgufForm(
        "phi2",
        writers=(
            require_flag("qk_layernorm", False, "has no norms of queries and keys in"),
            require_flag("tie_word_embeddings", False, "needs a head of its own in"),
        ),
        readers=(state_keys(qk_layernorm=False, partial_rotary_factor=1.0),),
        activation="gelu_new",
        activation_aliases=("gelu_pytorch_tanh",),
        epsilon_key=LAYER_NORM_EPSILON_KEY,
        config_epsilon_key="layer_norm_eps",
        biased_roles=QKV | NORMS | {Role.ATTENTION_OUTPUT, Role.UP, Role.DOWN, Role.HEAD},
        has_free_head_dim=False,
        has_partial_rope=True,
        rope_scalings=("linear",),
    ),
    example=lambda _: {
        "hidden_act": "gelu_new",
        "layer_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "qk_layernorm": False,
    },
)


def _list_fused_attention(settings: Settings, block: int) -> Iterator[ModulePart]:
    hidden, head_dim = settings.hidden, settings.head_dim
    rows = (settings.heads + 2 * settings.kv_heads) * head_dim
    yield Linear("self_attn.qkv_proj", Role.QUERY_KEY_VALUE, rows, hidden)
    yield Linear("self_attn.o_proj", Role.ATTENTION_OUTPUT, hidden, settings.heads * head_dim)


def _write_window(form: GgufForm, settings: Settings) -> Iterator[TypedKey]:
    yield WINDOW_KEY, "u32", read_window(settings)


def _read_window(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    return {"sliding_window": keys.get_size(WINDOW_KEY, 0, least=0) or None}


def _restate_long_rope(settings: Settings) -> Config:
    """To transformers, `yarn` is an old name of LongRoPE here. mistral.rs scales it otherwise."""
    rope = read_rope(settings)
    keys = {ORIGINAL_CONTEXT: rope.get(ORIGINAL_CONTEXT)}
    if rope.get("rope_type") == "yarn":
        keys["rope_scaling"] = {**rope.config, "type": "longrope", "rope_type": "longrope"}
    return keys


def _assume_long_rope_scale(settings: Settings) -> Config:
    """mistral.rs derives the scale of LongRoPE from the two lengths, whatever else is stated."""
    rope, assumed = read_rope(settings), assume_even_heads(settings)
    if rope.get("rope_type") == "default":
        return assumed
    context = rope.get_size(ORIGINAL_CONTEXT, least=2)
    factor = settings.get_size("max_position_embeddings") / context
    scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(context))
    scales = dict.fromkeys(("attention_factor", "short_mscale", "long_mscale"), scale)
    return assumed | scales | {"factor": factor}


PHI3_READER = ConfigReader(
    rope_scalings=("longrope", "su", "yarn"),
    rope_kind_key="type",
    restate=_restate_long_rope,
    assume=_assume_long_rope_scale,
)

PHI3 = Architecture(
    name="phi3",
    class_name="Phi3ForCausalLM",
    attention=_list_fused_attention,
    mlp=list_fused_mlp,
    defaults={
        "hidden_act": "silu",
        "max_position_embeddings": 4096,
        ORIGINAL_CONTEXT: 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    },
    mistralrs=MistralRsLoader(config=PHI3_READER),
    gguf=GgufForm(
        "phi3",
        writers=(check_window_unused, _write_window),
        readers=(_read_window,),
        optional_tensors=r"rope_factors_(long|short)\.weight|blk\.\d+\.attn_(q|k|v|qkv)\.bias",
        has_free_head_dim=False,
        has_partial_rope=True,
        rope_scalings=("longrope",),
        rope_aliases={"su": "longrope", "yarn": "longrope"},
    ),
    example=lambda _: {ORIGINAL_CONTEXT: EXAMPLE_CONTEXT, "sliding_window": None},
)


def _make_moe_example(sizes: Dimensions) -> dict[str, Any]:
    return make_mixtral_example(sizes) | {
        "attention_bias": True,
        "lm_head_bias": False,
        "router_jitter_noise": 0.01,
        ORIGINAL_CONTEXT: EXAMPLE_CONTEXT,
    }


PHIMOE = Architecture(
    name="phimoe",
    class_name="PhiMoEForCausalLM",
    attention=Attention(bias="attention_bias"),
    mlp=list_numbered_experts,
    expert_form=ExpertForm.NUMBERED,
    renames={r"\.mlp\.router\.": ".mlp.gate.", **MIXTRAL_RENAMES},
    norms_have_bias=True,
    head_bias="lm_head_bias",
    defaults={
        "hidden_act": "silu",
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "attention_bias": False,
        "lm_head_bias": False,
        "router_jitter_noise": 0.01,
    },
    mistralrs=MistralRsLoader(
        config=PHI3_READER._replace(
            needed_keys=list_needed_keys("attention_bias", "lm_head_bias", "router_jitter_noise")
        )
    ),
    example=_make_moe_example,
)

PHI3_V = replace(
    PHI3,
    name="phi3_v",
    class_name="Phi3VForCausalLM",
    towers={
        "model.vision_embed_tokens.img_processor.": Tower.VISION,
        "model.vision_embed_tokens.": Tower.PROJECTOR,
    },
    mistralrs=MistralRsLoader(
        config=PHI3_READER, is_multimodal=True, plain_keys=r"\.img_projection"
    ),
    gguf=None,
    example=None,
)


def _wrap_for_adapters(parts: Iterator[ModulePart]) -> Iterator[ModulePart]:
    """Each matrix of a block lies one level down, beside its adapters for images and speech."""
    for part in parts:
        yield part._replace(key=f"{part.key}.base_layer") if isinstance(part, Linear) else part


PHI4MM = replace(
    PHI3_V,
    name="phi4mm",
    class_name="Phi4MMForCausalLM",
    attention=lambda settings, block: _wrap_for_adapters(_list_fused_attention(settings, block)),
    mlp=lambda settings, block: _wrap_for_adapters(list_fused_mlp(settings, block)),
    towers={
        "model.embed_tokens_extend.image_embed.": Tower.VISION,
        "model.embed_tokens_extend.audio_embed.": Tower.AUDIO,
    },
    mistralrs=MistralRsLoader(
        config=PHI3_READER,
        is_multimodal=True,
        plain_keys=r"\.(base_layer$|lora_[AB]\.|audio_embed\.|img_projection)",
        deviation="needs the blocks unquantized, and applies their adapter for images to all text",
    ),
)

ARCHITECTURES = (PHI, PHI3, PHIMOE, PHI3_V, PHI4MM)
