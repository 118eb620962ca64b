"""A model's sizes and switches, from a config.json to a GGUF's keys and back."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.architectures.blueprint import Blueprint, draw_blueprint
from uqff.architectures.gguf_form import GgufForm, GgufViews, TypedKey, make_setting_error
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.settings import Settings
from uqff.core.model import Config
from uqff.errors import UqffError
from uqff.formats.gguf.schemas import Metadata
from uqff.gguf_mapping.forms import ARCHITECTURE_KEY, GgufArchitecture, find_form_of_gguf
from uqff.gguf_mapping.rope_keys import Rope
from uqff.limits import MAX_BLOCKS_OR_EXPERTS

# From GGUF's keys to the config's.
_SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}


def write_model_keys(form: GgufForm, settings: Settings, rope: Rope) -> Metadata:
    """Return a GGUF's keys, all but the tokenizer's.

    Raises:
        UnsupportedError: llama.cpp would load the model, and compute something else.
    """
    keys = list(_write_common_keys(form, settings))
    for write in form.writers:
        keys += write(form, settings)
    keys += [(key, type, value) for key, (type, value) in rope.keys.items()]

    metadata = Metadata()
    metadata.put(ARCHITECTURE_KEY, "str", form.name)
    metadata.put("general.type", "str", "model")
    for key, type, value in keys:
        metadata.put(f"{form.name}.{key}", type, value)
    return metadata


def _write_common_keys(form: GgufForm, settings: Settings) -> Iterator[TypedKey]:
    activation = settings.get(form.activation_key)
    if activation not in (None, form.activation, *form.activation_aliases):
        instead = f"always uses {form.activation} in a {form.name}"
        raise make_setting_error(form.activation_key, activation, instead)
    if not form.has_free_head_dim and settings.head_dim * settings.heads != settings.hidden:
        instead = f"takes hidden_size / num_attention_heads for a {form.name}"
        raise make_setting_error("head_dim", settings.head_dim, instead)
    for gguf_key, config_key in _SIZES.items():
        yield gguf_key, "u32", settings.get_size(config_key)
    yield "attention.head_count_kv", "u32", settings.kv_heads
    yield "attention.key_length", "u32", settings.head_dim
    yield "attention.value_length", "u32", settings.head_dim
    yield form.epsilon_key, "f32", settings.get_real(form.config_epsilon_key)
    yield "vocab_size", "u32", settings.get_size("vocab_size")


def read_model_keys(known: GgufArchitecture, keys: GgufKeys, views: GgufViews) -> Config:
    """Return a config that transformers and mistral.rs both read, without rope and token ids."""
    architecture, form = known
    config: Config = {"architectures": [architecture.class_name], "model_type": architecture.name}
    config |= {config_key: keys.get_size(gguf_key) for gguf_key, config_key in _SIZES.items()}
    # The count of blocks is about to size loops, and each block needs a tensor at the least.
    keys.get_size("block_count", most=min(max(len(views), 1), MAX_BLOCKS_OR_EXPERTS))

    settings = Settings(config, {})
    head_dim = keys.get_size("attention.key_length", settings.hidden // settings.heads)
    for key, usual in (("attention.value_length", head_dim), ("attention.causal", True)):
        if keys.get(key, usual) != usual:
            raise keys.make_unsupported_error(key)
    config |= {
        "num_key_value_heads": keys.get_size("attention.head_count_kv", settings.heads),
        "head_dim": head_dim,
        "vocab_size": _count_embedding_rows(views),
        form.config_epsilon_key: keys.get_real(form.epsilon_key),
        "hidden_act": form.activation,
        "tie_word_embeddings": "output.weight" not in views,
    }
    config[form.activation_key] = form.activation
    for read in form.readers:
        config |= read(keys, settings, views)
    return config


def draw_gguf_blueprint(metadata: Mapping[str, Any], views: GgufViews) -> Blueprint | None:
    """Return what a GGUF's keys call for, or None if no config that we know can express them."""
    known = find_form_of_gguf(metadata)
    if known is not None:
        with contextlib.suppress(UqffError):
            config = read_model_keys(known, GgufKeys(metadata, known.form.name), views)
            return draw_blueprint(config, views)
    return None


def _count_embedding_rows(views: GgufViews) -> int:
    """Without a usable embedding any count will do, as the tensor is reported later."""
    embedding = views.get("token_embd.weight")
    if embedding is None or not embedding.shape or not embedding.size:
        return 1
    return embedding.shape[0]
