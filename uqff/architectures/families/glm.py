"""GLM 4, and its two mixtures, which are built from DeepSeek's modules."""

from typing import Any

from uqff.architectures.description import TWO_NORMS, Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.families.deepseek import (
    DeepseekMoe,
    list_latent_attention,
    make_latent_example,
    make_moe_example,
)
from uqff.architectures.modules import Attention, list_fused_mlp
from uqff.architectures.roles import Role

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
    defaults={"head_dim": 128, "attention_bias": True},
    mistralrs=MistralRsLoader(cuts_gate_up=True, honours_adjacent_rope=False),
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
    defaults={"first_k_dense_replace": 1},
    mistralrs=MistralRsLoader(),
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


GLM4_MOE_LITE = Architecture(
    name="glm4_moe_lite",
    class_name="Glm4MoeLiteForCausalLM",
    attention=list_latent_attention,
    mlp=DeepseekMoe(has_score_correction=True),
    defaults={"first_k_dense_replace": 1},
    mistralrs=MistralRsLoader(honours_adjacent_rope=False),
    example=_make_lite_example,
)

ARCHITECTURES = (GLM4, GLM4_MOE, GLM4_MOE_LITE)
