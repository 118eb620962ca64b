"""Spelling a config.json so that mlx_lm reads from it what transformers does.

mlx_lm has a dataclass of settings for each architecture. It skips the keys that this lacks, and
most lack the `rope_parameters` that transformers 5 saves. So a config that is copied as it is may
give a model that runs, with another rope. The source's own spelling stays beside the new one.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from uqff.architectures.config_reader import ConfigReader
from uqff.architectures.mlx_forms import MlxForm, find_mlx_form
from uqff.architectures.registry import find_architecture, read_settings
from uqff.architectures.rope import ORIGINAL_CONTEXT, read_rope, read_scaling
from uqff.architectures.settings import Settings
from uqff.architectures.tying import TIE_KEY, find_head_and_embedding
from uqff.core.model import Config, Model
from uqff.errors import InvalidError, quote
from uqff.formats.assets import CONFIG

_NO_PART_OF_SCALING = ("rope_theta", "partial_rotary_factor")

# The parameters of a scaling that mlx_lm does not read, with the values at which that is harmless.
_IGNORED_IN_SCALING = {"attention_factor": None, "truncate": True}


def repair_config(model: Model) -> Model:
    """Return the model with its config as mlx_lm needs it, and note that as a repair."""
    config, form = model.config, find_mlx_form(model.config)
    architecture = find_architecture(config)
    if config is None or architecture is None or form is None or form.config is None:
        return model
    try:
        keys = _restate(read_settings(config), form.config)
    except InvalidError:  # other checks report a config that makes no sense
        return model
    keys["model_type"] = form.model_type or config.get("model_type") or architecture.name
    if form.is_tied is None and config.get(TIE_KEY) is None:
        head, _ = find_head_and_embedding(model.views, config)
        keys |= {TIE_KEY: False} if head is not None else {}
    changes = {
        key: value for key, value in keys.items() if key not in config or config[key] != value
    }
    if not changes:
        return model
    listed = ", ".join(f"{key} to {_show(value)}" for key, value in changes.items())
    change = f"set {listed}, for mlx_lm to read it as transformers does"
    return replace(model, config=config | changes).note_repair(CONFIG, change)


def _show(value: Any) -> str:
    return "null" if value is None else quote(value, 60)


def _restate(settings: Settings, reader: ConfigReader) -> Config:
    rope = read_rope(settings)
    derived = {
        "num_key_value_heads": settings.kv_heads,
        "head_dim": settings.head_dim,
        **{key: rope.get(key) for key in _NO_PART_OF_SCALING},
    }
    keys = {key: derived.get(key, settings.get(key)) for key in reader.needed_keys}
    if not reader.reads_rope_parameters:
        for key in _NO_PART_OF_SCALING:
            if rope.get(key) != (settings.get(key) or 1):  # it is in `rope_parameters` alone
                keys[key] = rope.get(key)
        keys |= _state_scaling(settings, reader)
    keys = {
        key: value for key, value in keys.items() if value is not None or key in settings.config
    }
    return keys | reader.restate(replace(settings, config={**settings.config, **keys}))


def _state_scaling(settings: Settings, reader: ConfigReader) -> Config:
    scaling, rope = read_scaling(settings), read_rope(settings)
    if scaling is None:  # a class that has a `rope_kind_key` refuses a scaling of no kind
        return {"rope_scaling": None} if reader.rope_kind_key == "type" else {}
    kind = scaling["rope_type"]
    if kind not in (reader.rope_scalings or ()):
        return {}
    stated = settings.get("rope_scaling") or {}
    keys = {key: value for key, value in rope.config.items() if key not in _NO_PART_OF_SCALING}
    if ORIGINAL_CONTEXT in scaling:
        keys[ORIGINAL_CONTEXT] = scaling[ORIGINAL_CONTEXT]
    if "type" in stated and "rope_type" not in stated:
        del keys["rope_type"]
    elif reader.rope_kind_key == "type":
        keys["type"] = kind
    return {"rope_scaling": {**stated, **keys}}


def explain_misreadings(config: Config, form: MlxForm) -> Iterator[str]:
    """Name the settings that mlx_lm does not compute, however they are spelled."""
    if form.config is None:
        return
    with contextlib.suppress(InvalidError):  # other checks report a config that makes no sense
        settings = read_settings(config)
        rope = read_rope(settings)
        kind = rope.get("rope_type")
        if kind not in ("default", *(form.config.rope_scalings or ())):
            yield (
                f"mlx_lm has no rope scaling {quote(kind)} for this architecture, so it will "
                "refuse the config, or run the model unscaled and give other results"
            )
        yield from _explain_ignored(settings, form.config.assume(settings))
        yield from _explain_ignored(rope, _IGNORED_IN_SCALING)
        if config.get("rope_traditional", form.has_adjacent_rope) != form.has_adjacent_rope:
            yield "mlx_lm heeds rope_traditional, which transformers ignores; remove it"
        yield from form.config.explain(settings)
        if form.ignores_window and (window := _find_window(settings)):
            yield (
                f"mlx_lm ignores the sliding_window of this architecture, so past {window:,} "
                "tokens it will give other results than transformers"
            )


def _explain_ignored(settings: Settings, assumed: Config) -> Iterator[str]:
    for key, value in assumed.items():
        stated = settings.get(key)
        if stated is not None and stated != value:
            yield (
                f"mlx_lm ignores that {key} is {quote(stated, 60)} and takes {_show(value)}, "
                "so it will fail or give other results than transformers"
            )


def _find_window(settings: Settings) -> int | None:
    """Return the sliding window, if some block has one that is shorter than the context."""
    window, kinds = settings.get("sliding_window"), settings.get_list("layer_types")
    if type(window) is not int or settings.get("use_sliding_window") is False:
        return None
    if kinds and "sliding_attention" not in kinds:
        return None
    return window if window < settings.get_size("max_position_embeddings") else None
