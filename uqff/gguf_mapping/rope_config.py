"""Recovering a config's rope settings from the keys and tensors of a GGUF.

The settings are in the older spelling, which transformers and mistral.rs both read. A GGUF whose
rope no config can describe is refused.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from uqff.architectures.gguf_form import GgufForm
from uqff.architectures.gguf_keys import GgufKeys, shorten_float32
from uqff.architectures.rope import ORIGINAL_CONTEXT, read_rope
from uqff.architectures.settings import Settings, is_positive_float32
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError
from uqff.gguf_mapping.rope import (
    ATTENTION_FACTOR_KEY,
    LLAMA3_TENSOR,
    LONGROPE_TENSORS,
    ORIGINAL_CONTEXT_KEY,
    ROPE_TENSORS,
    Llama3Scaling,
    compute_attention_factor,
    compute_frequencies,
)
from uqff.quant.dtypes import F32
from uqff.storage.buffers import Array

_DEFAULT_THETA = 10000.0
# The keys that tune YaRN, each with the only value that is accepted.
_YARN_DEFAULTS = {
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


def recover_rope_config(
    form: GgufForm, keys: GgufKeys, settings: Settings, tensors: Mapping[str, View]
) -> dict[str, Any]:
    """Return the entries of a config that describe a GGUF's rope.

    Args:
        form: What llama.cpp supports for the architecture.
        keys: The GGUF's keys under that architecture's prefix.
        settings: The rest of the config, which has been recovered already.
        tensors: Those of `ROPE_TENSORS` that the GGUF has.

    Raises:
        InvalidError: A key or a tensor makes no sense.
        UnsupportedError: No config can describe this rope.
    """
    context, head_dim = settings.get_size("max_position_embeddings"), settings.head_dim
    rotated = keys.get_size("rope.dimension_count", head_dim, most=head_dim)
    theta = keys.get_real("rope.freq_base", _DEFAULT_THETA)
    config: dict[str, Any] = {"rope_theta": theta}
    if rotated % 2 or (rotated != head_dim and not form.has_partial_rope):
        raise keys.make_unsupported_error("rope.dimension_count")
    if rotated != head_dim:
        config["partial_rotary_factor"] = _compute_rotated_share(rotated, head_dim)

    from_tensors = _recover_scaling_from_tensors(tensors, theta, rotated // 2) if tensors else None
    from_keys = _recover_scaling_from_keys(keys, context)
    scaling = from_tensors or from_keys or {}
    kind = scaling.get("rope_type", scaling.get("type"))
    if (from_tensors and from_keys) or (scaling and kind not in form.rope_scalings):
        message = f"no config.json gives a {form.name} this {kind} rope scaling"
        raise UnsupportedError("gguf-architecture", message)
    if "longrope" in form.rope_scalings:
        config[ORIGINAL_CONTEXT] = keys.get_size(ORIGINAL_CONTEXT_KEY, context)

    attention_factor = keys.get_real(ATTENTION_FACTOR_KEY, 1.0)
    if kind == "longrope":
        original_context = config[ORIGINAL_CONTEXT]
        default = compute_attention_factor(context / original_context, original_context)
        if not math.isclose(attention_factor, default, rel_tol=1e-6):
            scaling["attention_factor"] = attention_factor
    elif attention_factor != 1:
        raise keys.make_unsupported_error(ATTENTION_FACTOR_KEY)

    if scaling:
        config["rope_scaling"] = scaling
    return config


def fold_rope_tensors(views: dict[str, View], config: dict[str, Any]) -> None:
    """Remove the rope tensors from `views`, and put the scaling that they hold into `config`.

    When mistral.rs exports a GGUF it keeps these tensors, under `model.`, and leaves the scaling
    out of the config that it writes.
    """
    held = [name for name in ROPE_TENSORS if f"model.{name}" in views]
    tensors = {name: views.pop(f"model.{name}") for name in held}
    if not tensors:
        return
    settings = Settings(config, {"rope_theta": _DEFAULT_THETA})
    parameters = read_rope(settings)
    rotated = int(settings.head_dim * parameters.get_real("partial_rotary_factor"))
    theta = parameters.get_real("rope_theta")
    config["rope_scaling"] = _recover_scaling_from_tensors(tensors, theta, max(rotated // 2, 1))


def _compute_rotated_share(rotated: int, head_dim: int) -> float:
    share = rotated / head_dim
    # Readers multiply and then round down, so the share must not come out a little too small.
    return share if int(share * head_dim) == rotated else math.nextafter(share, 1)


def _recover_scaling_from_keys(keys: GgufKeys, context: int) -> dict[str, Any] | None:
    """Return the `rope_scaling` for linear or YaRN scaling, or None if the keys set neither."""
    kind = keys.get("rope.scaling.type", "linear")
    factor_key = "rope.scaling.factor"
    if keys.get(factor_key) is None:
        factor_key = "rope.scale_linear"  # This is its name in older files.
    if kind in ("none", "longrope") or keys.get(factor_key, 0) in (0, 1):
        return None
    if kind not in ("linear", "yarn"):
        raise keys.make_unsupported_error("rope.scaling.type")

    scaling = {"rope_type": kind, "factor": keys.get_real(factor_key)}
    if kind == "yarn":
        for key, default in _YARN_DEFAULTS.items():
            if keys.get(key, default) != default:
                cause = "and llama.cpp's releases disagree on what that means"
                raise keys.make_unsupported_error(key, cause)
        scaling[ORIGINAL_CONTEXT] = keys.get_size(ORIGINAL_CONTEXT_KEY, context)
    return scaling


def _recover_scaling_from_tensors(
    tensors: Mapping[str, View], theta: float, pair_count: int
) -> dict[str, Any] | None:
    """Return the `rope_scaling` for Llama 3's scaling or LongRoPE, or None if nothing is scaled."""
    if set(tensors) == {LLAMA3_TENSOR}:
        return _recover_llama3(tensors[LLAMA3_TENSOR], theta, pair_count)
    if set(tensors) != set(LONGROPE_TENSORS.values()):
        message = f"rope takes {LLAMA3_TENSOR} or both sets of factors, not {' and '.join(tensors)}"
        raise InvalidError("gguf-model", message)
    scaling: dict[str, Any] = {"type": "longrope"}
    for key, name in LONGROPE_TENSORS.items():
        scaling[key] = list(map(shorten_float32, _read_factors(tensors[name], pair_count)))
    return scaling


