"""Qwen's models with a vision tower: Qwen2-VL, Qwen2.5-VL, and Qwen3-VL, dense or a mixture.

Their text models count positions along three axes, so they are not Qwen 2 or 3 in GGUF.
"""

from collections.abc import Iterator
from dataclasses import replace

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import MistralRsLoader
from uqff.architectures.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from uqff.architectures.parts import ExpertForm, Experts, FusedExperts, ModulePart
from uqff.architectures.roles import Tower
from uqff.architectures.settings import Settings
from uqff.architectures.towers import read_nested, restate_nested
from uqff.core.model import Config

_SCALINGS = ("default", "mrope")  # both stand for unscaled positions along three axes
_NOT_FLATTENED = ("model_type", "architectures", "rope_parameters", "_name_or_path")


def _restate_sections(settings: Settings) -> Config:
    """Say how many of a head's frequencies each axis gets, where the config leaves that out."""
    usual = {"rope_type": "default", "mrope_section": settings.get("mrope_section")}
    scaling = settings.get("rope_scaling") or usual
    return {"rope_scaling": {"mrope_section": usual["mrope_section"], **scaling}}


def _flatten_text_config(whole: Settings) -> Config:
    """transformers 5 nests the text model's keys, and mistral.rs looks for them at the top."""
    text = read_nested(whole, "text_config").config
    keys = {key: value for key, value in text.items() if key not in _NOT_FLATTENED}
    # Both take this activation by default, and mistral.rs does not know it by its name.
    if read_nested(whole, "vision_config").get("hidden_act") == "quick_gelu":
        keys |= restate_nested(whole, "vision_config", without=["hidden_act"])
    return keys


_QWEN2_READER = ConfigReader(
    needed_keys=list_needed_keys("max_window_layers"),
    rope_scalings=_SCALINGS,
    rope_kind_key="type",
    restate=_restate_sections,
    restate_towers=_flatten_text_config,
    assume=assume_even_heads,
)

QWEN2_VL = replace(
    QWEN2,
    name="qwen2_vl",
    class_name="Qwen2VLForConditionalGeneration",
    renames={r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."},
    defaults={
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "use_sliding_window": False,
        "max_window_layers": 80,
        "hidden_act": "silu",
        "num_key_value_heads": 8,
        "mrope_section": [16, 24, 24],
    },
    towers={"visual.merger.": Tower.PROJECTOR, "visual.": Tower.VISION},
    mistralrs=MistralRsLoader(
        config=_QWEN2_READER, is_multimodal=True, plain_keys=r"^visual\.merger\."
    ),
    gguf=None,
    example=None,
)

QWEN2_5_VL = replace(QWEN2_VL, name="qwen2_5_vl", class_name="Qwen2_5_VLForConditionalGeneration")

QWEN3_TOWERS = {
    "model.visual.merger.": Tower.PROJECTOR,
    "model.visual.deepstack_merger_list.": Tower.PROJECTOR,
    "model.visual.": Tower.VISION,
}
_QWEN3_READER = ConfigReader(
    needed_keys=list_needed_keys("head_dim"), rope_scalings=_SCALINGS, restate=_restate_sections
)
QWEN3_LOADER = MistralRsLoader(
    config=_QWEN3_READER, is_multimodal=True, plain_keys=r"^model\.visual\."
)

_QWEN3_DEFAULTS: Config = {
    "hidden_act": "silu",
    "mrope_section": [24, 20, 20],
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5e5,
}

QWEN3_VL = replace(
    QWEN3,
    name="qwen3_vl",
    class_name="Qwen3VLForConditionalGeneration",
    body="model.language_model.",
    defaults=_QWEN3_DEFAULTS | {"head_dim": 128},
    towers=QWEN3_TOWERS,
    mistralrs=QWEN3_LOADER,
    gguf=None,
    example=None,
)


def _list_fused_moe(settings: Settings, block: int) -> Iterator[ModulePart]:
    for part in QWEN3_MOE.mlp(settings, block):
        if isinstance(part, Experts):
            yield FusedExperts(part.key, part.number, part.hidden, part.width)
        else:
            yield part


QWEN3_VL_MOE = replace(
    QWEN3_VL,
    name="qwen3_vl_moe",
    class_name="Qwen3VLMoeForConditionalGeneration",
    mlp=_list_fused_moe,
    # They are published transposed. transformers 5 tells that by their shapes, and so misreads a
    # square matrix that is.
    expert_form=ExpertForm.FUSED,
    defaults=_QWEN3_DEFAULTS | {"num_experts_per_tok": 4},
    aliases=QWEN3_MOE.aliases,
    mistralrs=QWEN3_LOADER._replace(
        config=_QWEN3_READER._replace(
            needed_keys=list_needed_keys("head_dim", "num_experts", "num_experts_per_tok"),
        )
    ),
)

ARCHITECTURES = (QWEN2_VL, QWEN2_5_VL, QWEN3_VL, QWEN3_VL_MOE)
