"""Llama, and SmolLM3, which is a Llama that leaves rope out of some blocks."""

from typing import Any

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.gguf_form import (
    QKV,
    GgufForm,
    GgufViews,
    TypedKey,
    check_window_unused,
    make_setting_error,
    read_attention_bias,
    read_mlp_bias,
)
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.modules import Attention, GatedMlp
from uqff.architectures.roles import Role
from uqff.architectures.settings import Settings
from uqff.core.model import Config

LLAMA_GGUF = GgufForm(
    "llama",
    readers=(read_attention_bias, read_mlp_bias),
    biased_roles=QKV | {Role.ATTENTION_OUTPUT, Role.GATE, Role.UP, Role.DOWN},
    optional_tensors=r"rope_(freqs|factors_(long|short))\.weight",
    has_adjacent_rope=True,
    rope_scalings=("linear", "yarn", "llama3"),
)

LLAMA_READER = ConfigReader(rope_scalings=("linear", "llama3"), assume=assume_even_heads)

LLAMA = Architecture(
    name="llama",
    class_name="LlamaForCausalLM",
    attention=Attention(bias="attention_bias"),
    mlp=GatedMlp(bias="mlp_bias"),
    defaults={
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    },
    usual_sizes={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    mistralrs=MistralRsLoader(config=LLAMA_READER),
    gguf=LLAMA_GGUF,
)

_NO_ROPE_INTERVAL = 4  # the only one that llama.cpp computes


def _list_rope_blocks(blocks: int, interval: int = _NO_ROPE_INTERVAL) -> list[int]:
    """Return `no_rope_layers`, which despite its name has 1 for each block that uses rope."""
    return [int((block + 1) % interval != 0) for block in range(blocks)]


def _check_rope_blocks(form: GgufForm, settings: Settings) -> list[TypedKey]:
    if listed := settings.get_list("no_rope_layers"):
        key, rope_blocks = "no_rope_layers", listed[: settings.blocks]
    else:
        key = "no_rope_layer_interval"
        rope_blocks = _list_rope_blocks(settings.blocks, settings.get_size(key))
    if rope_blocks != _list_rope_blocks(settings.blocks):
        raise make_setting_error(key, settings.get(key), "leaves rope out of every fourth block")
    return []


def _state_rope_blocks(blocks: int) -> Config:
    return {
        "no_rope_layer_interval": _NO_ROPE_INTERVAL,
        "no_rope_layers": _list_rope_blocks(blocks),
    }


def _read_rope_blocks(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    return _state_rope_blocks(settings.blocks)


def _make_smollm3_example(sizes: Dimensions) -> dict[str, Any]:
    return _state_rope_blocks(sizes.layers)


SMOLLM3 = Architecture(
    name="smollm3",
    class_name="SmolLM3ForCausalLM",
    attention=LLAMA.attention,
    mlp=LLAMA.mlp,
    defaults={
        "hidden_act": "silu",
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 2e6,
        "no_rope_layer_interval": _NO_ROPE_INTERVAL,
        "use_sliding_window": False,
    },
    is_tied_by_default=True,
    mistralrs=MistralRsLoader(
        config=LLAMA_READER._replace(
            needed_keys=list_needed_keys("no_rope_layer_interval"),
            assume=lambda settings: assume_even_heads(settings) | {"use_sliding_window": False},
        ),
        assumes_tied=True,
    ),
    gguf=GgufForm(
        "smollm3",
        writers=(check_window_unused, _check_rope_blocks),
        readers=(read_attention_bias, read_mlp_bias, _read_rope_blocks),
        has_adjacent_rope=True,
    ),
    example=_make_smollm3_example,
)

ARCHITECTURES = (LLAMA, SMOLLM3)
