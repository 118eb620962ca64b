"""Mistral, and Mixtral, its mixture of experts. In GGUF both go by Llama's name."""

from typing import Any

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.example import Dimensions
from uqff.architectures.families.llama import LLAMA_GGUF
from uqff.architectures.gguf_form import (
    GgufViews,
    check_window_unused,
    read_expert_counts,
    write_expert_counts,
)
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.modules import Attention, GatedMlp, list_numbered_experts
from uqff.architectures.settings import Settings
from uqff.core.model import Config

MISTRAL_READER = ConfigReader(
    needed_keys=list_needed_keys("sliding_window", without=("rope_theta",)),
    rope_scalings=("yarn",),
    reads_rope_parameters=True,
)

MISTRAL = Architecture(
    name="mistral",
    class_name="MistralForCausalLM",
    attention=Attention(),
    mlp=GatedMlp(),
    defaults={
        "hidden_act": "silu",
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "sliding_window": 4096,
    },
    mistralrs=MistralRsLoader(config=MISTRAL_READER),
    # Without its window it computes what a Llama does, and such a GGUF is read as one.
    gguf=LLAMA_GGUF._replace(writers=(check_window_unused,), is_read_back=False),
    example=lambda _: {"sliding_window": None},
)


def _state_experts(count: int, used: int) -> Config:
    return {"num_local_experts": count, "num_experts_per_tok": used, "sliding_window": None}


def _read_experts(keys: GgufKeys, settings: Settings, views: GgufViews) -> Config:
    return _state_experts(*read_expert_counts(keys, views))


def make_mixtral_example(sizes: Dimensions) -> dict[str, Any]:
    """Return the keys of a mixture that counts its experts as Mixtral does."""
    return _state_experts(sizes.experts, 2)


MIXTRAL = Architecture(
    name="mixtral",
    class_name="MixtralForCausalLM",
    attention=Attention(),
    mlp=list_numbered_experts,
    defaults={
        "hidden_act": "silu",
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    },
    aliases={"num_local_experts": "num_experts"},
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys("num_experts_per_tok", "num_local_experts"),
            rope_scalings=(),
            assume=assume_even_heads,
        ),
        quantizes_routers=True,
    ),
    gguf=LLAMA_GGUF._replace(
        writers=(check_window_unused, write_expert_counts),
        readers=(_read_experts,),
        has_experts=True,
    ),
    example=make_mixtral_example,
)

ARCHITECTURES = (MISTRAL, MIXTRAL)
