"""Mistral, Mixtral, its mixture of experts, and Mistral 3, which adds the Pixtral vision tower.

In GGUF they go by Llama's name.
"""

from dataclasses import replace
from typing import Any

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader, add_towers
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
from uqff.architectures.parts import ExpertForm
from uqff.architectures.settings import Settings
from uqff.architectures.towers import LLAVA_RENAMES, LLAVA_TOWERS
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
    usual_sizes={
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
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


MIXTRAL_RENAMES = {r"\.mlp\.(?=experts\.|gate\.)": ".block_sparse_moe."}

MIXTRAL = Architecture(
    name="mixtral",
    class_name="MixtralForCausalLM",
    attention=Attention(),
    mlp=list_numbered_experts,
    expert_form=ExpertForm.NUMBERED,
    renames=MIXTRAL_RENAMES,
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

# It scales queries by their position, which a Llama in GGUF cannot say.
MINISTRAL3 = replace(
    MISTRAL,
    name="ministral3",
    class_name="Ministral3ForCausalLM",
    defaults={
        **MISTRAL.defaults,
        "head_dim": 128,
        "sliding_window": None,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    mistralrs=None,
    gguf=None,
    example=None,
)


def _restate_projector(whole: Settings) -> Config:
    defaults = {
        "multimodal_projector_bias": False,
        "projector_hidden_act": "gelu",
        "spatial_merge_size": 2,
        "vision_feature_layer": -1,
        "image_token_index": whole.get_size("image_token_id", 10, least=0),
    }
    return defaults | dict(whole.config)


MISTRAL3 = add_towers(
    MISTRAL,
    name="mistral3",
    class_name="Mistral3ForConditionalGeneration",
    prefix="language_model.",
    renames=LLAVA_RENAMES,
    is_tied_by_default=True,
    towers=LLAVA_TOWERS,
    takes_any_text_model=True,
    mistralrs=MistralRsLoader(
        config=MISTRAL_READER._replace(restate_towers=_restate_projector),
        is_multimodal=True,
        plain_keys=r"^multi_modal_projector\.",
        text_models=("mistral", "ministral3"),
    ),
)

ARCHITECTURES = (MISTRAL, MIXTRAL, MINISTRAL3, MISTRAL3)
