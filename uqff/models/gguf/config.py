"""From a GGUF's keys to a config.json, with the keys that transformers and the engine both need."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from uqff.core.view import View
from uqff.models.architectures import ARCHITECTURES
from uqff.models.gguf import settings as s
from uqff.models.gguf.dialects import Dialect
from uqff.models.gguf.values import Keys
from uqff.models.sizes import MAX_COUNT, Sizes

Config: TypeAlias = dict[str, Any]
Views: TypeAlias = Mapping[str, View]  # under GGUF's names


def _biases(keys: Keys, c: Sizes, views: Views) -> Config:
    return {
        "attention_bias": any(
            re.fullmatch(r"blk\.\d+\.attn_(q|k|v|output)\.bias", name) for name in views
        )
    }


def _mlp_biases(keys: Keys, c: Sizes, views: Views) -> Config:
    return {
        "mlp_bias": any(re.fullmatch(r"blk\.\d+\.ffn_(gate|up|down)\.bias", name) for name in views)
    }


def _no_window(keys: Keys, c: Sizes, views: Views) -> Config:
    return {"sliding_window": None, "use_sliding_window": False, "max_window_layers": c.blocks}


def _expert_count(keys: Keys, views: Views) -> int:
    held = max(
        (view.shape[0] for view in views.values() if len(view.shape) == 3 and view.size), default=0
    )
    return keys.size("expert_count", most=min(max(held, 1), MAX_COUNT))


def _mixtral(keys: Keys, c: Sizes, views: Views) -> Config:
    count = _expert_count(keys, views)
    used = keys.size("expert_used_count", most=count)
    return {"num_local_experts": count, "num_experts_per_tok": used, "sliding_window": None}


def _qwen_moe(keys: Keys, c: Sizes, views: Views) -> Config:
    count = _expert_count(keys, views)
    used = keys.size("expert_used_count", most=count)
    return {
        "num_experts": count,
        "num_experts_per_tok": used,
        "moe_intermediate_size": keys.size(
            "expert_feed_forward_length", c.size("intermediate_size") // used
        ),
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _smollm3(keys: Keys, c: Sizes, views: Views) -> Config:
    return {"no_rope_layer_interval": s.NO_ROPE_INTERVAL, "no_rope_layers": s.rope_layers(c.blocks)}


def _gemma2(keys: Keys, c: Sizes, views: Views) -> Config:
    if keys.size(s.PATTERN, 2) != 2:
        raise keys.unsupported(s.PATTERN)
    caps = {key: keys.real(key, usual) for key, usual in zip(s.SOFTCAPS, (50.0, 30.0), strict=True)}
    return {"sliding_window": keys.size(s.WINDOW, 4096), **caps}


def _gemma3(keys: Keys, c: Sizes, views: Views) -> Config:
    window = keys.size(s.WINDOW, 0, least=0)
    pattern = (
        6 if isinstance(keys.get(s.PATTERN), list) else keys.size(s.PATTERN, 6)
    )  # llama.cpp ignores a list
    return {
        "sliding_window": window or c.size("max_position_embeddings"),
        "sliding_window_pattern": pattern if window else 1,
        "rope_local_base_freq": keys.real("rope.freq_base_swa", 10000.0),
        s.SOFTCAPS[1]: keys.real(s.SOFTCAPS[1]) if keys.get(s.SOFTCAPS[1]) else None,
    }


def _phi3(keys: Keys, c: Sizes, views: Views) -> Config:
    return {"sliding_window": keys.size(s.WINDOW, 0, least=0) or None}


_PARTICULARS: dict[str, tuple[Callable[[Keys, Sizes, Views], Config], ...]] = {
    "llama": (_biases, _mlp_biases),
    "mixtral": (_mixtral,),
    "smollm3": (_biases, _mlp_biases, _smollm3),
    "qwen2": (_no_window,),
    "qwen3": (_biases, _no_window),
    "qwen3_moe": (_biases, _no_window, _qwen_moe),
    "gemma2": (_biases, _gemma2),
    "gemma3_text": (_biases, _gemma3),
    "phi3": (_phi3,),
}


def config_of(dialect: Dialect, keys: Keys, views: Views) -> Config:
    """All but rope and the token ids."""
    config: Config = {
        "architectures": [ARCHITECTURES[dialect.model_type].class_name],
        "model_type": dialect.model_type,
    }
    config |= {name: keys.size(key) for key, name in s.SIZES.items()}
    keys.size("block_count", most=min(max(len(views), 1), MAX_COUNT))  # it is about to size loops
    c, embedding = Sizes(config, {}), views.get("token_embd.weight")
    head_dim = keys.size("attention.key_length", c.hidden // c.heads)
    for key, usual in (("attention.value_length", head_dim), ("attention.causal", True)):
        if keys.get(key, usual) != usual:
            raise keys.unsupported(key)
    config |= {
        "num_key_value_heads": keys.size("attention.head_count_kv", c.heads),
        "head_dim": head_dim,
        "vocab_size": embedding.shape[0]
        if embedding is not None and embedding.shape and embedding.size
        else 1,
        "rms_norm_eps": keys.real(s.EPSILON),
        "hidden_act": s.GELU if dialect.is_gemma else "silu",
        "tie_word_embeddings": "output.weight" not in views,
    }
    if dialect.is_gemma:
        config |= {"hidden_activation": s.GELU, "query_pre_attn_scalar": dialect.query_scalar(c)}
    for step in _PARTICULARS[dialect.model_type]:
        config |= step(keys, c, views)
    return config
