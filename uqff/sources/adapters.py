"""Telling an adapter, such as a LoRA, from a model. An adapter holds only changes to weights."""

import re
from collections.abc import Collection, Iterator

from uqff.core.model import Model
from uqff.errors import InvalidError, quote

_ADAPTER_WEIGHT = re.compile(r"\.lora_(embedding_)?([AaBb]|up|down)(\.|$)")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_REMEDY = "merge it into its base model first, as PEFT's merge_and_unload does"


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


def refuse_adapter(model: Model) -> None:
    """Raise if the tensors are an adapter, of which no runtime could make a model."""
    if is_adapter(model):
        message = f"it is an adapter, not a model; {_REMEDY}"
        raise InvalidError("source-is-model", message, file=model.name)


def explain_ignored_adapter(model: Model) -> Iterator[str]:
    """Tell of an adapter that lies beside the model. transformers would apply it."""
    if model.config is None or is_adapter(model):
        return
    present = set(model.folder.names())
    for name in filter(present.__contains__, _ADAPTER_FILES):
        yield (
            f"the adapter {quote(name)} lies beside the model and is not applied, so the output "
            f"is the base model; {_REMEDY}, or move it away"
        )