def _read_factors(view: View, pair_count: int) -> Array:
    if view.shape == (pair_count,) and view.dtype.is_float:
        values = view.read_values(0, pair_count, F32).view("<f4")
        if all(map(is_positive_float32, values.tolist())):
            return values.astype(float)
    message = (
        f"it must hold {pair_count} positive numbers, one for each pair of a head's dimensions"
    )
    raise InvalidError("gguf-model", message, file=view.file, tensor=view.name)


def _recover_llama3(view: View, theta: float, pair_count: int) -> dict[str, Any] | None:
    """Find parameters of Llama 3's scaling that give the divisors which a tensor holds."""
    divisors = _read_factors(view, pair_count)
    frequencies = compute_frequencies(theta, pair_count)
    if (divisors == 1).all():
        return None
    with np.errstate(all="ignore"):
        for guess in _guess_llama3(divisors, frequencies):
            if np.allclose(guess.compute_divisors(frequencies), divisors, rtol=1e-5, atol=0):
                return {
                    "rope_type": "llama3",
                    "factor": guess.factor,
                    "low_freq_factor": guess.low_turns,
                    "high_freq_factor": guess.high_turns,
                    ORIGINAL_CONTEXT: guess.original_context,
                }
    message = "no llama3 rope scaling gives these divisors, so no config.json can stand for them"
    raise UnsupportedError("gguf-architecture", message, file=view.file, tensor=view.name)


def _guess_llama3(divisors: Array, frequencies: Array) -> Iterator[Llama3Scaling]:
    """List parameters that may give these divisors, with the roundest first.

    The two counts of turns leave a trace only in their ratios to the original context. So that
    context is taken to be the power of two which brings the low count nearest to 1.
    """
    factor = shorten_float32(divisors.max())
    yield Llama3Scaling(factor, 1.0, 4.0, 8192)  # Meta's own models have these.

    low_frequency, slope = _fit_ramp(divisors, frequencies)
    if not (2**-31 < low_frequency < 1 and 0 < slope < math.inf):
        return
    high_frequency = low_frequency + 1 / slope
    context = 1 << round(-math.log2(low_frequency))
    for digits in (3, 12):
        low_turns = round(context * low_frequency, digits)
        high_turns = round(context * high_frequency, digits)
        yield Llama3Scaling(factor, low_turns, high_turns, context)


def _fit_ramp(divisors: Array, frequencies: Array) -> tuple[float, float]:
    """Return the frequency at which the blend starts, and its slope.

    The share of a frequency that is left unscaled is 0 for low ones and 1 for high ones. Between
    those two plateaus it rises in a straight line with the frequency.
    """
    fully_scaled = 1 / divisors.max()
    unscaled_shares = (1 / divisors - fully_scaled) / (1 - fully_scaled)
    on_ramp = np.flatnonzero((unscaled_shares > 1e-6) & (unscaled_shares < 1 - 1e-6))
    if on_ramp.size > 1:
        first, last = on_ramp[0], on_ramp[-1]
    else:  # Too few points lie on the ramp, so the steepest step between neighbours stands for it.
        slopes = np.diff(unscaled_shares) / np.diff(frequencies)
        first = int(slopes.argmax()) if slopes.size else 0
        last = min(first + 1, slopes.size)
    rise = unscaled_shares[first] - unscaled_shares[last]
    slope = rise / (frequencies[first] - frequencies[last])
    return float(frequencies[last] - unscaled_shares[last] / slope), float(slope)
