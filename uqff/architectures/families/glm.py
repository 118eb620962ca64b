"""GLM 4, and its two mixtures, which are built from DeepSeek's modules."""

from typing import Any

from uqff.architectures.config_reader import ConfigReader, list_needed_keys
from uqff.architectures.description import TWO_NORMS, Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.families.deepseek import (
    DeepseekMoe,
    explain_uneven_heads,
    list_latent_attention,
    make_latent_example,
    make_moe_example,
)
from uqff.architectures.gguf_form import GgufForm, GgufViews, read_attention_bias
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.modules import Attention, list_fused_mlp
from uqff.architectures.roles import Role
from uqff.architectures.settings import Settings
from uqff.core.model import Config

_DEFAULTS: Config = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
_MOE_KEYS = ("first_k_dense_replace", "n_routed_experts", "num_experts_per_tok")
_MOE_ALIASES = {"n_routed_experts": "num_local_experts"}


def _read_plain_glm4(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    """The text models of GLM's vision models go by the same name, and have one of these keys."""
    for key in ("nextn_predict_layers", "rope.dimension_sections"):
        if keys.get(key):
            raise keys.make_unsupported_error(key)
    return {"partial_rotary_factor": 1.0}


GLM4 = Architecture(
    name="glm4",
    class_name="Glm4ForCausalLM",
    attention=Attention(bias="attention_bias", output_bias=False),
    mlp=list_fused_mlp,
    norms={
        **TWO_NORMS,
        "post_self_attn_layernorm": Role.POST_ATTENTION_NORM,
        "post_mlp_layernorm": Role.POST_MLP_NORM,
    },
    defaults=_DEFAULTS
    | {
        "head_dim": 128,
        "attention_bias": True,
        "hidden_act": "silu",
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1.5625e-7,
    },
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys("attention_bias", "head_dim", "partial_rotary_factor"),
            rope_scalings=(),
        ),
        cuts_gate_up=True,
        honours_adjacent_rope=False,
    ),
    # transformers rotates neighbouring rows here, as llama.cpp does, so they keep their order.
    gguf=GgufForm(
        "glm4",
        readers=(read_attention_bias, _read_plain_glm4),
        has_partial_rope=True,
    ),
    example=lambda sizes: {
        "head_dim": sizes.head_dim,
        "attention_bias": True,
        "partial_rotary_factor": 0.5,
    },
)

GLM4_MOE = Architecture(
    name="glm4_moe",
    class_name="Glm4MoeForCausalLM",
    attention=Attention(bias="attention_bias", output_bias=False, head_norms="use_qk_norm"),
    mlp=DeepseekMoe(has_score_correction=True),
    defaults=_DEFAULTS
    | {
        "first_k_dense_replace": 1,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 8,
        "partial_rotary_factor": 0.5,
    },
    aliases=_MOE_ALIASES,
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys(*_MOE_KEYS, "partial_rotary_factor"), rope_scalings=()
        )
    ),
    example=lambda sizes: {
        "head_dim": sizes.head_dim,
        "attention_bias": False,
        **make_moe_example(sizes),
        "partial_rotary_factor": 0.5,
        "use_qk_norm": True,
    },
)


def _make_lite_example(sizes: Dimensions) -> dict[str, Any]:
    dense_blocks = min(1, sizes.layers - 1)
    kinds = ["dense"] * dense_blocks + ["sparse"] * (sizes.layers - dense_blocks)
    return make_latent_example(sizes) | {"mlp_layer_types": kinds}


def _restate_dense_blocks(settings: Settings) -> Config:
    """transformers 5 lists the kind of each block, and mistral.rs counts the dense ones."""
    kinds = settings.get_list("mlp_layer_types")
    return {"first_k_dense_replace": kinds.count("dense")} if kinds else {}


def _assume_dense_blocks_first(settings: Settings) -> Config:
    kinds = sorted(settings.get_list("mlp_layer_types"), key=lambda kind: kind != "dense")
    return {"mlp_layer_types": kinds, "rope_interleave": True}


GLM4_MOE_LITE = Architecture(
    name="glm4_moe_lite",
    class_name="Glm4MoeLiteForCausalLM",
    attention=list_latent_attention,
    mlp=DeepseekMoe(has_score_correction=True),
    defaults=_DEFAULTS
    | {
        "first_k_dense_replace": 1,
        "max_position_embeddings": 202752,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
    },
    aliases=_MOE_ALIASES,
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys(*_MOE_KEYS, "routed_scaling_factor"),
            rope_scalings=(),
            restate=_restate_dense_blocks,
            assume=_assume_dense_blocks_first,
            explain=explain_uneven_heads,
        ),
        honours_adjacent_rope=False,
    ),
    example=_make_lite_example,
)

ARCHITECTURES = (GLM4, GLM4_MOE, GLM4_MOE_LITE)
