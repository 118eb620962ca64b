"""What each class of mlx_lm needs of config.json, and what it ignores, for `mlx_forms.py`."""

from uqff.architectures.config_reader import (
    assume_even_heads,
    find_interval,
    list_layer_types,
)
from uqff.architectures.families.gemma4 import restate_global_heads
from uqff.architectures.families.qwen import assume_attention_interval, restate_attention_interval
from uqff.architectures.rope import LOCAL_THETA, ORIGINAL_CONTEXT, read_rope
from uqff.architectures.settings import Settings
from uqff.core.model import Config


def assume_silu(settings: Settings) -> Config:
    return {"hidden_act": "silu"}


def assume_silu_and_even_heads(settings: Settings) -> Config:
    return assume_silu(settings) | assume_even_heads(settings)


def assume_plain_qwen3(settings: Settings) -> Config:
    return assume_silu(settings) | {"attention_bias": False}


def state_flags(settings: Settings, *keys: str) -> Config:
    """mlx_lm has no default for these, and to transformers an absent one is false."""
    return {key: settings.get_flag(key) for key in keys}


def _state_defaults(settings: Settings, **defaults: object) -> Config:
    """State what transformers assumes for absent keys, where mlx_lm assumes something else."""
    return {
        key: default if settings.get(key) is None else settings.get(key)
        for key, default in defaults.items()
    }


def restate_qwen3_moe(settings: Settings) -> Config:
    return {"mlp_only_layers": settings.get_list("mlp_only_layers")}


def _find_gemma3_pattern(settings: Settings) -> int:
    kinds, stated = settings.get_list("layer_types"), settings.get("sliding_window_pattern")
    if not kinds:
        return settings.get_size("sliding_window_pattern")
    if type(stated) is int and stated > 0 and kinds == list_layer_types(settings.blocks, stated):
        return stated
    return find_interval(kinds, "full_attention") or 1


def restate_gemma3(settings: Settings) -> Config:
    keys = {
        "sliding_window_pattern": _find_gemma3_pattern(settings),
        LOCAL_THETA: read_rope(settings, "sliding_attention").get("rope_theta"),
    }
    return {key: value for key, value in keys.items() if value != settings.get(key)}


def assume_gemma3(settings: Settings) -> Config:
    return {
        "layer_types": list_layer_types(settings.blocks, _find_gemma3_pattern(settings)),
        "use_bidirectional_attention": False,
        "attention_bias": False,
        "final_logit_softcapping": None,
    }


def restate_phi3(settings: Settings) -> Config:
    rope = read_rope(settings)
    is_long = rope.get("rope_type") != "default"
    return {ORIGINAL_CONTEXT: rope.get(ORIGINAL_CONTEXT)} if is_long else {}


def restate_hunyuan(settings: Settings) -> Config:
    scaling = settings.get("rope_scaling")
    return {"rope_scaling": {"factor": 1.0, **scaling}} if isinstance(scaling, dict) else {}


def explain_hunyuan(settings: Settings) -> list[str]:
    rope = read_rope(settings)
    if rope.get("rope_type") == "dynamic" and not rope.get("alpha"):
        return ["mlx_lm refuses a dynamic rope scaling without alpha for this architecture"]
    return []


def restate_granite4(settings: Settings) -> Config:
    """transformers uses rope only if it is asked for, and mlx_lm unless it is ruled out."""
    older = {"linear_attention": "mamba", "full_attention": "attention"}
    kinds = settings.get_list("layer_types") or ["mamba"] * settings.blocks
    keys = state_flags(settings, "attention_bias") | {
        "layer_types": [older.get(str(kind), kind) for kind in kinds],
        "position_embedding_type": (
            "rope" if settings.get("position_embedding_type") == "rope" else "nope"
        ),
    }
    if not settings.get_count("num_local_experts"):
        keys["intermediate_size"] = settings.get_size("shared_intermediate_size")
    return keys


def _restate_lfm2(settings: Settings) -> Config:
    keys = state_flags(settings, "conv_bias")
    if not settings.get_list("layer_types") and settings.get("full_attn_idxs") is None:
        keys["full_attn_idxs"] = list(range(settings.blocks))
    return keys


def restate_dense_lfm2(settings: Settings) -> Config:
    return _restate_lfm2(settings) | {"block_dim": settings.hidden}


def restate_lfm2_moe(settings: Settings) -> Config:
    return _restate_lfm2(settings) | {"norm_topk_prob": settings.get("norm_topk_prob") is not False}


def restate_rope_parameters(settings: Settings) -> Config:
    """These classes read all that concerns rope from `rope_parameters`."""
    rope = read_rope(settings)
    usual = {"rope_theta": rope.get("rope_theta")}
    if (share := rope.get("partial_rotary_factor")) != 1 or settings.get("partial_rotary_factor"):
        usual["partial_rotary_factor"] = share
    scaled = {ORIGINAL_CONTEXT: rope.get(ORIGINAL_CONTEXT)} if rope.get("factor") else {}
    return {"rope_parameters": {**usual, **scaled, **rope.config}}


def explain_ministral3(settings: Settings) -> list[str]:
    rope = read_rope(settings)
    missing = [key for key in ("llama_4_scaling_beta", ORIGINAL_CONTEXT) if key not in rope.config]
    return [f"mlx_lm refuses a config whose rope_parameters lack {key}" for key in missing]


def restate_qwen3_next(settings: Settings) -> Config:
    keys = _state_defaults(settings, decoder_sparse_step=1, norm_topk_prob=True, rms_norm_eps=1e-6)
    return keys | restate_qwen3_moe(settings) | restate_attention_interval(settings)


def restate_qwen3_5(settings: Settings) -> Config:
    return restate_rope_parameters(settings) | restate_attention_interval(settings)


def assume_hybrid_qwen(settings: Settings) -> Config:
    return assume_silu(settings) | assume_attention_interval(settings)


def restate_glm4_moe(settings: Settings) -> Config:
    flags = state_flags(settings, "attention_bias", "use_qk_norm", "tie_word_embeddings")
    counts = {"n_group": 1, "topk_group": 1, "n_shared_experts": 1}
    return flags | _state_defaults(
        settings, rope_scaling=None, norm_topk_prob=True, routed_scaling_factor=1.0, **counts
    )


def restate_gemma4(settings: Settings) -> Config:
    keys = _state_defaults(settings, num_kv_shared_layers=0, final_logit_softcapping=None)
    return keys | state_flags(settings, "use_double_wide_mlp") | restate_global_heads(settings)


def assume_gemma4(settings: Settings) -> Config:
    return {"attention_bias": False, "hidden_activation": "gelu_pytorch_tanh"}
