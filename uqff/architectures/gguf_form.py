"""How a description says what its architecture is in GGUF, and the rules that families share.

`uqff.gguf_mapping` handles what all architectures have: the sizes, rope, the tokenizer, and the
tensors' names, which follow from their roles. A `GgufForm` adds what is particular to one.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.roles import Role
from uqff.architectures.settings import Settings
from uqff.core.model import Config
from uqff.core.view import View
from uqff.errors import UnsupportedError, quote
from uqff.limits import MAX_BLOCKS_OR_EXPERTS

WINDOW_KEY = "attention.sliding_window"
LAYER_NORM_EPSILON_KEY = "attention.layer_norm_epsilon"

TypedKey: TypeAlias = tuple[str, str, Any]
"""A GGUF key without the architecture's prefix, the name of its type, and its value."""

GgufViews: TypeAlias = Mapping[str, View]
"""Tensors under GGUF's names."""

KeyWriter: TypeAlias = Callable[["GgufForm", Settings], Iterable[TypedKey]]
"""Gives keys for a config. It refuses a setting that llama.cpp would silently compute otherwise."""

KeyReader: TypeAlias = Callable[[GgufKeys, Settings, GgufViews], Config]
"""Gives entries of a config for a GGUF. Its `Settings` hold the sizes that all models have."""

QKV = frozenset({Role.QUERY, Role.KEY, Role.VALUE})


class GgufForm(NamedTuple):
    """What llama.cpp needs to be told of an architecture, and what it can compute for it."""

    name: str  # the value of `general.architecture`, and the prefix of the model's keys
    writers: tuple[KeyWriter, ...] = ()
    readers: tuple[KeyReader, ...] = ()
    is_read_back: bool = True  # False if such a file is read as another architecture of that name
    has_experts: bool = False  # tells apart two architectures that share a name
    activation: str = "silu"  # llama.cpp has one for each architecture, and no key for it
    activation_key: str = "hidden_act"  # where the config states it
    activation_aliases: tuple[str, ...] = ()  # other names that configs have for it
    epsilon_key: str = "attention.layer_norm_rms_epsilon"
    config_epsilon_key: str = "rms_norm_eps"
    optional_tensors: str | None = None  # a regular expression for others that llama.cpp takes
    biased_roles: frozenset[Role] = QKV  # llama.cpp refuses a file with any other bias
    is_always_tied: bool = False
    has_free_head_dim: bool = True  # it may differ from hidden_size / num_attention_heads
    has_adjacent_rope: bool = False  # the rows of Q and K are reordered into pairs
    has_partial_rope: bool = False
    rope_scalings: tuple[str, ...] = ("linear", "yarn")  # those computed as transformers does
    rope_aliases: Mapping[str, str] = {}  # older names of those


def make_setting_error(key: str, value: object, instead: str) -> UnsupportedError:
    """Build the error for a setting that llama.cpp would load in silence, and get wrong."""
    message = f"{key} is {quote(value)} in config.json, and llama.cpp {instead}"
    return UnsupportedError("gguf-setting", message)


def check_window_unused(form: GgufForm, settings: Settings) -> list[TypedKey]:
    """Refuse a window shorter than the context, where llama.cpp attends to everything."""
    if 0 < (window := read_window(settings)) < settings.get_size("max_position_embeddings"):
        remedy = (
            f"to accept a context of {window:,}, "
            "set max_position_embeddings to that in a copy of the config"
        )
        instead = f"ignores the window of a {form.name}; {remedy}"
        raise make_setting_error("sliding_window", window, instead)
    return []


def require_flag(key: str, needed: bool, instead: str) -> KeyWriter:
    """Return a writer of no keys, which refuses a switch that is not as llama.cpp needs it."""

    def check(form: GgufForm, settings: Settings) -> list[TypedKey]:
        if settings.get_flag(key) != needed:
            raise make_setting_error(key, not needed, f"{instead} a {form.name}")
        return []

    return check


def state_keys(**config: Any) -> KeyReader:
    """Return a reader that gives these entries, which hold for every GGUF of an architecture."""
    return lambda keys, settings, views: config


def read_window(settings: Settings) -> int:
    """Return the sliding window that any block uses, or 0. The defaults tell which keys count."""
    if "use_sliding_window" in settings.defaults and not settings.get_flag("use_sliding_window"):
        return 0
    if "max_window_layers" in settings.defaults:
        if layer_types := settings.get_list("layer_types"):
            any_block_slides = "sliding_attention" in layer_types
        else:
            any_block_slides = settings.get_size("max_window_layers", least=0) < settings.blocks
        if not any_block_slides:
            return 0
    return settings.get_size("sliding_window", 0, least=0)


def write_expert_counts(form: GgufForm, settings: Settings) -> Iterator[TypedKey]:
    """Say how many experts a block has, and how many of them a token uses."""
    key = "num_local_experts" if settings.get("num_experts") is None else "num_experts"
    count = settings.get_size(key, most=MAX_BLOCKS_OR_EXPERTS)
    yield "expert_count", "u32", count
    yield "expert_used_count", "u32", settings.get_size("num_experts_per_tok", most=count)


def read_expert_counts(keys: GgufKeys, views: GgufViews) -> tuple[int, int]:
    """Return the number of experts, which the stacks at hand bound, and the number used."""
    heights = [view.shape[0] for view in views.values() if len(view.shape) == 3 and view.size]
    count = keys.get_size("expert_count", most=min(max(heights, default=1), MAX_BLOCKS_OR_EXPERTS))
    return count, keys.get_size("expert_used_count", most=count)


def read_attention_bias(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    """GGUF has no key for it: llama.cpp uses each bias that is there."""
    return {"attention_bias": _has_tensor(views, r"blk\.\d+\.attn_(q|k|v|qkv|output)\.bias")}


def read_mlp_bias(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    """Like `read_attention_bias`, for the MLP."""
    return {"mlp_bias": _has_tensor(views, r"blk\.\d+\.ffn_(gate|up|down)\.bias")}


def _has_tensor(views: GgufViews, pattern: str) -> bool:
    return any(re.fullmatch(pattern, name) for name in views)
