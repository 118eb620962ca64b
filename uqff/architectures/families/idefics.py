"""Idefics 2 and 3, and SmolVLM. The first SmolVLM models call themselves `idefics3`."""

from dataclasses import replace

from uqff.architectures.config_reader import ConfigReader, assume_even_heads, list_needed_keys
from uqff.architectures.description import MistralRsLoader, add_towers
from uqff.architectures.families.llama import LLAMA, LLAMA_READER
from uqff.architectures.families.mistral import MISTRAL
from uqff.architectures.roles import Tower
from uqff.architectures.settings import Settings
from uqff.architectures.towers import restate_nested
from uqff.core.model import Config
from uqff.core.view import View

_BODY = "model.text_model."
_TOWERS = {"model.vision_model.": Tower.VISION, "model.connector.": Tower.PROJECTOR}


def _rename_norms(views: dict[str, View], config: Config) -> None:
    """mistral.rs saves the text model's residual one level too deep, and cannot load that."""
    too_deep = f"{_BODY}model."
    for name in [name for name in views if name.startswith(too_deep)]:
        views.setdefault(_BODY + name.removeprefix(too_deep), views.pop(name))


IDEFICS2 = add_towers(
    MISTRAL,
    name="idefics2",
    class_name="Idefics2ForConditionalGeneration",
    body=_BODY,
    towers=_TOWERS,
    takes_any_text_model=True,
    mistralrs=MistralRsLoader(
        config=ConfigReader(
            needed_keys=list_needed_keys("sliding_window"),
            rope_scalings=(),
            restate_towers=lambda whole: {"perceiver_config": whole.get("perceiver_config") or {}},
            assume=assume_even_heads,
        ),
        is_multimodal=True,
        plain_keys=r"^model\.(vision_model|connector)\.",
        text_models=("mistral",),
        export_repairs=(_rename_norms,),
    ),
)

_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


def _restate_towers(whole: Settings) -> Config:
    defaults = {"scale_factor": 2, "image_token_id": 128257}
    return defaults | dict(whole.config) | restate_nested(whole, "vision_config", _VISION_DEFAULTS)


_IDEFICS3_LOADER = MistralRsLoader(
    config=LLAMA_READER._replace(restate_towers=_restate_towers),
    is_multimodal=True,
    plain_keys=r"^model\.connector\.",
    text_models=("llama",),
)

IDEFICS3 = add_towers(
    LLAMA,
    name="idefics3",
    class_name="Idefics3ForConditionalGeneration",
    body=_BODY,
    towers=_TOWERS,
    takes_any_text_model=True,
    mistralrs=_IDEFICS3_LOADER,
)

SMOLVLM = replace(
    IDEFICS3,
    name="smolvlm",
    class_name="SmolVLMForConditionalGeneration",
    mistralrs=_IDEFICS3_LOADER._replace(class_name=IDEFICS3.class_name),
)

ARCHITECTURES = (IDEFICS2, IDEFICS3, SMOLVLM)
