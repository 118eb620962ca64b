"""The source of a job that reads a whole model: what the caller gave, and how it is opened."""

import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypedDict

from uqff.core.model import Checkpoint, Model
from uqff.errors import ArgumentError, quote
from uqff.execution.recipe import Inputs, R, Recipe
from uqff.jobs.naming import derive_name, derive_repository
from uqff.sources.adapters import ADAPTER_CONFIG, find_adapter_file, is_adapter
from uqff.spelling import expand_home
from uqff.storage.folder import Location

if TYPE_CHECKING:
    from uqff.jobs.held_source import HeldSource

log = logging.getLogger("uqff")

_Path: TypeAlias = str | os.PathLike[str]


class PretrainedConfig(Protocol):
    """The config of a model in transformers."""

    def to_json_string(self) -> str: ...


JobSource: TypeAlias = Location | Mapping[str, Any]
JobConfig: TypeAlias = Mapping[str, Any] | PretrainedConfig | _Path
Adapters: TypeAlias = _Path | Iterable[_Path | tuple[_Path, float]] | Mapping[Any, float]

_SERVER_WITH_PORT = re.compile(r"https?://[^/]*:[0-9]+", re.I)


@dataclass(frozen=True, slots=True)
class GivenAdapter:
    """An adapter to merge. As for every input, its files identify it, and not their place."""

    location: str = field(repr=False)
    weight: float


@dataclass(frozen=True, kw_only=True)
class ModelRecipe(Recipe[R]):
    """A job that reads one model.

    Attributes:
        source_name: What the model is called, which names the output by default.
        source_repository: The repository on the Hub that it comes from, if that is known.
        adapters: The adapters to merge into it.
        held: The model, if the caller has it open or in memory. `source` then only names it.
    """

    source_name: str
    source_repository: str | None
    adapters: tuple[GivenAdapter, ...] = ()
    held: "HeldSource | None" = None

    def open_source(self, inputs: Inputs, *, unrounded: bool = False) -> Model:
        """Open the model that the job is to read, with its adapters merged in.

        Args:
            inputs: Opens the files.
            unrounded: Leave merged tensors in float32, because the job casts them itself.
        """
        model = self.held.open(inputs) if self.held else inputs.model(self.source, self.reading)
        needs_base = is_adapter(model) and model.folder.has(ADAPTER_CONFIG)
        if needs_base and not self.adapters and (self.file or "").lower().endswith(".safetensors"):
            log.info("Only the adapter's own tensors are written. To merge it, write a folder.")
            return model
        if not needs_base and not self.adapters:
            return model
        from uqff.sources.lora.merging import Adapter, merge_adapters
        from uqff.sources.lora.settings import LoraSettings

        adapters = []
        if needs_base:
            adapters.append(Adapter(model, settings := LoraSettings(model.folder), 1))
            base = settings.locate_base()
            log.info("%s is an adapter, so it is merged into its base model, %s.", model.name, base)
            model = inputs.model(base)
        for given in self.adapters:
            folder, file = inputs.folder(given.location)
            settings = LoraSettings(folder)
            location = find_adapter_file(folder, file, given.location)
            adapters.append(Adapter(inputs.model(location), settings, given.weight))
        return merge_adapters(model, adapters, unrounded=unrounded)


class SourceFields(TypedDict):
    """The fields of a `ModelRecipe` that say what it reads."""

    source: Location
    source_name: str
    source_repository: str | None
    adapters: tuple[GivenAdapter, ...]
    held: "HeldSource | None"


def describe_source(
    source: JobSource, config: JobConfig | None = None, lora: Adapters = ()
) -> SourceFields:
    """Turn the arguments of a public call into fields of its recipe.

    Raises:
        ArgumentError: A weight is no finite number, or a config comes with a source that has files.
        TypeError: An adapter is no path, or a value of the mapping is no tensor.
    """
    adapters, held = _list_adapters(lora), None
    if isinstance(source, Mapping):
        from uqff.jobs.held_source import hold_source

        held = hold_source(source, config)
        location: Location = source._model.name if isinstance(source, Checkpoint) else b""
        is_unchanged = config is None and not adapters
    elif config is None:
        location, is_unchanged = source, not adapters
    else:
        raise ArgumentError("config= is for a mapping of tensors; a file's config lies beside it")
    return SourceFields(
        source=location,
        source_name=derive_name(location),
        source_repository=derive_repository(location) if is_unchanged else None,
        adapters=adapters,
        held=held,
    )


def _list_adapters(lora: Adapters | None) -> tuple[GivenAdapter, ...]:
    given: Iterable[Any]
    if isinstance(lora, str | os.PathLike):
        given = [lora]
    else:
        given = lora.items() if isinstance(lora, Mapping) else lora or ()
    adapters = []
    for entry in given:
        location, weight = split_weight(entry) if isinstance(entry, str) else (entry, 1.0)
        if isinstance(entry, tuple | list) and len(entry) == 2:
            location, weight = entry
        if not isinstance(location, str | os.PathLike) or not isinstance(weight, int | float):
            raise TypeError(
                f"lora= takes paths or URLs, or pairs of one and a weight, not {quote(entry)}"
            )
        if not os.fsdecode(location) or not math.isfinite(weight):
            raise ArgumentError(f"{quote(entry)} is not an adapter with a finite weight")
        adapters.append(GivenAdapter(os.fsdecode(location), float(weight)))
    return tuple(adapters)


def split_weight(text: str) -> tuple[str, float]:
    """Split `ADAPTER[:WEIGHT]`. A colon may also be part of a path or a URL.

    Raises:
        ArgumentError: What follows the path of an adapter is no number.
    """
    location, colon, weight = text.rpartition(":")
    if not colon or os.path.exists(expand_home(text)) or _SERVER_WITH_PORT.fullmatch(text):
        return text, 1.0
    try:
        return location, float(weight)
    except ValueError:
        if os.path.exists(expand_home(location)) and not re.search(r"[/\\]", weight):
            message = f"the weight of {location} is {quote(weight)}, not a number such as 0.5"
            raise ArgumentError(message) from None
        return text, 1.0
