"""A publisher's sampling settings, from generation_config.json to a GGUF's keys and back."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from uqff.architectures.gguf_keys import shorten_float32
from uqff.errors import ArgumentError, quote, warn
from uqff.formats.gguf.schemas import Metadata
from uqff.gguf_mapping.tokenizer import Json
from uqff.gguf_mapping.typed_keys import find_usual_type, put_value

_PREFIX = "general.sampling"

# These give GGUF's name for each setting. transformers has none for the last ones of each table,
# so publishers put them into the file under llama.cpp's.
_FOR_DRAWING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "xtc_probability": "xtc_probability",
    "xtc_threshold": "xtc_threshold",
    "mirostat": "mirostat",
    "mirostat_tau": "mirostat_tau",
    "mirostat_eta": "mirostat_eta",
    "sequence": "sequence",
}
_FOR_PENALTIES = {"repetition_penalty": "penalty_repeat", "penalty_last_n": "penalty_last_n"}

# The settings that change the text and have no key, each with the value that changes nothing.
_WITHOUT_KEY = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "frequency_penalty": 0,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "presence_penalty": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
}


def put_sampling(metadata: Metadata, generation_config: Json) -> None:
    """Add the keys for a generation config's settings, and warn of those that GGUF cannot hold."""
    settings = dict(generation_config)
    if settings.get("do_sample") is False or settings.get("temperature") == 0:
        # To llama.cpp a temperature of 0 means that it always takes the likeliest token.
        settings |= dict.fromkeys(_FOR_DRAWING) | {"temperature": 0}
    lost = [key for key, idle in _WITHOUT_KEY.items() if settings.get(key) not in (None, idle)]
    for name, gguf_name in (_FOR_DRAWING | _FOR_PENALTIES).items():
        key, value = f"{_PREFIX}.{gguf_name}", settings.get(name)
        if isinstance(value, float) and value.is_integer():
            value = int(value)  # Some files have a top_k of 50.0.
        if name == "top_k" and type(value) is int:
            value = max(value, 0)  # Some tools say -1 for no limit.
        if value is not None:
            lost.append(name)
            with contextlib.suppress(ArgumentError):
                put_value(metadata, key, find_usual_type(key) or "f32", value)
                lost.remove(name)
    if lost:
        warn(f"GGUF has no key for {quote(lost, 300)} as generation_config.json sets them")


def read_sampling(metadata: Mapping[str, Any]) -> Json:
    """Return the entries of a generation config that a GGUF's keys stand for."""
    drawing, penalties = (_read_values(metadata, names) for names in (_FOR_DRAWING, _FOR_PENALTIES))
    temperature = drawing.get("temperature")
    if isinstance(temperature, int | float) and temperature <= 0:
        return {"do_sample": False, **penalties}
    return {"do_sample": True, **drawing, **penalties} if drawing else penalties


def _read_values(metadata: Mapping[str, Any], names: Mapping[str, str]) -> Json:
    values: Json = {}
    for name, gguf_name in names.items():
        value = metadata.get(f"{_PREFIX}.{gguf_name}")
        if isinstance(value, float) and math.isfinite(value) and abs(value) < 1e38:
            values[name] = shorten_float32(value)
        elif type(value) is int:
            values[name] = max(value, 0) if name == "top_k" else value  # Both mean no limit.
        elif isinstance(value, str) and name == "sequence":
            values[name] = value
    return values
