"""What the descriptions of several models with a vision tower have in common."""

from collections.abc import Collection, Mapping

from uqff.architectures.roles import Tower
from uqff.architectures.settings import Settings
from uqff.core.model import Config

LLAVA_TOWERS = {"vision_tower.": Tower.VISION, "multi_modal_projector.": Tower.PROJECTOR}

LLAVA_RENAMES = {
    r"^model\.language_model\.": "language_model.model.",
    r"^lm_head\.": "language_model.lm_head.",
    r"^model\.(?=vision_tower\.|vision_model\.|multi_modal_projector\.|image_newline$)": "",
}
"""For a model that is published with a whole causal model under `language_model.`."""

CLIP_RENAMES = {r"\bvision_tower\.(?!vision_model\.)": "vision_tower.vision_model."}
"""transformers 5 saves a CLIP or SigLIP tower without the inner `vision_model.`."""


def restate_nested(
    whole: Settings, key: str, defaults: Config | None = None, without: Collection[str] = ()
) -> Config:
    """Return one nested object of a config under its key, with defaults added and keys left out."""
    nested = whole.get(key)
    if not isinstance(nested, Mapping):
        return {}
    kept = {name: value for name, value in nested.items() if name not in without}
    absent = {name: value for name, value in (defaults or {}).items() if name not in kept}
    return {key: kept | absent}


def read_nested(whole: Settings, key: str) -> Settings:
    """Return the settings in one nested object of a config. An absent one has none."""
    nested = whole.get(key)
    return Settings(nested if isinstance(nested, Mapping) else {}, {})
