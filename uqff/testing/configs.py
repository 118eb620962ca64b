"""A config.json for each architecture at any size, with the keys that transformers and the engine both need."""

from dataclasses import dataclass
from typing import Any

from uqff.errors import ArgumentError
from uqff.models.architectures import ARCHITECTURES
from uqff.testing import tokenizer, vision

_CONTEXT = 4096
_GELU = "gelu_pytorch_tanh"


@dataclass(frozen=True, slots=True)
class Dimensions:
    hidden_size: int
    intermediate_size: int
    layers: int
    vocab_size: int
    heads: int
    kv_heads: int
    experts: int

    def __post_init__(self) -> None:
        for name in self.__slots__:
            least = {"vocab_size": tokenizer.MIN_VOCAB, "experts": 2}.get(name, 1)
            if type(value := getattr(self, name)) is not int or value < least:
                raise ArgumentError(
                    f"{name} must be a whole number of at least {least}, not {value!r}"
                )
        if self.hidden_size % (8 * self.heads):
            raise ArgumentError(
                f"hidden_size {self.hidden_size} must give each of {self.heads} heads a multiple of 8"
            )
        if self.heads % self.kv_heads:
            raise ArgumentError(
                f"heads {self.heads} must be a multiple of kv_heads {self.kv_heads}"
            )

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.heads


def _particulars(d: Dimensions) -> dict[str, dict[str, Any]]:
    """What each architecture has beyond a llama."""
    sized = {"head_dim": d.head_dim, "attention_bias": False}
    qwen = {"sliding_window": None, "use_sliding_window": False, "max_window_layers": d.layers}
    gemma = sized | {"hidden_act": _GELU}
    gemma2 = gemma | {
        "hidden_activation": _GELU,
        "sliding_window": _CONTEXT,
        "query_pre_attn_scalar": d.head_dim,
    }
    gemma3 = gemma2 | {
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 10000.0,
        "rope_theta": 1000000.0,
    }
    numbered = {"num_local_experts": d.experts, "num_experts_per_tok": 2, "sliding_window": None}
    routed = {
        "moe_intermediate_size": d.intermediate_size,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
    }
    qwen_moe = (
        sized | routed | {"num_experts": d.experts, "decoder_sparse_step": 1, "mlp_only_layers": []}
    )
    grouped = routed | {
        "n_routed_experts": d.experts,
        "n_shared_experts": 1,
        "first_k_dense_replace": min(1, d.layers - 1),
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "attention_bias": False,
    }
    latent = grouped | {
        "num_key_value_heads": d.heads,
        "q_lora_rank": d.hidden_size,
        "kv_lora_rank": d.hidden_size,
        "qk_nope_head_dim": d.head_dim // 2,
        "qk_rope_head_dim": d.head_dim // 2,
        "v_head_dim": d.head_dim,
        "moe_layer_freq": 1,
    }
    alternating = [block % 2 == 1 or d.layers == 1 for block in range(d.layers)]
    return {
        "llama": {},
        "mistral": {"sliding_window": None},
        "smollm3": {
            "no_rope_layer_interval": 4,
            "no_rope_layers": [int(block % 4 < 3) for block in range(d.layers)],
        },
        "qwen2": qwen,
        "qwen3": qwen | sized,
        "gemma": gemma,
        "gemma2": gemma2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        "gemma3_text": gemma3,
        "glm4": sized | {"attention_bias": True, "partial_rotary_factor": 0.5},
        "phi": {
            "hidden_act": "gelu_new",
            "layer_norm_eps": 1e-5,
            "partial_rotary_factor": 0.5,
            "qk_layernorm": False,
        },
        "phi3": {"original_max_position_embeddings": _CONTEXT, "sliding_window": None},
        "starcoder2": {
            "hidden_act": _GELU,
            "norm_epsilon": 1e-5,
            "use_bias": True,
            "sliding_window": None,
        },
        "mixtral": numbered,
        "phimoe": numbered
        | {
            "attention_bias": True,
            "lm_head_bias": False,
            "router_jitter_noise": 0.01,
            "original_max_position_embeddings": _CONTEXT,
        },
        "qwen3_moe": qwen | qwen_moe,
        "deepseek_v2": latent
        | {"topk_method": "greedy", "scoring_func": "softmax", "norm_topk_prob": False},
        "deepseek_v3": latent | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        "glm4_moe_lite": latent
        | {"mlp_layer_types": ["dense"] * (d.layers > 1) + ["sparse"] * max(1, d.layers - 1)},
        "glm4_moe": sized | grouped | {"partial_rotary_factor": 0.5, "use_qk_norm": True},
        "qwen3_next": qwen_moe
        | {
            "full_attention_interval": min(2, d.layers),
            "partial_rotary_factor": 0.25,
            "shared_expert_intermediate_size": d.intermediate_size,
            "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": d.kv_heads,
            "linear_num_value_heads": d.heads,
            "linear_key_head_dim": d.head_dim,
            "linear_value_head_dim": d.head_dim,
        },
        "granitemoehybrid": {
            "num_local_experts": d.experts,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": d.intermediate_size,
            "layer_types": ["attention" if second else "mamba" for second in alternating],
            "position_embedding_type": "rope",
            "attention_multiplier": 0.125,
            "mamba_expand": 2,
            "mamba_n_heads": 2 * d.heads,
            "mamba_d_head": d.head_dim,
            "mamba_n_groups": 1,
            "mamba_d_state": 16,
            "mamba_d_conv": 4,
            "mamba_chunk_size": 16,
        },
        "gpt_oss": numbered
        | sized
        | {
            "attention_bias": True,
            "sliding_window": 128,
            "layer_types": [
                "full_attention" if second else "sliding_attention" for second in alternating
            ],
        },
    }


def make_config(
    architecture: str, d: Dimensions, dtype: str, changes: dict[str, Any]
) -> dict[str, Any]:
    """`changes` apply to the text model."""
    if architecture not in ARCHITECTURES:
        raise ArgumentError(
            f"unknown architecture {architecture!r}; choose from {', '.join(ARCHITECTURES)}"
        )
    row = ARCHITECTURES[architecture]
    named = {"architectures": [row.class_name], "model_type": row.name, "torch_dtype": dtype}
    if architecture == "gemma3":
        text = make_config("gemma3_text", d, dtype, changes)
        del text["architectures"]
        return (
            named
            | {"tie_word_embeddings": text["tie_word_embeddings"], "text_config": text}
            | vision.CONFIG
        )
    common = {
        "vocab_size": d.vocab_size,
        "hidden_size": d.hidden_size,
        "intermediate_size": d.intermediate_size,
        "num_hidden_layers": d.layers,
        "num_attention_heads": d.heads,
        "num_key_value_heads": d.kv_heads,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": _CONTEXT,
        "tie_word_embeddings": row.tied,
        "pad_token_id": tokenizer.UNKNOWN_ID,
        "bos_token_id": tokenizer.BEGIN_ID,
        "eos_token_id": tokenizer.END_ID,
    }
    return named | common | _particulars(d)[architecture] | changes
