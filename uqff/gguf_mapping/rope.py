"""Rope scaling. A config describes it with parameters; GGUF with keys, or with tensors of factors."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from uqff.architectures.gguf_form import GgufForm, make_setting_error
from uqff.architectures.gguf_keys import GgufKeys, shorten_float32
from uqff.architectures.rope import ORIGINAL_CONTEXT, read_rope
from uqff.architectures.settings import Settings, is_positive_float32, make_config_error
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError, quote
from uqff.quant.dtypes import F32
from uqff.storage.buffers import Array

FREQS = "rope_freqs.weight"
FACTORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}
TENSORS = (FREQS, *FACTORS.values())
_ORIGINAL_KEY, _ATTENTION_KEY = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_YARN_FIXED = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_YARN_FIXED_KEYS = {
    "beta_fast": 32,
    "beta_slow": 1,
    "attn_factor": 1,
    "ext_factor": 1,
    "log_multiplier": 0,
}


@dataclass(slots=True)
class Rope:
    """A config's rope as GGUF holds it. Each key has its type and value."""

    keys: dict[str, tuple[str, Any]]
    tensors: dict[str, Array] = field(default_factory=dict)


def _frequencies(theta: float, count: int) -> Array:
    """Turns for each position, of each pair of dimensions."""
    return np.array([theta ** (-pair / count) / math.tau for pair in range(count)])


def _llama3_divisors(
    frequencies: Array, factor: float, low: float, high: float, length: int
) -> Array:
    smooth = np.clip((length * frequencies - low) / (high - low), 0, 1)
    divisors: Array = 1 / ((1 - smooth) / factor + smooth)
    return divisors


def _attention_factor(stretch: float, length: int) -> float:
    return (
        math.sqrt(1 + math.log(stretch) / math.log(length)) if stretch > 1 and length > 1 else 1.0
    )


def _linear(rope: Rope, p: Settings, pairs: int, context: int) -> None:
    rope.keys |= {
        "rope.scaling.type": ("str", p.get("rope_type")),
        "rope.scaling.factor": ("f32", p.get_real("factor")),
    }


def _yarn(rope: Rope, p: Settings, pairs: int, context: int) -> None:
    for key in (*_YARN_FIXED, "attention_factor", "mscale", "mscale_all_dim"):
        if p.get(key) not in (None, _YARN_FIXED.get(key)):
            raise make_setting_error(f"yarn's {key}", p.get(key), "would use the default")
    _linear(rope, p, pairs, context)
    rope.keys[_ORIGINAL_KEY] = "u32", p.get_size(ORIGINAL_CONTEXT)


def _llama3(rope: Rope, p: Settings, pairs: int, context: int) -> None:
    factor, low, high = (
        p.get_real(key) for key in ("factor", "low_freq_factor", "high_freq_factor")
    )
    if low >= high:
        raise make_config_error(
            f"low_freq_factor is {low}, expected less than the high_freq_factor of {high}"
        )
    frequencies = _frequencies(p.get_real("rope_theta"), pairs)
    rope.tensors[FREQS] = _llama3_divisors(
        frequencies, factor, low, high, p.get_size(ORIGINAL_CONTEXT)
    )


def _longrope(rope: Rope, p: Settings, pairs: int, context: int) -> None:
    for key, name in FACTORS.items():
        if len(factors := p.get_list(key)) != pairs or not all(map(is_positive_float32, factors)):
            raise make_config_error(f"{key} is {quote(factors)}, expected {pairs} positive numbers")
        rope.tensors[name] = np.array(factors, float)
    length = p.get_size(ORIGINAL_CONTEXT)
    stretch = context / length if p.get("factor") is None else p.get_real("factor")
    attention = (
        _attention_factor(stretch, length)
        if p.get("attention_factor") is None
        else p.get_real("attention_factor")
    )
    rope.keys |= {_ORIGINAL_KEY: ("u32", length), _ATTENTION_KEY: ("f32", attention)}


_SCALINGS: dict[str, Callable[[Rope, Settings, int, int], None]] = {
    "linear": _linear,
    "yarn": _yarn,
    "llama3": _llama3,
    "longrope": _longrope,
}


