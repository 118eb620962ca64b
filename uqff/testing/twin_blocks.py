"""Choosing the few blocks of a real model that its twin keeps, and restating a config for them.

Blocks differ: some attend through a window, some hold experts, some are recurrent. A config says
which in several ways, and the twin should have one block of each kind.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from uqff.architectures.blueprint import Blueprint
from uqff.architectures.settings import Settings
from uqff.core.model import Config

# Keys that list the numbers of some blocks.
_NUMBER_LISTS = ("cross_attention_layers", "full_attn_idxs", "mlp_only_layers", "moe_layers")
# Keys that count the first blocks, or the last ones.
_LEADING_COUNTS = ("first_k_dense_replace", "max_window_layers", "num_dense_layers")
_TRAILING_COUNTS = ("num_kv_shared_layers",)
# Keys that single out every so-manyth block.
_INTERVALS = (
    "_sliding_window_pattern",
    "decoder_sparse_step",
    "full_attention_interval",
    "interleave_moe_layer_step",
    "no_rope_layer_interval",
    "sliding_window_pattern",
)
OVERRIDES = "per_layer_config"
"""The key under which a config gives some blocks, by their numbers, settings of their own."""

_LEAST_BLOCKS = 2
_MOST_BLOCKS = 8
# Runtimes take some intervals for granted, so a pattern as short as this is kept as it is.
_LONGEST_KEPT_PATTERN = 4


def _find_block_lists(settings: Settings) -> dict[str, list[Any]]:
    """Return the lists that have an entry for each block, such as `layer_types`."""
    return {
        key: value
        for key, value in settings.config.items()
        if isinstance(value, list) and len(value) == settings.blocks
        if key not in (*_NUMBER_LISTS, "architectures") and "token" not in key
    }


def _find_numbers(settings: Settings, keys: tuple[str, ...]) -> dict[str, int]:
    values = {key: settings.get(key) for key in keys}
    return {key: value for key, value in values.items() if type(value) is int and value > 0}


def _find_first_of_each_kind(settings: Settings, blueprint: Blueprint) -> list[int]:
    keys_by_block: dict[int | None, list[str]] = defaultdict(list)
    for _, block, part in blueprint.body:
        keys_by_block[block] += [key for key, _ in part.list_roles()]
    lists = _find_block_lists(settings).values()
    intervals = _find_numbers(settings, _INTERVALS).values()
    trailing_counts = _find_numbers(settings, _TRAILING_COUNTS).values()
    first_windowed = settings.get_count("max_window_layers")

    firsts: dict[str, int] = {}
    for block in range(settings.blocks):
        traits = [
            keys_by_block[block],
            [entries[block] for entries in lists],
            [(block + 1) % interval == 0 for interval in intervals],
            [block >= settings.blocks - count for count in trailing_counts],
            bool(settings.get("use_sliding_window")) and block >= first_windowed,
        ]
        firsts.setdefault(repr(traits), block)
    return list(firsts.values())


def choose_blocks(settings: Settings, blueprint: Blueprint, count: int | None) -> list[int]:
    """Return, for each block of the twin, the number of the real block that it stands for.

    Args:
        settings: Those of the real model.
        blueprint: The real model's.
        count: How many blocks the twin has. None is for as few as show every kind of block.
    """
    firsts = _find_first_of_each_kind(settings, blueprint)
    pattern_length = firsts[-1] + 1
    if count is None:
        needed = pattern_length if pattern_length <= _LONGEST_KEPT_PATTERN else len(firsts)
        count = min(max(needed, _LEAST_BLOCKS), _MOST_BLOCKS)
    if count >= pattern_length:
        return [block % settings.blocks for block in range(count)]
    others = [block for block in range(pattern_length) if block not in firsts]
    return sorted([*firsts, *others][:count])


def restate_blocks(settings: Settings, chosen: list[int]) -> Config:
    """Return the keys that change when a model keeps only these of its blocks."""
    keys: Config = {"num_hidden_layers": len(chosen)}
    for key, entries in _find_block_lists(settings).items():
        keys[key] = [entries[block] for block in chosen]
    for key in _NUMBER_LISTS:
        if numbers := settings.get_list(key):
            keys[key] = [new for new, block in enumerate(chosen) if block in numbers]
    for key, count in _find_numbers(settings, _LEADING_COUNTS).items():
        keys[key] = sum(block < count for block in chosen)
    for key, count in _find_numbers(settings, _TRAILING_COUNTS).items():
        keys[key] = sum(block >= settings.blocks - count for block in chosen)
    for key, interval in _find_numbers(settings, _INTERVALS).items():
        singled_out = (new for new, block in enumerate(chosen) if (block + 1) % interval == 0)
        keys[key] = next(singled_out, interval - 1) + 1
    if isinstance(overrides := settings.get(OVERRIDES), Mapping):
        by_number = {int(key): value for key, value in overrides.items() if key.isdecimal()}
        keys[OVERRIDES] = {
            str(new): by_number[block] for new, block in enumerate(chosen) if block in by_number
        }
    return keys
