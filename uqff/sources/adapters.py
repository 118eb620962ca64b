"""Telling an adapter, such as a LoRA, from a model. An adapter holds only changes to weights."""

import os
import re
from collections.abc import Collection, Iterator

from uqff.core.model import Model
from uqff.errors import InvalidError, quote
from uqff.formats.assets import CONFIG
from uqff.storage.folder import Folder

ADAPTER_CONFIG = "adapter_config.json"

_ADAPTER_WEIGHT = re.compile(r"\.lora_(embedding_)?([AaBb]|up|down)(\.|$)")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")


def has_adapter_weights(names: Collection[str]) -> bool:
    """Tell whether some of these tensors are the low-rank factors of an adapter."""
    return any("lora_" in name and _ADAPTER_WEIGHT.search(name) for name in names)


def is_adapter(model: Model) -> bool:
    """Tell whether the tensors are an adapter alone, without the weights that it changes."""
    if any(file.name in _ADAPTER_FILES for file in model.files):
        return True
    modules = {
        name[: match.start()] for name in model.views if (match := _ADAPTER_WEIGHT.search(name))
    }
    return bool(modules) and not any(
        name in model.views
        for module in modules
        for name in (module, f"{module}.weight", f"{module}.base_layer.weight")
    )


def find_adapter_file(folder: Folder, file: str | None, location: str) -> str:
    """Return what to open for an adapter, whose folder may hold a whole model too.

    Args:
        folder: The folder that the caller's location is, or lies in.
        file: The file that the location names, or None.
        location: That path or URL.
    """
    is_alone = file is None and bool(folder.names()) and not folder.has(CONFIG)
    if is_alone or file not in (None, ADAPTER_CONFIG):
        return location
    name = next(filter(folder.has, _ADAPTER_FILES), None)
    return location if name is None else folder.path(name)


def refuse_adapter(model: Model) -> None:
    """Raise if the tensors are an adapter, of which no runtime could make a model."""
    if is_adapter(model):
        message = (
            "it is an adapter, not a model; give its base model as the source, "
            f"and with --lora (lora=) the folder that holds it and its {ADAPTER_CONFIG}"
        )
        raise InvalidError("source-is-model", message, file=model.name)


def explain_ignored_adapter(model: Model) -> Iterator[str]:
    """Tell of an adapter that lies beside the model. transformers would apply it."""
    if model.config is None or is_adapter(model):
        return
    present = set(model.folder.names())
    names = [name for name in _ADAPTER_FILES if name in present]
    if names and not any(_is_read(model, model.folder.path(name)) for name in names):
        yield (
            f"the adapter {quote(names[0])} lies beside the model and is not applied; "
            "merge it with --lora (lora=), or move it away"
        )


def _is_read(model: Model, path: str) -> bool:
    """Tell whether some of a model's values come from this file."""
    files = {origin.file for view in model.views.values() for origin in view.origins()}
    return os.path.realpath(path) in map(os.path.realpath, filter(None, files))
