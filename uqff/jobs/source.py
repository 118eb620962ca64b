"""The source of a job that reads a whole model: what the caller gave, and how it is opened."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from uqff.core.model import Model
from uqff.errors import ArgumentError
from uqff.execution.recipe import Inputs, R, Recipe
from uqff.jobs.naming import derive_name, derive_repository
from uqff.storage.folder import Location

JobSource: TypeAlias = Location
Adapters: TypeAlias = str | Iterable[str]


@dataclass(frozen=True, kw_only=True)
class ModelRecipe(Recipe[R]):
    """A job that reads one model.

    Attributes:
        source_name: What the model is called, which names the output by default.
        source_repository: The repository on the Hub that it comes from, if that is known.
    """

    source_name: str
    source_repository: str | None

    def open_source(self, inputs: Inputs) -> Model:
        """Open the model that the job is to read."""
        return inputs.model(self.source, self.reading)


class SourceFields(TypedDict):
    """The fields of a `ModelRecipe` that say what it reads."""

    source: Location
    source_name: str
    source_repository: str | None


def describe_source(
    source: JobSource, config: Mapping[str, Any] | None = None, lora: Adapters = ()
) -> SourceFields:
    """Turn the arguments of a public call into fields of its recipe."""
    if config is not None or lora:
        raise ArgumentError("config= and lora= are not supported")
    return SourceFields(
        source=source, source_name=derive_name(source), source_repository=derive_repository(source)
    )
