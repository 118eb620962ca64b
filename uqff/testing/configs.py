"""A config.json for each architecture at any size, which transformers and mistral.rs both load."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from uqff.architectures.description import Architecture
from uqff.architectures.example import BEGIN_ID, END_ID, EXAMPLE_CONTEXT, UNKNOWN_ID, Dimensions
from uqff.architectures.registry import ARCHITECTURES, get_text_config, list_examples
from uqff.core.model import Config
from uqff.errors import ArgumentError
from uqff.testing.tokenizer import MIN_VOCAB

_LEAST_SIZES = {"vocab_size": MIN_VOCAB, "experts": 2}
_USUAL_SIZES = {"hidden_size": 256, "layers": 2, "vocab_size": 288, "heads": 4, "experts": 4}

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
# The keys that state a size in a config, where they are not named as the argument is.
_KEYS_OF_SIZES = {
    "layers": ("num_hidden_layers",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads",),
    "experts": EXPERT_COUNT_KEYS,
}


class RequestedSizes(NamedTuple):
    """The sizes that a caller has chosen. Each of the others is None."""

    hidden_size: int | None
    intermediate_size: int | None
    layers: int | None
    vocab_size: int | None
    heads: int | None
    kv_heads: int | None
    experts: int | None

    @property
    def given(self) -> dict[str, int]:
        return {name: size for name, size in self._asdict().items() if size is not None}


def complete_sizes(requested: RequestedSizes) -> Dimensions:
    """Fill in the sizes that were not chosen."""
    sizes = _USUAL_SIZES | requested.given
    heads = sizes["heads"]
    sizes.setdefault("intermediate_size", 2 * sizes["hidden_size"])
    sizes.setdefault("kv_heads", heads if heads % 2 else heads // 2)
    return Dimensions(**sizes)


def check_no_contradiction(requested: RequestedSizes, changes: Mapping[str, Any]) -> None:
    """Refuse keys of a config that would overrule a size that the caller has chosen."""
    stated = get_text_config(changes)
    for name, size in requested.given.items():
        for key in _KEYS_OF_SIZES.get(name, (name,)):
            if stated.get(key, size) != size:
                raise ArgumentError(
                    f"{name} is {size!r}, but config sets {key} to {stated[key]!r}; "
                    "to make a small model from a real config, pass that as like="
                )


def make_config(name: str, sizes: Dimensions, dtype: str, changes: Mapping[str, Any]) -> Config:
    """Return the config of an example of an architecture. `changes` go to the text model."""
    check_sizes(sizes)
    architecture = ARCHITECTURES.get(name)
    if architecture is None or architecture.example is None:
        fault = "unknown architecture" if architecture is None else "there is no example of"
        raise ArgumentError(
            f"{fault} {name!r}; choose from {', '.join(list_examples())}, "
            "or make a twin of a real config with --like (like=)"
        )
    text_model = architecture.text_model or architecture
    text = _name_model(text_model, dtype) | _make_llama_keys(text_model, sizes)
    text |= architecture.example(sizes) | dict(changes)
    if architecture.example_towers is None:
        return text
    del text["architectures"]
    return {
        **_name_model(architecture, dtype),
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
        **architecture.example_towers.config,
    }


def check_sizes(sizes: Dimensions) -> None:
    """Raise an `ArgumentError` unless a model can have these sizes."""
    for name, value in sizes._asdict().items():
        least = _LEAST_SIZES.get(name, 1)
        if type(value) is not int or value < least:
            raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}")
    if sizes.hidden_size % (8 * sizes.heads):
        raise ArgumentError(
            f"hidden_size {sizes.hidden_size} must give each of {sizes.heads} heads a multiple of 8"
        )
    if sizes.heads % sizes.kv_heads:
        raise ArgumentError(f"heads {sizes.heads} must be a multiple of kv_heads {sizes.kv_heads}")


def _name_model(architecture: Architecture, dtype: str) -> Config:
    return {
        "architectures": [architecture.class_name],
        "model_type": architecture.name,
        "torch_dtype": dtype,
    }


def _make_llama_keys(architecture: Architecture, sizes: Dimensions) -> Config:
    return {
        "vocab_size": sizes.vocab_size,
        "hidden_size": sizes.hidden_size,
        "intermediate_size": sizes.intermediate_size,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": EXAMPLE_CONTEXT,
        "tie_word_embeddings": architecture.is_tied_by_default,
        "pad_token_id": UNKNOWN_ID,
        "bos_token_id": BEGIN_ID,
        "eos_token_id": END_ID,
    }
