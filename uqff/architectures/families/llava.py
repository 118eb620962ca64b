"""LLaVA and LLaVA-NeXT: a CLIP vision tower before any text model."""

from dataclasses import replace

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import MistralRsLoader, add_towers
from uqff.architectures.families.llama import LLAMA
from uqff.architectures.roles import Tower
from uqff.architectures.settings import Settings
from uqff.architectures.towers import CLIP_RENAMES, LLAVA_RENAMES, LLAVA_TOWERS
from uqff.core.model import Config


def _restate_projector(whole: Settings) -> Config:
    defaults = {
        "projector_hidden_act": "gelu",
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
    }
    return defaults | dict(whole.config)


def _assume_plain_text_model(settings: Settings) -> Config:
    return assume_even_heads(settings) | {"hidden_act": "silu", "tie_word_embeddings": False}


_READER = ConfigReader(
    needed_keys=list_needed_keys("sliding_window", without=("hidden_act",)),
    rope_scalings=("llama3",),
    restate_towers=_restate_projector,
    assume=_assume_plain_text_model,
)
_LOADER = MistralRsLoader(
    config=_READER,
    is_multimodal=True,
    plain_keys=r"^multi_modal_projector\.",
    text_models=("llama", "mistral"),
)

LLAVA = add_towers(
    LLAMA,
    name="llava",
    class_name="LlavaForConditionalGeneration",
    prefix="language_model.",
    renames=LLAVA_RENAMES | CLIP_RENAMES,
    towers=LLAVA_TOWERS,
    takes_any_text_model=True,
    mistralrs=_LOADER,
)

LLAVA_NEXT = replace(
    LLAVA,
    name="llava_next",
    class_name="LlavaNextForConditionalGeneration",
    towers=LLAVA_TOWERS | {"image_newline": Tower.PROJECTOR},
    mistralrs=_LOADER._replace(picture_defaults={"crop_size": {"height": 224, "width": 224}}),
)

ARCHITECTURES = (LLAVA, LLAVA_NEXT)
