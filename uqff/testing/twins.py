"""The config of a *twin*: a tiny model with all the switches of a real one.

The real config is kept key for key, except for its blocks (`twin_blocks`), its sizes
(`twin_sizes`), and the numbers of its special tokens, which must lie in the twin's vocabulary.
"""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any, TypeAlias, cast

from uqff.architectures.blueprint import Blueprint, draw_blueprint
from uqff.architectures.description import Architecture
from uqff.architectures.example import BEGIN_ID, END_ID, UNKNOWN_ID, Dimensions
from uqff.architectures.registry import (
    ARCHITECTURES,
    find_architecture,
    get_text_config,
    quote_architecture,
    read_settings,
)
from uqff.architectures.settings import QUANTIZATION_KEY, Settings
from uqff.architectures.small_towers import are_towers_listed, find_small_towers
from uqff.core.model import Config
from uqff.errors import ArgumentError, UqffError, warn
from uqff.formats.assets import CONFIG
from uqff.formats.jsontext import read_object
from uqff.storage.locating import locate
from uqff.testing.configs import RequestedSizes, check_sizes, complete_sizes
from uqff.testing.twin_blocks import OVERRIDES, choose_blocks, restate_blocks
from uqff.testing.twin_sizes import restate_override, restate_sizes

Original: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]
"""A real config, or the path or URL of one or of its folder."""

_TENSOR_SUFFIXES = (".safetensors", ".uqff", ".gguf")
_TOKEN_IDS = {"bos_token_id": BEGIN_ID, "eos_token_id": END_ID, "pad_token_id": UNKNOWN_ID}
_TOKEN_SUFFIXES = ("_token_id", "_token_index")
# These tell of files that a twin does not have: quantized weights, and Python code.
_DROPPED_KEYS = (QUANTIZATION_KEY, "auto_map")
_LONGEST_AXIS_FACTOR = 16  # times the largest size that was chosen


def _read_original(like: Original) -> tuple[Config, str]:
    """Return a copy of the real config as JSON would give it, and what messages call it."""
    if isinstance(like, Mapping):
        return json.loads(json.dumps(dict(like))), CONFIG
    folder, name = locate(like, mapped=False)
    with contextlib.closing(folder):
        if name is not None and name.lower().endswith(_TENSOR_SUFFIXES):
            raise ArgumentError(f"a twin is made from a {CONFIG}, not from {folder.path(name)}")
        source = folder.open(name or CONFIG)
        return read_object(source), source.name


def _check_described(config: Config, file: str) -> None:
    architecture = find_architecture(config)
    if architecture is None:
        raise ArgumentError(
            f"no twin can be made of {file}, whose architecture {quote_architecture(config)} "
            f"is not described; described are {', '.join(ARCHITECTURES)}"
        )
    if not are_towers_listed(architecture):
        raise ArgumentError(
            f"no twin can be made of {file}, because only the text model of {architecture.name} "
            "is described tensor by tensor, and a twin without its other towers would not load"
        )


def _draw_known_blueprint(config: Config, file: str) -> Blueprint:
    _check_described(config, file)
    try:
        return cast(Blueprint, draw_blueprint(config))
    except UqffError as error:
        error.file = file
        raise


def _choose_sizes(real: Settings, requested: RequestedSizes) -> Dimensions:
    """Keep a model with one key-value head for all heads, or one for each, that way."""
    sizes = complete_sizes(requested)
    if requested.kv_heads is None and real.kv_heads in (1, real.heads):
        sizes = sizes._replace(kv_heads=1 if real.kv_heads == 1 else sizes.heads)
    check_sizes(sizes)
    return sizes


def _restate_files(level: Config, dtype: str, token_ids: dict[str, int], vocab_size: int) -> None:
    """Make one level of a config agree with the twin's weights and tokenizer.

    A special token that our tokenizer lacks gets one of the last numbers, noted in `token_ids`.
    """
    for key in _DROPPED_KEYS:
        level.pop(key, None)
    for key, value in level.items():
        if key in ("dtype", "torch_dtype"):
            level[key] = dtype
        elif key.endswith(_TOKEN_SUFFIXES) and value is not None:
            level[key] = token_ids.setdefault(key.lstrip("_"), vocab_size - len(token_ids))
    # transformers has defaults for these, which may lie outside the twin's vocabulary.
    for key, token_id in _TOKEN_IDS.items():
        level.setdefault(key, token_id)


def _restate_towers(config: Config, architecture: Architecture, file: str) -> None:
    if architecture.example_towers is not None:
        config |= architecture.example_towers.config
    elif (towers := find_small_towers(config)) is not None:
        lost = [key for key, value in towers.keys.items() if value is None and config.get(key)]
        if lost:
            warn(f"the twin of {file} is its text model alone, with {' and '.join(lost)} null")
        config |= towers.keys


def _check_small(twin: Config, sizes: Dimensions, file: str) -> None:
    """Refuse a twin that a size under a key unknown to us has left large."""
    longest = _LONGEST_AXIS_FACTOR * max(
        sizes.hidden_size, sizes.intermediate_size, sizes.vocab_size
    )
    for name, shape in _draw_known_blueprint(twin, file).list_shapes().items():
        if max(shape, default=0) > longest:
            raise ArgumentError(
                f"no small twin can be made of {file}: {name} would have the shape {list(shape)}; "
                "make the key that sets this size small, in a copy of the config"
            )


def make_twin_config(
    like: Original, requested: RequestedSizes, dtype: str, changes: Mapping[str, Any]
) -> Config:
    """Return the config of a real model's twin.

    Args:
        like: The real config.
        requested: The sizes that the caller has chosen.
        dtype: The name of the weights' dtype.
        changes: Keys to set in the twin's text model, after all else.

    Raises:
        ArgumentError: The architecture is not described in full, or the sizes do not fit together.
        UqffError: The config is no JSON object, or lacks a size.
        OSError: It cannot be read.
    """
    config, file = _read_original(like)
    blueprint, real = _draw_known_blueprint(config, file), read_settings(config)
    sizes = _choose_sizes(real, requested)
    text = dict(get_text_config(config))
    if QUANTIZATION_KEY in config or QUANTIZATION_KEY in text:
        warn(f"the twin of {file} is not quantized as that is, so it has no {QUANTIZATION_KEY}")

    resized = restate_sizes(real, sizes)
    chosen = choose_blocks(real, blueprint, requested.layers)
    resized |= restate_blocks(Settings(text | resized, real.defaults), chosen)
    text |= resized
    if isinstance(overrides := text.get(OVERRIDES), Mapping):
        twin = Settings(text, real.defaults)
        text[OVERRIDES] = {key: restate_override(value, twin) for key, value in overrides.items()}

    token_ids = dict(_TOKEN_IDS)
    _restate_files(text, dtype, token_ids, sizes.vocab_size)
    if get_text_config(config) is config:
        config = text
    else:  # the outer level may repeat some of the text model's keys
        config |= {key: value for key, value in resized.items() if key in config}
        _restate_files(config, dtype, token_ids, sizes.vocab_size)
        config["text_config"] = text
    config.setdefault("model_type", blueprint.architecture.name)
    _check_small(config, sizes, file)
    _restate_towers(config, blueprint.architecture, file)
    text |= changes
    return config
