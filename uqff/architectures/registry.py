"""All the descriptions, and how to find the one that a config stands for."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.architectures import families
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.settings import Settings
from uqff.errors import quote


def _list_architectures() -> Iterator[Architecture]:
    """Read every family file, so that adding one is all that a new architecture takes."""
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    for name in sorted(names, key=lambda name: name != "llama"):  # the best known leads every list
        yield from importlib.import_module(f"{families.__name__}.{name}").ARCHITECTURES


ARCHITECTURES = {architecture.name: architecture for architecture in _list_architectures()}
_BY_CLASS_NAME = {known.class_name.lower(): known for known in ARCHITECTURES.values()}
_USUAL_LOADER = MistralRsLoader()


def find_architecture(config: Mapping[str, Any] | None) -> Architecture | None:
    """Return a config's description, by its `model_type` or, if it has none, by its class."""
    if config is None:
        return None
    name = config.get("model_type")
    if name is None:
        found = _BY_CLASS_NAME.get(get_class_name(config).lower())
    else:
        found = ARCHITECTURES.get(name) if isinstance(name, str) else None
    if found is not None and found.text_model is not None and get_text_config(config) is config:
        return found.text_model  # a text model may carry the name of its multimodal family
    return found


def find_mistralrs_loader(config: Mapping[str, Any] | None) -> MistralRsLoader:
    """Return how mistral.rs loads a config's model. Where that is unknown, Llama's way is taken."""
    architecture = find_architecture(config)
    if architecture is None or architecture.mistralrs is None:
        return _USUAL_LOADER
    return architecture.mistralrs


def quote_architecture(config: Mapping[str, Any]) -> str:
    """Return what a config calls its architecture, for a message."""
    name = config.get("model_type") or get_class_name(config) or config.get("architecture")
    return quote(name) if name else "(unnamed)"


def get_class_name(config: Mapping[str, Any]) -> str:
    """Return the model class that a config names first, or an empty string."""
    names = config.get("architectures")
    if isinstance(names, list) and names and isinstance(names[0], str):
        return names[0]
    return ""


def get_text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the level of a config that describes the text model."""
    nested = config.get("text_config")
    return nested if isinstance(nested, Mapping) else config


def read_settings(config: Mapping[str, Any]) -> Settings:
    """Return the text model's settings, with its architecture's defaults if that is known."""
    architecture = find_architecture(config)
    return Settings(get_text_config(config), {} if architecture is None else architecture.defaults)
