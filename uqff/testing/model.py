"""`uqff.make_model`: a seeded model of any architecture, size and format, for tests and benchmarks."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from uqff.architectures.example import Dimensions
from uqff.core.arrange import Rows
from uqff.core.model import Config, Model
from uqff.core.plan import Outputs, WrittenFile
from uqff.core.view import View
from uqff.errors import ArgumentError
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs, Recipe
from uqff.execution.workers import Progress
from uqff.formats.safetensors.dcp import make_sharding_metadata, name_rank_file
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.formats.shard_sizes import parse_size
from uqff.jobs.assignment import Assignment, KeepTypes, OneType
from uqff.jobs.pins import find_layer_codec
from uqff.jobs.pipeline import plan_job
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16
from uqff.spelling import make_path, normalize_format_name
from uqff.storage.folder import LocalFolder
from uqff.targets.files import plan_side_files
from uqff.targets.registry import make_target
from uqff.targets.target import Request
from uqff.testing.configs import make_config
from uqff.testing.seeded import make_seeded_views, make_side_files


@dataclass(frozen=True, slots=True)
class ModelResult:
    output: str
    format: str
    architecture: str
    type: str
    parameters: int
    files: tuple[WrittenFile, ...]
    nbytes: int  # of those files


@dataclass(frozen=True, kw_only=True)
class ModelRecipe(Recipe[ModelResult]):
    format: str
    config: Config
    codec: Codec
    seed: int

    def plan(self, inputs: Inputs) -> tuple[Outputs, ModelResult]:
        views = make_seeded_views(
            self.config, self.codec.dtype if isinstance(self.codec, Dense) else BF16, self.seed
        )
        name, architecture = str(self.output), self.config["model_type"]
        model = Model(name, "safetensors", LocalFolder(name), (), views, config=self.config)
        outputs = _PLANNERS[self.format](
            self, replace(model, assets=lambda: make_side_files(self.config))
        )
        parameters, nbytes = (
            sum(view.size for view in views.values()),
            sum(file.nbytes for file in outputs.files),
        )
        return outputs, ModelResult(
            name, self.format, architecture, self.codec.name, parameters, outputs.written, nbytes
        )


def _plan_as_job(
    recipe: ModelRecipe, model: Model, to: str, assignment: Assignment, max_shard_size: int | None
) -> Outputs:
    """Hand the model to the jobs' own pipeline, so that a fixture is what a job would write."""
    types = (assignment.default,) if isinstance(assignment, OneType) else ()
    target = make_target(
        to, Request(recipe.output, None, max_shard_size, types, force=recipe.force)
    )
    return plan_job(model, target, [assignment]).outputs


def _safetensors(recipe: ModelRecipe, model: Model) -> Outputs:
    entries = sort_like_safetensors(Entry.of_view(*pair) for pair in model.views.items())
    weights = lay_out("model.safetensors", entries, {"format": "pt"})
    return Outputs([weights, *plan_side_files(model)])


def _sharded(recipe: ModelRecipe, model: Model) -> Outputs:
    half = sum(view.nbytes for view in model.views.values()) // 2
    return _plan_as_job(recipe, model, "safetensors", KeepTypes(), recipe.max_shard_size or half)


def _rows(view: View, start: int, stop: int) -> View:
    return Rows(
        view, (stop - start, *view.shape[1:]), view.size // view.shape[0], lambda rows: rows + start
    )


def _dcp(recipe: ModelRecipe, model: Model) -> Outputs:
    """Two ranks' files as `save_dcp` writes them, each tensor divided along its first axis as FSDP does."""
    files = []
    for rank in range(2):
        entries, corners = [], {}
        for name, view in model.views.items():
            bounds = 0, -(-view.shape[0] // 2), view.shape[0]
            if bounds[rank] < bounds[rank + 1]:
                entries.append(Entry.of_view(name, _rows(view, bounds[rank], bounds[rank + 1])))
                corners[name] = [bounds[rank]] + [0] * (len(view.shape) - 1)
        files.append(
            lay_out(
                name_rank_file(rank),
                sort_like_safetensors(entries),
                make_sharding_metadata(corners),
            )
        )
    return Outputs([*files, *plan_side_files(model)])


def _uqff(recipe: ModelRecipe, model: Model) -> Outputs:
    assignment = KeepTypes() if isinstance(recipe.codec, Dense) else OneType(recipe.codec)
    return _plan_as_job(recipe, model, "uqff", assignment, recipe.max_shard_size)


def _uqff0(recipe: ModelRecipe, model: Model) -> Outputs:
    """Old releases of mistral.rs gave every record the same type, the head's too."""
    assignment = OneType(recipe.codec, promotes=False)
    return _plan_as_job(recipe, model, "uqff-0", assignment, recipe.max_shard_size)


_PLANNERS: dict[str, Callable[[ModelRecipe, Model], Outputs]] = {
    "safetensors": _safetensors,
    "sharded": _sharded,
    "dcp": _dcp,
    "uqff-0": _uqff0,
    "uqff": _uqff,
}


def make_model(
    output: str | os.PathLike[str],
    architecture: str = "llama",
    format: str = "safetensors",
    type: str | int | None = None,
    *,
    seed: int = 0,
    hidden_size: int = 256,
    intermediate_size: int | None = None,
    layers: int = 2,
    vocab_size: int = 288,
    heads: int = 4,
    kv_heads: int | None = None,
    experts: int = 4,
    config: Mapping[str, Any] | None = None,
    max_shard_size: int | str | None = None,
    threads: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> ModelResult:
    """Write a model with seeded random weights, a config and a tokenizer. The same arguments give the same bytes.

    `architecture` is a `model_type`. `format` is safetensors, sharded, dcp, uqff-0 or uqff. `type` defaults to q8_0 for
    UQFF and to bf16 otherwise. `intermediate_size` defaults to twice `hidden_size`, and `kv_heads` to half of `heads`.
    `config` adds or replaces keys of the text model's config, and the tensors follow it.
    """
    format = normalize_format_name(format)
    if format not in _PLANNERS:
        raise ArgumentError(f"unknown format {format!r}; choose from {', '.join(_PLANNERS)}")
    quantized = format.startswith("uqff")
    codec = find_layer_codec(("q8_0" if quantized else "bf16") if type is None else type)
    if not quantized and not isinstance(codec, Dense):
        raise ArgumentError(
            f"the format {format} holds bf16, f16 or f32; for {codec.name} choose the format uqff"
        )
    if max_shard_size is not None and format in ("safetensors", "dcp"):
        raise ArgumentError(f"the format {format} takes no shard size; choose the format sharded")
    if isinstance(seed, bool) or not isinstance(seed, int):
        raise TypeError(f"the seed must be an integer, not {seed!r}")
    dimensions = Dimensions(
        hidden_size,
        2 * hidden_size if intermediate_size is None else intermediate_size,
        layers,
        vocab_size,
        heads,
        (heads if heads % 2 else heads // 2) if kv_heads is None else kv_heads,
        experts,
    )
    dtype = codec.dtype if isinstance(codec, Dense) else BF16
    recipe = ModelRecipe(
        source="",
        output=make_path(output),
        force=force,
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        format=format,
        config=make_config(architecture, dimensions, dtype.array_name, dict(config or {})),
        codec=codec,
        seed=seed,
    )
    if recipe.file is not None:
        raise ArgumentError(
            f"a model is a folder of several files; name a folder, not {recipe.file}"
        )
    return execute(recipe, Running(threads, progress))
