"""All the descriptions, and how to find the one that a config stands for."""

import importlib
import pkgutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from uqff.architectures import families
from uqff.architectures.description import Architecture, MistralRsLoader, swap_text_model
from uqff.architectures.settings import Settings
from uqff.errors import quote


class _Registry(Mapping[str, Architecture]):
    """Every family file's architectures by name, so that a new file needs no entry anywhere.

    Looking one up imports the files only until it is found, which keeps the start of a job short.
    """

    def __init__(self) -> None:
        names = [module.name for module in pkgutil.iter_modules(families.__path__)]
        self._files = sorted(names, key=lambda name: name != "llama")  # the best known comes first
        self._found: dict[str, Architecture] = {}

    def _read(self, files: Iterable[str]) -> Iterator[Architecture]:
        for file in files:
            yield from importlib.import_module(f"{families.__name__}.{file}").ARCHITECTURES

    def __getitem__(self, name: str) -> Architecture:
        if name not in self._found:
            likely_first = sorted(self._files, key=lambda file: not name.startswith(file))
            for known in self._read(likely_first):
                self._found[known.name] = known
                if known.name == name:
                    break
        return self._found[name]

    def __iter__(self) -> Iterator[str]:
        return (known.name for known in self._read(self._files))

    def __len__(self) -> int:
        return sum(1 for _ in self)


ARCHITECTURES = _Registry()
_USUAL_LOADER = MistralRsLoader()


def find_architecture(config: Mapping[str, Any] | None) -> Architecture | None:
    """Return a config's description, by its `model_type` or, if it has none, by its class."""
    if config is None:
        return None
    name = config.get("model_type")
    if name is None:
        found = find_architecture_of_class(config)
    else:
        found = ARCHITECTURES.get(name) if isinstance(name, str) else None
    if found is None or found.text_model is None:
        return found
    text_config = get_text_config(config)
    if text_config is config:  # a text model may carry the name of its multimodal family
        return found if "vision_config" in config else found.text_model
    text_name = text_config.get("model_type", found.text_model.name)
    if not found.takes_any_text_model or text_name == found.text_model.name:
        return found
    text_model = ARCHITECTURES.get(text_name) if isinstance(text_name, str) else None
    return None if text_model is None or text_model.towers else swap_text_model(found, text_model)


def find_architecture_of_class(config: Mapping[str, Any]) -> Architecture | None:
    """Return the description of the class that a config names, whatever its `model_type` is."""
    name = get_class_name(config).lower()
    matches = (known for known in ARCHITECTURES.values() if known.class_name.lower() == name)
    return next(matches, None) if name else None


def find_own_form(names: Collection[str]) -> Architecture | None:
    """Return the description of tensors that are not in transformers' form, by their embedding."""
    if not any(name.endswith(".tok_embeddings.weight") for name in names):
        return None  # which spares importing every family
    own_forms = (known for known in ARCHITECTURES.values() if known.own_config is not None)
    return next((known for known in own_forms if f"{known.embedding}.weight" in names), None)


def list_examples() -> list[str]:
    """Return the names of the architectures that the model generator can make."""
    return [name for name, known in ARCHITECTURES.items() if known.example is not None]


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
    text = get_text_config(config)
    if architecture is None:
        return Settings(text, {})
    aliased = {key: text[alias] for key, alias in architecture.aliases.items() if alias in text}
    return Settings(text, {**architecture.defaults, **aliased})
