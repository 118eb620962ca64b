"""`uqff.convert`. Each target has a module of its own with a `plan` function."""

import importlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from uqff.core.model import Model
from uqff.core.plan import Dropped, Outputs, WrittenFile
from uqff.errors import ArgumentError
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs, Recipe
from uqff.execution.source_digests import watch_sources
from uqff.execution.workers import Progress
from uqff.formats.shard_sizes import parse_size
from uqff.models.pins import layer_codec
from uqff.opening.models import Reading
from uqff.quant.dtypes import DType, find_dtype
from uqff.storage.folder import Location

# Imported when chosen: no conversion needs another's tables.
_TARGETS = {
    "uqff": "to_uqff",
    "uqff-0": "to_uqff0",
    "safetensors": "to_safetensors",
    "gguf": "to_gguf",
}


@dataclass(frozen=True, slots=True)
class Recoded:
    """A tensor whose stored type had to change."""

    name: str
    source_type: str
    type: str
    reason: str


@dataclass(frozen=True, slots=True)
class ConvertResult:
    output: str
    format: str
    files: tuple[WrittenFile, ...]
    nbytes: int  # of those files
    recoded: tuple[Recoded, ...]
    dropped: tuple[Dropped, ...]
    restored: tuple[str, ...]  # tensors taken from the original checkpoint


@dataclass(slots=True)
class Conversion:
    """What a target's `plan(conversion) -> Outputs` works from, and where it notes what it changed."""

    recipe: "ConvertRecipe"
    model: Model  # in its stored layout
    original: Model | None
    recoded: list[Recoded] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)  # with the reason
    restored: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class ConvertRecipe(Recipe[ConvertResult]):
    to: str
    dtype: DType | None
    fallback: str | None  # a name for `layer_codec`
    original: Location | None = field(repr=False)

    def plan(self, inputs: Inputs) -> tuple[Outputs, ConvertResult]:
        model = inputs.model(self.source, self.reading)
        work = Conversion(
            self, model, None if self.original is None else inputs.model(self.original)
        )
        outputs: Outputs = importlib.import_module(f"uqff.jobs.{_TARGETS[self.to]}").plan(work)
        watch_sources(outputs.files, model, work.original)
        return outputs, ConvertResult(
            str(self.output),
            self.to,
            outputs.written,
            sum(file.nbytes for file in outputs.files),
            tuple(work.recoded),
            tuple(Dropped(*pair) for pair in sorted(work.dropped.items())),
            tuple(work.restored),
        )


def convert(
    source: Location,
    output: str | os.PathLike[str],
    to: Literal["uqff", "uqff-0", "safetensors", "gguf"] | None = None,
    *,
    dtype: Any = None,
    fallback: str | None = None,
    original: Location | None = None,
    dry_run: bool = False,
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
    threads: int | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
) -> ConvertResult:
    """Move a model to another format, copying quantized blocks as they are. `to` defaults to the output's suffix.

    The keywords are the options of `uqff convert`. `progress` is called with the bytes done and the bytes in all.
    """
    target = to or Path(output).suffix.lower().removeprefix(".")
    if target not in _TARGETS:
        raise ArgumentError(f"say which format to write, with --to (to=): {', '.join(_TARGETS)}")
    element = None if dtype is None else find_dtype(dtype)
    if element is not None and (not element.is_float or element.bits < 8):
        raise ArgumentError(
            f"the dtype must be a float of at least 8 bits, such as bf16, f16 or f32, not {element.name}"
        )
    recipe = ConvertRecipe(
        source=source,
        output=Path(output),
        force=force,
        reading=Reading(variant, allow_newer, world_size),
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        to=target,
        dtype=element,
        fallback=None if fallback is None else layer_codec(fallback).name,
        original=original,
    )
    return execute(recipe, Running(threads, progress, dry_run, ray))
