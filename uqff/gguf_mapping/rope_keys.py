"""Turning a config's rope settings into the keys and tensors of a GGUF.

A setting that llama.cpp would ignore is refused, as the model would run and be wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uqff.architectures.gguf_form import GgufForm, make_setting_error
from uqff.architectures.rope import ORIGINAL_CONTEXT, read_rope
from uqff.architectures.settings import Settings, is_positive_float32, make_config_error
from uqff.errors import quote
from uqff.gguf_mapping.rope import (
    ATTENTION_FACTOR_KEY,
    LLAMA3_TENSOR,
    LONGROPE_TENSORS,
    ORIGINAL_CONTEXT_KEY,
    Llama3Scaling,
    compute_attention_factor,
    compute_frequencies,
)
from uqff.storage.buffers import Array

# The settings of YaRN that are not written, each with the only value that it may therefore have.
_YARN_DEFAULTS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


@dataclass(slots=True)
class Rope:
    """A config's rope settings as a GGUF holds them.

    Attributes:
        keys: The type and the value of each key, whose name lacks the architecture's prefix.
        tensors: The values of each tensor of factors.
    """

    keys: dict[str, tuple[str, Any]]
    tensors: dict[str, Array] = field(default_factory=dict)


def translate_rope(form: GgufForm, settings: Settings) -> Rope:
    """Return the keys and tensors that give llama.cpp the rope that a config describes.

    Raises:
        InvalidError: A setting makes no sense.
        UnsupportedError: llama.cpp cannot follow a setting for this architecture.
    """
    parameters = read_rope(settings)
    rotated = _count_rotated_dimensions(form, settings, parameters)
    theta = parameters.get_real("rope_theta")
    rope = Rope({"rope.dimension_count": ("u32", rotated), "rope.freq_base": ("f32", theta)})

    kind = parameters.get("rope_type")
    if isinstance(kind, str):
        kind = form.rope_aliases.get(kind, kind)
    if kind in form.rope_scalings:
        context = settings.get_size("max_position_embeddings")
        _SCALINGS[kind](rope, parameters, rotated // 2, context)
    elif kind != "default":
        known = " and ".join(form.rope_scalings)
        raise make_setting_error("rope_type", kind, f"has only {known} for a {form.name}")
    return rope


def _count_rotated_dimensions(form: GgufForm, settings: Settings, parameters: Settings) -> int:
    share = parameters.get_real("partial_rotary_factor")
    if share > 1 or (share < 1 and not form.has_partial_rope):
        cause = f"rotates whole heads of a {form.name}"
        raise make_setting_error("partial_rotary_factor", share, cause)
    rotated = int(settings.head_dim * share)
    if rotated % 2 or not rotated:
        message = f"rope would turn {rotated} dimensions of a head, expected an even number"
        raise make_config_error(message)
    return rotated


def _add_linear(rope: Rope, parameters: Settings, pair_count: int, context: int) -> None:
    rope.keys["rope.scaling.type"] = "str", parameters.get("rope_type")
    rope.keys["rope.scaling.factor"] = "f32", parameters.get_real("factor")


def _add_yarn(rope: Rope, parameters: Settings, pair_count: int, context: int) -> None:
    for key, default in _YARN_DEFAULTS.items():
        value = parameters.get(key)
        if value not in (None, default):
            raise make_setting_error(f"yarn's {key}", value, "would use the default")
    _add_linear(rope, parameters, pair_count, context)  # YaRN has the same two keys, and a third.
    rope.keys[ORIGINAL_CONTEXT_KEY] = "u32", parameters.get_size(ORIGINAL_CONTEXT)


def _add_dynamic(rope: Rope, parameters: Settings, pair_count: int, context: int) -> None:
    """Only the form with an `alpha` is fixed. It is a plain rope with a greater theta."""
    if parameters.get("alpha") is None or pair_count < 2:
        raise make_setting_error("rope_type", "dynamic", "cannot change theta as a text grows")
    stretch = parameters.get_real("alpha") ** (pair_count / (pair_count - 1))
    theta = parameters.get_real("rope_theta") * stretch
    if not is_positive_float32(theta):
        raise make_config_error(f"alpha makes rope_theta {theta:.3g}, beyond the range of float32")
    rope.keys["rope.freq_base"] = "f32", theta


def _add_llama3(rope: Rope, parameters: Settings, pair_count: int, context: int) -> None:
    factor = parameters.get_real("factor")
    low, high = parameters.get_real("low_freq_factor"), parameters.get_real("high_freq_factor")
    if low >= high:
        message = f"low_freq_factor is {low}, expected less than the high_freq_factor of {high}"
        raise make_config_error(message)
    frequencies = compute_frequencies(parameters.get_real("rope_theta"), pair_count)
    scaling = Llama3Scaling(factor, low, high, parameters.get_size(ORIGINAL_CONTEXT))
    rope.tensors[LLAMA3_TENSOR] = scaling.compute_divisors(frequencies)


def _add_longrope(rope: Rope, parameters: Settings, pair_count: int, context: int) -> None:
    for key, tensor_name in LONGROPE_TENSORS.items():
        factors = parameters.get_list(key)
        if len(factors) != pair_count or not all(map(is_positive_float32, factors)):
            message = f"{key} is {quote(factors)}, expected {pair_count} positive numbers"
            raise make_config_error(message)
        rope.tensors[tensor_name] = np.array(factors, float)

    original_context = parameters.get_size(ORIGINAL_CONTEXT)
    stretch = context / original_context
    if parameters.get("factor") is not None:
        stretch = parameters.get_real("factor")
    attention_factor = compute_attention_factor(stretch, original_context)
    if parameters.get("attention_factor") is not None:
        attention_factor = parameters.get_real("attention_factor")
    rope.keys[ORIGINAL_CONTEXT_KEY] = "u32", original_context
    rope.keys[ATTENTION_FACTOR_KEY] = "f32", attention_factor


# For each `rope_type`, the function that adds its keys and tensors. It is given the config's rope
# parameters, the number of pairs of rotated dimensions, and the length of the model's context.
_SCALINGS: dict[str, Callable[[Rope, Settings, int, int], None]] = {
    "linear": _add_linear,
    "yarn": _add_yarn,
    "dynamic": _add_dynamic,
    "llama3": _add_llama3,
    "longrope": _add_longrope,
}
