"""Finding the architecture that a config is written as, or that a GGUF is read as."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from uqff.architectures.description import Architecture
from uqff.architectures.gguf_form import GgufForm
from uqff.architectures.registry import ARCHITECTURES, find_architecture, quote_architecture
from uqff.core.model import Config
from uqff.errors import UnsupportedError

ARCHITECTURE_KEY = "general.architecture"


class GgufArchitecture(NamedTuple):
    """An architecture that has a form in GGUF."""

    architecture: Architecture
    form: GgufForm


GGUF_ARCHITECTURES = {
    name: GgufArchitecture(architecture, architecture.gguf)
    for name, architecture in ARCHITECTURES.items()
    if architecture.gguf is not None
}


def find_form_of_config(config: Config | None) -> GgufArchitecture:
    """Return what a config's text model is in GGUF, or refuse a model that cannot be written."""
    known = find_architecture(config)
    text_model = None if known is None else known.text_model or known
    if text_model is not None and text_model.name in GGUF_ARCHITECTURES:
        return GGUF_ARCHITECTURES[text_model.name]
    if config is None:
        found = "it has no config.json"
    else:
        found = f"its architecture is {quote_architecture(config)}"
    message = f"{found}, and GGUF is written for {', '.join(GGUF_ARCHITECTURES)} only"
    raise UnsupportedError("gguf-architecture", message)


def holds_model(metadata: Mapping[str, Any], tensors: Collection[str]) -> bool:
    """Tell a model from the other things in GGUFs: a vocabulary alone, an adapter, and so on."""
    return bool(tensors) and metadata.get("general.type", "model") == "model"


def find_form_of_gguf(metadata: Mapping[str, Any]) -> GgufArchitecture | None:
    """Return the architecture that a GGUF's keys stand for, or None if it is unknown."""
    name = metadata.get(ARCHITECTURE_KEY)
    candidates = [
        known
        for known in GGUF_ARCHITECTURES.values()
        if known.form.name == name and known.form.is_read_back
    ]
    has_experts = bool(metadata.get(f"{name}.expert_count"))
    fitting = [known for known in candidates if known.form.has_experts == has_experts]
    return next(iter(fitting or candidates), None)
