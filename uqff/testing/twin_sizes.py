"""Restating the widths and counts of a real config at the sizes of its twin.

Sizes go by the names of their keys, which architectures share. One that is null or 0 is a switch
that is off, and stays as it is.
"""

from collections.abc import Mapping
from typing import Any

from uqff.architectures.example import Dimensions
from uqff.architectures.settings import Settings
from uqff.core.model import Config
from uqff.testing.configs import EXPERT_COUNT_KEYS

_CHOSEN_EXPERTS = 2
_NARROW = 32  # for the low ranks of small side modules
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_SECTIONS = "mrope_section"  # how many of a head's frequencies each axis of a position gets


def _choose_head_dim(real: Settings, sizes: Dimensions) -> int:
    """Keep a head wider, or narrower, than its share of the hidden size if the real one is."""
    share = real.hidden // real.heads
    if real.head_dim == share:
        return sizes.head_dim
    return 2 * sizes.head_dim if real.head_dim > share else sizes.head_dim // 2


def _list_sizes(real: Settings, sizes: Dimensions) -> dict[str, int]:
    """Return the twin's value for each key that is a size, whether the config has it or not."""
    head_dim, share = _choose_head_dim(real, sizes), sizes.head_dim
    mamba_heads = 2 * sizes.heads
    scales_by_head = real.get("query_pre_attn_scalar") == real.head_dim
    widths = [key for key in {**real.defaults, **real.config} if "intermediate_size" in key]
    return {
        **dict.fromkeys(
            ("hidden_size", "block_dim", "conv_dim", "conv_dim_out"), sizes.hidden_size
        ),
        **dict.fromkeys(("block_ff_dim", *widths), sizes.intermediate_size),
        **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), sizes.vocab_size),
        **dict.fromkeys(("num_attention_heads", "num_heads"), sizes.heads),
        **dict.fromkeys(EXPERT_COUNT_KEYS, sizes.experts),
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": share // 2 if real.get("qk_rope_head_dim") else head_dim,
        "attention_head_dim": head_dim,
        "global_head_dim": 2 * head_dim,
        "query_pre_attn_scalar": head_dim if scales_by_head else share,
        # Latent attention.
        **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), sizes.hidden_size),
        **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), share // 2),
        **dict.fromkeys(("qk_head_dim", "v_head_dim"), share),
        # Recurrent blocks.
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), share),
        "linear_num_key_heads": sizes.kv_heads,
        "linear_num_value_heads": sizes.heads,
        "mamba_n_heads": mamba_heads,
        "mamba_d_head": real.get_count("mamba_expand") * sizes.hidden_size // mamba_heads,
    }


def _list_caps(sizes: Dimensions) -> dict[str, int]:
    """Return the most that the twin has of the things that it need not scale."""
    has_even_groups = sizes.experts % 2 == 0 and sizes.experts >= 2 * _CHOSEN_EXPERTS
    return {
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "moe_topk"), _CHOSEN_EXPERTS),
        **dict.fromkeys(("hidden_size_per_layer_input", "laurel_rank", "hc_lowrank"), _NARROW),
        "n_group": 2 if has_even_groups else 1,
        "topk_group": 1,
        "num_global_key_value_heads": max(1, sizes.kv_heads // 2),
        "mamba_d_state": 16,
        "mamba_n_groups": 2,
    }


def _resize(value: Any, size: int, *, is_cap: bool) -> Any:
    """Resize a number, or each one in a list that has a number for each block."""
    if isinstance(value, list):
        return [_resize(entry, size, is_cap=is_cap) for entry in value]
    if type(value) is not int or value <= 0:
        return value
    return min(value, size) if is_cap else size


def _scale_sections(sections: list[int], ratio: float) -> list[int]:
    others = [int(section * ratio) for section in sections[1:]]
    return [round(sum(sections) * ratio) - sum(others), *others]


def _scale_rope(rope: Mapping[str, Any], ratio: float) -> Config:
    """Fit the lists that have an entry for each frequency to heads of another size."""
    scaled = dict(rope)
    for key, value in rope.items():
        if isinstance(value, Mapping):  # the parameters of one kind of block
            scaled[key] = _scale_rope(value, ratio)
        elif not isinstance(value, list) or not all(type(n) in (int, float) for n in value):
            continue
        elif key == _SECTIONS:
            scaled[key] = _scale_sections(value, ratio)
        elif key in ("short_factor", "long_factor"):
            count = round(len(value) * ratio)
            scaled[key] = [value[number * len(value) // count] for number in range(count)]
    return scaled


def _restate_rope(real: Settings, ratio: float) -> Config:
    stated = {key: real.get(key) for key in _ROPE_KEYS if isinstance(real.get(key), Mapping)}
    usual_sections = real.defaults.get(_SECTIONS)
    if usual_sections and not any(_SECTIONS in rope for rope in stated.values()):
        key = next(iter(stated), _ROPE_KEYS[0])  # the default would not fit the twin's heads
        stated[key] = {"rope_type": "default", **stated.get(key, {}), _SECTIONS: usual_sections}
    return {key: _scale_rope(rope, ratio) for key, rope in stated.items()}


def restate_sizes(real: Settings, sizes: Dimensions) -> Config:
    """Return the keys that change when a model is made at these sizes. Blocks are left alone."""
    keys = _restate_rope(real, _choose_head_dim(real, sizes) / real.head_dim)
    for is_cap, table in ((False, _list_sizes(real, sizes)), (True, _list_caps(sizes))):
        for key, size in table.items():
            if (resized := _resize(real.get(key), size, is_cap=is_cap)) != real.get(key):
                keys[key] = resized
    if sizes.kv_heads != sizes.heads:  # a config without the key has as many as it has heads
        keys["num_key_value_heads"] = sizes.kv_heads
    return keys


def restate_override(override: Mapping[str, Any], twin: Settings) -> Config:
    """Shrink the settings that one block has of its own: wider heads, and fewer for keys."""
    sizes = {"head_dim": 2 * twin.head_dim, "num_key_value_heads": max(1, twin.kv_heads // 2)}
    return {key: sizes.get(key, value) for key, value in override.items()}
