"""Sorting the tensors of an adapter by the module that they belong to, and by what they are for."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError
from uqff.sources.adapters import has_adapter_weights
from uqff.sources.lora.settings import LoraSettings
from uqff.sources.wrappers import strip_wrappers

_NAME = r"(\.(?!weight$|bias$)[^.]+)?"  # A state dict that is saved as it is names the adapter.

# The endings of the names of an adapter's own tensors, by the field of `Factors` that takes them.
_ENDINGS = {
    "down": rf"lora_A{_NAME}\.weight|lora_embedding_A{_NAME}",
    "up": rf"lora_B{_NAME}\.weight|lora_embedding_B{_NAME}",
    "bias": rf"lora_B{_NAME}\.bias",
    "magnitudes": rf"lora_magnitude_vector{_NAME}(\.weight)?",
    "tokens": rf"token_adapter\.trainable_tokens_delta{_NAME}",
}
_OWN_TENSOR = re.compile(
    rf"(?P<module>.+)\.({'|'.join(f'(?P<{key}>{ending})' for key, ending in _ENDINGS.items())})",
    re.S,
)
_TRAINED_COPY = re.compile(rf"\.modules_to_save{_NAME}(?=\.)")
_ORIGINAL = re.compile(r"\.((token_adapter\.)?base_layer|original_module)(?=\.)")


class Factors(NamedTuple):
    """The LoRA of one module, which adds `up @ down` to its weight.

    Attributes:
        module: The module's name.
        down: PEFT's A, which has a column for each input.
        up: PEFT's B, which has a row for each output.
        bias: What it adds to the module's bias.
        magnitudes: The lengths that DoRA has learned.
    """

    module: str
    down: View
    up: View
    bias: View | None = None
    magnitudes: View | None = None

    @property
    def is_of_embedding(self) -> bool:
        return ".lora_embedding_A" in (self.down.name or "")


@dataclass(slots=True)
class AdapterTensors:
    """All the tensors of an adapter, under the names that the model had in training.

    Attributes:
        factors: The LoRA of each module.
        trained: The tensors of `modules_to_save`, which were trained as copies of the base's.
        originals: Other whole tensors, which take the place of the base's: biases that were
            trained, and embeddings, which may have been resized.
        tokens: By module, the new rows of the tokens that were trained.
    """

    factors: list[Factors] = field(default_factory=list)
    trained: dict[str, View] = field(default_factory=dict)
    originals: dict[str, View] = field(default_factory=dict)
    tokens: dict[str, View] = field(default_factory=dict)

    def list_names(self) -> list[str]:
        """Return the names of the tensors that the adapter changes."""
        modules = [*(factors.module for factors in self.factors), *self.tokens]
        return [*self.trained, *self.originals, *(f"{module}.weight" for module in modules)]


def sort_tensors(adapter: Model, settings: LoraSettings) -> AdapterTensors:
    """Tell what each tensor of an adapter is for.

    Raises:
        InvalidError: The adapter is empty, or a module's tensors are not all there, or are twice.
        UnsupportedError: A tensor belongs to a kind of adapter that is not merged here.
    """
    tensors = AdapterTensors()
    modules: dict[str, dict[str, View]] = defaultdict(dict)
    for stored_name, view in adapter.views.items():
        name = strip_wrappers(stored_name)
        if match := _OWN_TENSOR.fullmatch(name):
            key = next(key for key in _ENDINGS if match[key])
            if not view.dtype.is_float:
                raise make_error(view, f"it holds {view.dtype.name}, not floats")
            if key == "tokens":
                _add(tensors.tokens, match["module"], view)
            else:
                _add(modules[match["module"]], key, view)
        elif has_adapter_weights([name]):
            message = "it is not named as PEFT names the factors of a LoRA"
            raise UnsupportedError("adapter-kind", message, file=view.file, tensor=stored_name)
        elif _ORIGINAL.search(name):
            tensors.originals[_ORIGINAL.sub("", name)] = view
        elif _TRAINED_COPY.search(name) or settings.is_saved_whole(name.rpartition(".")[0]):
            tensors.trained[_TRAINED_COPY.sub("", name)] = view
        else:
            tensors.originals[name] = view
    tensors.factors = [_pair(module, parts, settings) for module, parts in modules.items()]
    if not tensors.factors:
        message = "it holds no factors of a LoRA; a sharded trainer must gather them before saving"
        raise InvalidError("adapter-valid", message, file=adapter.name)
    return tensors


def _add(views: dict[str, View], key: str, view: View) -> None:
    if key in views:
        raise make_error(view, "the file holds this tensor under two names, as of two adapters")
    views[key] = view


def _pair(module: str, parts: Mapping[str, View], settings: LoraSettings) -> Factors:
    some = next(iter(parts.values()))
    if "down" not in parts or "up" not in parts:
        raise make_error(some, f"its module lacks lora_{'B' if 'down' in parts else 'A'}")
    if settings.is_on("use_dora") != ("magnitudes" in parts):
        has = "has a" if "magnitudes" in parts else "has no"
        raise make_error(some, f"its module {has} lora_magnitude_vector, against use_dora")
    for view in (parts["down"], parts["up"]):
        if len(view.shape) < 2 or not view.size:
            cause = "a sharded trainer saves such tensors unless it gathers them first"
            raise make_error(view, f"its shape is {list(view.shape)}; {cause}")
    # PEFT wraps a module again for each further parameter of it that has a LoRA.
    return Factors(module.replace(".base_layer", ""), **parts)


def make_error(view: View, message: str, rule: str = "adapter-valid") -> InvalidError:
    """Make the error for one tensor of an adapter."""
    return InvalidError(rule, message, file=view.file, tensor=view.name)