def rope_of_config(form: GgufForm, c: Settings) -> Rope:
    p = read_rope(c)
    kind, part = p.get("rope_type"), p.get_real("partial_rotary_factor")
    if part != 1 and (not form.has_partial_rope or part > 1):
        raise make_setting_error(
            "partial_rotary_factor", part, f"rotates whole heads of a {form.name}"
        )
    rotated = int(c.head_dim * part)
    if rotated % 2 or not rotated:
        raise make_config_error(
            f"rope would turn {rotated} dimensions of a head, expected an even number"
        )
    rope = Rope(
        {
            "rope.dimension_count": ("u32", rotated),
            "rope.freq_base": ("f32", p.get_real("rope_theta")),
        }
    )
    if isinstance(kind, str):
        kind = form.rope_aliases.get(kind, kind)
    if kind in form.rope_scalings:
        _SCALINGS[kind](rope, p, rotated // 2, c.get_size("max_position_embeddings"))
    elif kind != "default":
        raise make_setting_error(
            "rope_type", kind, f"has only {' and '.join(form.rope_scalings)} for a {form.name}"
        )
    return rope


def _factors(view: View, pairs: int) -> Array:
    if view.shape == (pairs,) and view.dtype.is_float:
        values = view.read_values(0, pairs, F32).view("<f4")
        if all(map(is_positive_float32, values.tolist())):
            return values.astype(float)
    message = f"it must hold {pairs} positive numbers, one for each pair of a head's dimensions"
    raise InvalidError("gguf-model", message, file=view.file, tensor=view.name)


def _llama3_candidates(divisors: Array, frequencies: Array) -> Iterator[tuple[float, float, int]]:
    """Low and high factors with a length, the roundest first. Only their ratios to the length leave a trace."""
    yield 1.0, 4.0, 8192
    # Between its two plateaus, the share that is left unscaled rises in a line with the frequency.
    smooth = (1 / divisors - 1 / divisors.max()) / (1 - 1 / divisors.max())
    ramp = np.flatnonzero((smooth > 1e-6) & (smooth < 1 - 1e-6))
    slopes = np.diff(smooth) / np.diff(frequencies)
    steepest = int(slopes.argmax()) if slopes.size else 0
    first, last = (
        (ramp[0], ramp[-1]) if ramp.size > 1 else (steepest, min(steepest + 1, slopes.size))
    )
    slope = (smooth[first] - smooth[last]) / (frequencies[first] - frequencies[last])
    start = float(frequencies[last] - smooth[last] / slope)
    if 2**-31 < start < 1 and 0 < slope < math.inf:
        length = 1 << round(-math.log2(start))
        for digits in (3, 12):
            yield (
                round(length * start, digits),
                round(length * (start + 1 / float(slope)), digits),
                length,
            )


def _llama3_of(view: View, theta: float, pairs: int) -> dict[str, Any] | None:
    divisors, frequencies = _factors(view, pairs), _frequencies(theta, pairs)
    if (divisors == 1).all():
        return None
    factor = shorten_float32(divisors.max())
    with np.errstate(all="ignore"):
        for low, high, length in _llama3_candidates(divisors, frequencies):
            if np.allclose(
                _llama3_divisors(frequencies, factor, low, high, length),
                divisors,
                rtol=1e-5,
                atol=0,
            ):
                ends = {"low_freq_factor": low, "high_freq_factor": high}
                return {"rope_type": "llama3", "factor": factor, **ends, ORIGINAL_CONTEXT: length}
    message = "no llama3 rope scaling gives these divisors, so no config.json can stand for them"
    raise UnsupportedError("gguf-architecture", message, file=view.file, tensor=view.name)


def scaling_of_tensors(
    tensors: Mapping[str, View], theta: float, pairs: int
) -> dict[str, Any] | None:
    """`rope_scaling`, from those of `TENSORS` that a model has."""
    if set(tensors) == {FREQS}:
        return _llama3_of(tensors[FREQS], theta, pairs)
    if set(tensors) != set(FACTORS.values()):
        raise InvalidError(
            "gguf-model", f"rope takes {FREQS} or both sets of factors, not {' and '.join(tensors)}"
        )
    lists = {
        key: list(map(shorten_float32, _factors(tensors[name], pairs)))
        for key, name in FACTORS.items()
    }
    return {"type": "longrope", **lists}


def _scaling_of_keys(keys: GgufKeys, context: int) -> dict[str, Any] | None:
    kind = keys.get("rope.scaling.type", "linear")
    factor_key = (
        "rope.scaling.factor"
        if keys.get("rope.scaling.factor") is not None
        else "rope.scale_linear"
    )
    if kind in ("none", "longrope") or keys.get(factor_key, 0) in (0, 1):
        return None
    if kind not in ("linear", "yarn"):
        raise keys.make_unsupported_error("rope.scaling.type")
    scaling = {"rope_type": kind, "factor": keys.get_real(factor_key)}
    for name, usual in _YARN_FIXED_KEYS.items() if kind == "yarn" else ():
        if keys.get(f"rope.scaling.yarn_{name}", usual) != usual:
            raise keys.make_unsupported_error(
                f"rope.scaling.yarn_{name}", "and llama.cpp's releases disagree on what that means"
            )
    return scaling | (
        {ORIGINAL_CONTEXT: keys.get_size(_ORIGINAL_KEY, context)} if kind == "yarn" else {}
    )


def rope_of_gguf(
    form: GgufForm, keys: GgufKeys, c: Settings, tensors: Mapping[str, View]
) -> dict[str, Any]:
    """The keys of a config, in the older spelling, which transformers and the engine both read."""
    context, rotated = (
        c.get_size("max_position_embeddings"),
        keys.get_size("rope.dimension_count", c.head_dim, most=c.head_dim),
    )
    config: dict[str, Any] = {"rope_theta": keys.get_real("rope.freq_base", 10000.0)}
    if rotated % 2 or (rotated != c.head_dim and not form.has_partial_rope):
        raise keys.make_unsupported_error("rope.dimension_count")
    if rotated != c.head_dim:
        part = rotated / c.head_dim  # readers multiply and then round down
        config["partial_rotary_factor"] = (
            part if int(part * c.head_dim) == rotated else math.nextafter(part, 1)
        )
    by_tensors = (
        scaling_of_tensors(tensors, config["rope_theta"], rotated // 2) if tensors else None
    )
    by_keys = _scaling_of_keys(keys, context)
    scaling = by_tensors or by_keys
    kind = scaling and scaling.get("rope_type", "longrope")
    if (by_tensors and by_keys) or (scaling and kind not in form.rope_scalings):
        raise UnsupportedError(
            "gguf-architecture", f"no config.json gives a {form.name} this {kind} rope scaling"
        )
    if "longrope" in form.rope_scalings:
        config[ORIGINAL_CONTEXT] = keys.get_size(_ORIGINAL_KEY, context)
    attention = keys.get_real(_ATTENTION_KEY, 1.0)
    if scaling and kind == "longrope":
        if not math.isclose(
            attention,
            _attention_factor(context / config[ORIGINAL_CONTEXT], config[ORIGINAL_CONTEXT]),
            rel_tol=1e-6,
        ):
            scaling["attention_factor"] = attention
    elif attention != 1:
        raise keys.make_unsupported_error(_ATTENTION_KEY)
    return config | ({"rope_scaling": scaling} if scaling else {})


def fold_rope_tensors(views: dict[str, View], config: dict[str, Any]) -> None:
    """The engine's export of a GGUF keeps these tensors under `model.`, and leaves the scaling out of its config."""
    tensors = {name: views.pop(f"model.{name}") for name in TENSORS if f"model.{name}" in views}
    if tensors:
        p = read_rope(c := Settings(config, {"rope_theta": 1e4}))
        pairs = int(c.head_dim * p.get_real("partial_rotary_factor")) // 2
        config["rope_scaling"] = scaling_of_tensors(
            tensors, p.get_real("rope_theta"), max(pairs, 1)
        )
