"""Muse Glimmer: a vision tower, and a text model whose attention has a gate on its output."""

from collections.abc import Iterator

from uqff.architectures.config_reader import ConfigReader
from uqff.architectures.description import FOUR_NORMS, Architecture, MistralRsLoader
from uqff.architectures.modules import Attention, GatedMlp
from uqff.architectures.parts import Linear, ModulePart
from uqff.architectures.roles import Role, Tower
from uqff.architectures.settings import Settings
from uqff.architectures.towers import read_nested, restate_nested
from uqff.core.model import Config


def _list_attention(settings: Settings, block: int) -> Iterator[ModulePart]:
    yield from Attention(bias="attention_bias")(settings, block)
    rows = settings.heads * settings.head_dim
    yield Linear("self_attn.gate_proj", Role.OTHER_ATTENTION, rows, settings.hidden)


def _restate_vision_rope(whole: Settings) -> Config:
    """The tower's rope is always `axial`. mistral.rs computes that, but refuses the word."""
    vision = read_nested(whole, "vision_config")
    if read_nested(vision, "rope_parameters").get("rope_type") != "axial":
        return {}
    rope = restate_nested(vision, "rope_parameters", without=["rope_type"])
    return {"vision_config": {**vision.config, **rope}}


_READER = ConfigReader(
    needed_keys=(),
    rope_scalings=(),
    reads_rope_parameters=True,
    restate_towers=_restate_vision_rope,
)

MUSE_GLIMMER = Architecture(
    name="muse_glimmer",
    class_name="MuseGlimmerForConditionalGeneration",
    attention=_list_attention,
    mlp=GatedMlp(),
    norms=FOUR_NORMS,
    norms_add_one=True,
    body="model.language_model.",
    defaults={
        "head_dim": 128,
        "num_key_value_heads": 2,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    },
    towers={
        "model.vision_tower.": Tower.VISION,
        "model.vision_adapter.": Tower.PROJECTOR,
        "model.vision_projection.": Tower.PROJECTOR,
    },
    mistralrs=MistralRsLoader(config=_READER, is_multimodal=True, plain_keys=r"\.patch_embedder\."),
    example=None,
)

ARCHITECTURES = (MUSE_GLIMMER,)
