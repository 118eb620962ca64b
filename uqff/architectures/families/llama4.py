"""Llama 4: a vision tower, and a mixture whose experts are fused and transposed."""

from collections.abc import Iterator

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.modules import Attention, list_dense_mlp, list_shared_expert
from uqff.architectures.parts import ExpertForm, FusedExperts, Linear, ModulePart
from uqff.architectures.roles import Role, Tower
from uqff.architectures.rope import read_rope
from uqff.architectures.settings import Settings
from uqff.architectures.towers import read_nested, restate_nested
from uqff.core.model import Config
from uqff.limits import MAX_BLOCKS_OR_EXPERTS


def _is_sparse(settings: Settings, block: int) -> bool:
    if settings.get("moe_layers") is not None:
        return block in settings.get_list("moe_layers")
    return (block + 1) % settings.get_size("interleave_moe_layer_step") == 0


def _list_moe(settings: Settings, block: int) -> Iterator[ModulePart]:
    key = "feed_forward"
    if not _is_sparse(settings, block):
        yield from list_dense_mlp(key, settings, settings.get_size("intermediate_size_mlp"))
        return
    count = settings.get_size("num_local_experts", most=MAX_BLOCKS_OR_EXPERTS)
    width = settings.get_size("intermediate_size")
    yield Linear(f"{key}.router", Role.ROUTER, count, settings.hidden)
    yield FusedExperts(f"{key}.experts", count, settings.hidden, width, is_transposed=True)
    yield from list_shared_expert(f"{key}.shared_expert", settings, width)


_TUNING = "attn_temperature_tuning"
_NEEDED_KEYS = (
    "attention_chunk_size",
    "interleave_moe_layer_step",
    "intermediate_size_mlp",
    "num_experts_per_tok",
    "num_local_experts",
    "use_qk_norm",
)


def _restate_towers(whole: Settings) -> Config:
    theta = read_rope(read_nested(whole, "vision_config")).get("rope_theta") or 1e4
    keys = restate_nested(whole, "vision_config", {"vision_feature_layer": -1, "rope_theta": theta})
    # Both have it on by default, and mistral.rs refuses anything but a number.
    if read_nested(whole, "text_config").get(_TUNING) is True:
        keys |= restate_nested(whole, "text_config", without=[_TUNING])
    return keys


def _assume(settings: Settings) -> Config:
    assumed = assume_even_heads(settings)
    if settings.get_list("no_rope_layers"):
        assumed["no_rope_layers"] = [int((block + 1) % 4 != 0) for block in range(settings.blocks)]
    return assumed if settings.get(_TUNING) else assumed | {_TUNING: True}


LLAMA4 = Architecture(
    name="llama4",
    class_name="Llama4ForConditionalGeneration",
    attention=Attention(bias="attention_bias"),
    mlp=_list_moe,
    expert_form=ExpertForm.TRANSPOSED,
    prefix="language_model.",
    defaults={
        "hidden_act": "silu",
        "attention_chunk_size": 8192,
        "use_qk_norm": True,
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "num_local_experts": 16,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 1,
        "intermediate_size_mlp": 16384,
    },
    towers={"vision_model.": Tower.VISION, "multi_modal_projector.": Tower.PROJECTOR},
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys(*_NEEDED_KEYS),
            rope_scalings=("linear", "llama3"),
            restate_towers=_restate_towers,
            assume=_assume,
        ),
        is_multimodal=True,
        plain_keys=r"^multi_modal_projector\.|^vision_model\.patch_embedding\.",
        quantizes_routers=True,
        deviation="weighs the output of an expert, where transformers weighs its input",
    ),
    example=None,
)

ARCHITECTURES = (LLAMA4,)
