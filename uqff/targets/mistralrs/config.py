"""Spelling a config.json so that mistral.rs reads from it what transformers does.

Keys are added or replaced, and the source's own spelling stays beside them. So transformers reads
the result as it read the source. What each loader needs is in its family's `ConfigReader`.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from uqff.architectures.blueprint import is_headless_class
from uqff.architectures.config_reader import ConfigReader
from uqff.architectures.description import Architecture
from uqff.architectures.registry import (
    find_architecture,
    find_mistralrs_loader,
    get_class_name,
    get_text_config,
    read_settings,
)
from uqff.architectures.rope import LOCAL_THETA, is_rope_by_kind, read_rope, read_scaling
from uqff.architectures.settings import Settings, is_positive_float32
from uqff.core.model import Config, Model
from uqff.errors import InvalidError, quote
from uqff.formats.assets import CONFIG
from uqff.formats.jsontext import list_non_finite_keys, tag_non_finite

# This scaling starts past `max_position_embeddings`, which is where mistral.rs ends a text.
_UNREACHED_SCALING = "dynamic"
_POSITIVE_KEYS = (
    "layer_norm_eps",
    "max_position_embeddings",
    "norm_epsilon",
    "rms_norm_eps",
    "rope_theta",
)
_ACTIVATIONS = (
    "gelu",
    "gelu_new",
    "gelu_pytorch_tanh",
    "relu",
    "relu2",
    "relu6",
    "sigmoid",
    "silu",
    "swish",
)


def repair_config(model: Model) -> Model:
    """Return the model with its config as mistral.rs needs it, and note each repair."""
    if model.config is None:
        return model
    config = model.config
    if keys := list_non_finite_keys(config):
        config = tag_non_finite(config)
        change = f"put {quote(keys)} in a form that is JSON, which Infinity and NaN are not"
        model = model.note_repair(CONFIG, change)

    architecture = find_architecture(config)
    if architecture is not None and architecture.mistralrs is not None:
        # Other checks report a config that makes no sense.
        with contextlib.suppress(InvalidError):
            restated = _restate(config, architecture, architecture.mistralrs.config)
            if changes := list(_describe_changes(config, restated)):
                change = f"set {', '.join(changes)}, for mistral.rs to read it as transformers does"
                config, model = restated, model.note_repair(CONFIG, change)
    return replace(model, config=config)


def _restate(config: Config, architecture: Architecture, reader: ConfigReader) -> Config:
    settings = read_settings(config)
    text = dict(get_text_config(config))
    _update(text, _state_needed_keys(settings, reader) | _state_rope(settings, reader))
    _update(text, reader.restate(replace(settings, config=text)))
    restated = text if get_text_config(config) is config else config | {"text_config": text}
    _update(restated, reader.restate_towers(Settings(restated, {})))
    _update(restated, _state_class(config, architecture))
    return restated


def _update(level: Config, keys: Mapping[str, Any]) -> None:
    """Set the keys that differ. To mistral.rs, an absent key is the same as one that is null."""
    level.update({key: value for key, value in keys.items() if level.get(key) != value})


def _describe_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    yield from (f"{key} to its default" for key in old if key not in new)
    for key, value in new.items():
        if value == old.get(key):
            continue
        if key.endswith("_config") and isinstance(value, dict) and isinstance(old.get(key), dict):
            yield from (f"{key}.{change}" for change in _describe_changes(old[key], value))
        else:
            yield f"{key} to {'null' if value is None else quote(value, 60)}"


def _state_class(config: Config, architecture: Architecture) -> Config:
    """transformers chooses a model by `model_type`, and mistral.rs by the exact name of a class."""
    name, loader = get_class_name(config), find_mistralrs_loader(config)
    wanted = loader.embedding_class if is_headless_class(config) else loader.class_name
    if wanted is not None:
        return {"architectures": [wanted]}
    wanted = architecture.class_name
    is_misspelled = name.lower().endswith(wanted.lower())  # a trainer may put FSDP in front
    is_mislabelled = name.endswith("ForCausalLM") and not config.get("auto_map")
    if not name or is_misspelled or (is_mislabelled and wanted.endswith("ForCausalLM")):
        return {"architectures": [wanted]}
    return {}


def _state_needed_keys(settings: Settings, reader: ConfigReader) -> Config:
    values = {key: settings.get(key) for key in reader.needed_keys}
    if "num_key_value_heads" in values:
        values["num_key_value_heads"] = settings.kv_heads
    if "head_dim" in values:
        values["head_dim"] = settings.head_dim
    return values


def _state_rope(settings: Settings, reader: ConfigReader) -> Config:
    if is_rope_by_kind(settings) and LOCAL_THETA not in settings.defaults:
        return {}  # this architecture has never had another spelling
    rope, scaling = read_rope(settings), read_scaling(settings)
    theta = rope.get("rope_theta")
    if reader.reads_rope_parameters:
        if scaling is not None:
            return {"rope_parameters": {**rope.config, **scaling, "rope_theta": theta}}
        if settings.get("rope_parameters"):
            parameters = {**settings.get("rope_parameters"), "rope_theta": theta}
            return {"rope_parameters": parameters, "rope_theta": settings.config.get("rope_theta")}

    keys: Config = {}
    if "rope_theta" in reader.needed_keys or theta != settings.get("rope_theta"):
        keys["rope_theta"] = theta
    if rope.get("partial_rotary_factor") != (settings.get("partial_rotary_factor") or 1):
        keys["partial_rotary_factor"] = rope.get("partial_rotary_factor")
    return keys | _state_scaling(settings, reader, scaling)


def _state_scaling(settings: Settings, reader: ConfigReader, scaling: Config | None) -> Config:
    if reader.rope_scalings == ():  # the loader does not look at the key
        return {}
    if scaling is None:
        return {"rope_scaling": None}
    kind = scaling.pop("rope_type")
    if kind == _UNREACHED_SCALING and reader.rope_scalings and kind not in reader.rope_scalings:
        return {"rope_scaling": None, "rope_parameters": dict(read_rope(settings).config)}
    if reader.rope_scalings is not None and kind not in reader.rope_scalings:
        return {}
    stated = settings.get("rope_scaling") or {}
    # Only a loader that is known to compute the scaling is known to need the name of its kind.
    if stated and (reader.rope_scalings is None or "mrope_section" in stated):
        return {}
    return {"rope_scaling": {**scaling, **stated, reader.rope_kind_key: kind}}


def explain_misreadings(config: Config, reader: ConfigReader) -> Iterator[str]:
    """Name the settings that mistral.rs does not compute, however they are spelled."""
    with contextlib.suppress(InvalidError):  # other checks report a config that makes no sense
        settings = read_settings(config)
        rope = read_rope(settings)
        kind = rope.get("rope_type")
        harmless = ("default", _UNREACHED_SCALING)
        if reader.rope_scalings is not None and kind not in (*harmless, *reader.rope_scalings):
            yield (
                f"mistral.rs has no rope scaling {quote(kind)} for this architecture, so it will "
                "refuse the config, or run the model unscaled and give other results"
            )
        yield from _explain_unusable_numbers(settings, rope)
        activation = settings.get("hidden_act") if "hidden_act" in reader.needed_keys else None
        if activation is not None and activation not in _ACTIVATIONS:
            yield f"mistral.rs has no activation {quote(activation)}, and will refuse the config"
        yield from reader.explain(settings)
        for key, assumed in reader.assume(settings).items():
            stated = rope.config.get(key, settings.get(key))
            if stated is not None and not _are_alike(stated, assumed):
                yield (
                    f"mistral.rs ignores that {key} is {quote(stated, 60)} and takes "
                    f"{quote(assumed, 60)}, so it will fail or give other results than transformers"
                )


def _explain_unusable_numbers(settings: Settings, rope: Settings) -> Iterator[str]:
    """No shape shows that one of these is wrong."""
    stated = {key: value for key, value in settings.config.items() if key in _POSITIVE_KEYS}
    for key, value in (stated | {"rope_theta": rope.get("rope_theta")}).items():
        if (key in stated or value is not None) and not is_positive_float32(value):
            yield f"{key} is {quote(value, 60)}, and mistral.rs needs a positive number"


def _are_alike(stated: Any, assumed: Any) -> bool:
    if isinstance(stated, float) and isinstance(assumed, float):
        return abs(stated - assumed) <= 1e-4 * abs(assumed)  # configs round what they derive
    return bool(stated == assumed)
