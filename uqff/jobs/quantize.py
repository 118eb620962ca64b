"""`uqff.quantize`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from uqff.core.model import Model
from uqff.core.plan import Dropped, Outputs, WrittenFile
from uqff.errors import ArgumentError, InvalidError, quote, warn
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs, Recipe
from uqff.execution.source_digests import watch_sources
from uqff.execution.workers import Progress
from uqff.formats.gguf.writing import plan_gguf_files
from uqff.formats.imatrix import read_imatrix
from uqff.formats.shard_sizes import parse_size
from uqff.formats.side_files import read_side_file
from uqff.formats.uqff1.report import RequestedType
from uqff.formats.uqff1.writing import LayerViews
from uqff.jobs import gguf_types
from uqff.jobs.choosing import Chooser, QuantizedLayer, checked
from uqff.jobs.export import Variant, plan_export, side_files
from uqff.jobs.sources import carried_metadata, plain
from uqff.models.architectures import architecture, named
from uqff.models.blueprint import blueprint
from uqff.models.experts import separate_experts
from uqff.models.gguf.arranging import arrange_checkpoint, arrange_gguf
from uqff.models.importance import ImportanceMatrix
from uqff.models.pins import parse_pin, parse_topology
from uqff.models.policy import arrange, fitted, is_sliced
from uqff.opening.models import Reading
from uqff.quant import kernels
from uqff.quant.names import UNLOADABLE, find_codec
from uqff.quant.types import TYPES
from uqff.storage.folder import Location


@dataclass(frozen=True, slots=True)
class QuantizeResult:
    output: str
    files: tuple[WrittenFile, ...]
    nbytes: int  # of those files
    source_nbytes: int
    layers: tuple[QuantizedLayer, ...]
    dropped: tuple[Dropped, ...]
    kernels: str  # "avx2" or "baseline" for the C kernels, or "numpy"


@dataclass(frozen=True, kw_only=True)
class QuantizeRecipe(Recipe[QuantizeResult]):
    types: tuple[str, ...]
    to: str
    pins: tuple[tuple[str, str], ...]
    imatrix: Location | None = field(repr=False)
    topology: Location | None = field(repr=False)

    def _chooser(self, inputs: Inputs) -> Chooser:
        pins, importances = [], None
        if self.topology is not None:
            source = inputs.file(self.topology)
            pins = parse_topology(read_side_file(source), source.name)
        if self.imatrix is not None:
            source = inputs.file(self.imatrix)
            importances = ImportanceMatrix(source.name, read_imatrix(source))
        return Chooser([*pins, *(parse_pin(*pin) for pin in self.pins)], importances)

    def plan(self, inputs: Inputs) -> tuple[Outputs, QuantizeResult]:
        chooser = self._chooser(inputs)
        stored = inputs.model(self.source, self.reading)
        model, dropped = (stored, {}) if self.to == stored.format == "gguf" else plain(stored)
        if any(not view.is_dense for view in stored.views.values()):
            warn(
                f"{model.name} is quantized already, and quantizing twice adds up both errors; use the original"
            )
        outputs, also_dropped = _TARGETS[self.to](self, model, chooser)
        if not chooser.layers:
            message = "it has no matrix of floats named *.weight, so there is nothing to quantize"
            raise InvalidError("source-has-layers", message, file=model.name)
        chooser.warn_of_surprises()
        watch_sources(outputs.files, stored)
        return outputs, QuantizeResult(
            str(self.output),
            outputs.written,
            sum(file.nbytes for file in outputs.files),
            sum(file.nbytes for file in stored.files),
            tuple(chooser.layers),
            tuple(Dropped(*pair) for pair in sorted((dropped | also_dropped).items())),
            kernels.choose_variant(),
        )


def warn_if_unloadable(model: Model, types: Iterable[str]) -> None:
    """Say what will keep mistral.rs from running an export."""
    if unloadable := sorted(UNLOADABLE.intersection(types)):
        warn(f"mistral.rs cannot load {' or '.join(unloadable)}; q8_0 is as close and loads")
    if model.config is None:
        warn(
            f"{model.name} has no config.json, which mistral.rs needs; the generic rule picks the layers"
        )
    elif architecture(model.config) is None:
        name = named(model.config)
        warn(
            f"the architecture {name} is unknown; by the generic rule every matrix but the routers is a layer"
        )
    elif "tokenizer.json" not in model.assets():
        warn(f"{model.name} has no tokenizer.json, which mistral.rs needs")


def _warn_if_incomplete(model: Model) -> None:
    """A source that has most of its blocks' weights and not all is damaged. One that has few is a part, on purpose."""
    with contextlib.suppress(InvalidError):  # a config that cannot be followed tells nothing
        plan = blueprint(model.config or {}, model.views)
        wanted = [
            name
            for name in (plan.tensors if plan else ())
            if "layers." in name and name.endswith(".weight")
        ]
        present = model.views.keys() | separate_experts(model.views).keys()
        absent = [name for name in wanted if name not in present]
        if 0 < 2 * len(absent) < len(wanted):
            lacks = f"{len(absent):,} of the weights that config.json calls for, such as {quote(absent[0])}"
            warn(f"{model.name} lacks {lacks}; mistral.rs will not run the export")


def _to_uqff(
    recipe: QuantizeRecipe, model: Model, chooser: Chooser
) -> tuple[Outputs, dict[str, str]]:
    arranged = arrange(model)
    _warn_if_incomplete(model)
    variants = []
    for name in recipe.types:
        layers, targets = {}, {}
        for key, (weight, bias) in arranged.layers.items():
            fit = functools.partial(fitted, sliced=is_sliced(key, model.config))
            weight = chooser.quantized(key, weight, TYPES[name], fit)
            layers[key] = LayerViews(weight, bias and checked(f"{key}.bias", bias))
            if (choice := chooser.layers[-1]).requested in TYPES:
                targets[key] = RequestedType(name, choice.requested, choice.reason)
        variants.append(Variant(name, layers, targets))
    warn_if_unloadable(model, (layer.type for layer in chooser.layers))
    residual = {name: checked(name, view) for name, view in arranged.residual.items()}
    sides = side_files(arranged.config, model.assets())
    outputs = plan_export(
        recipe.output, variants, residual, sides, carried_metadata(model), recipe.max_shard_size
    )
    return outputs, arranged.dropped


def _to_gguf(
    recipe: QuantizeRecipe, model: Model, chooser: Chooser
) -> tuple[Outputs, dict[str, str]]:
    gguf_types.check_output(recipe.output)
    if recipe.file is not None and len(recipe.types) > 1:
        raise ArgumentError(
            "each type gets a GGUF file of its own; name a folder, with --to gguf (to=)"
        )
    files = []
    for name in recipe.types:
        gguf_types.check_choice(TYPES[name])
        typed = functools.partial(
            chooser.quantized, default=TYPES[name], fit=gguf_types.fitted_for_gguf
        )
        arranged = (arrange_gguf if model.format == "gguf" else arrange_checkpoint)(model, typed)
        views = {
            key: checked(key, view) if view.is_dense else view
            for key, view in arranged.views.items()
        }
        files += plan_gguf_files(
            recipe.file or f"model-{name}.gguf", arranged.metadata, views, recipe.max_shard_size
        )
    return Outputs(files), arranged.dropped


_TARGETS: dict[str, Callable[[QuantizeRecipe, Model, Chooser], tuple[Outputs, dict[str, str]]]] = {
    "uqff": _to_uqff,
    "gguf": _to_gguf,
}


def quantize(
    source: Location,
    output: str | os.PathLike[str],
    type: str | int | Iterable[str],
    *,
    to: Literal["uqff", "gguf"] | None = None,
    imatrix: Location | None = None,
    pin: Mapping[str, str] | Iterable[str] = (),
    topology: Location | None = None,
    dry_run: bool = False,
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
    threads: int | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
) -> QuantizeResult:
    """Quantize a model to a UQFF 1.2 folder, or to a GGUF file if `output` ends in .gguf.

    `type` names one type or several. `pin` maps regular expressions over layer names to types. The other keywords are
    the options of `uqff quantize`. `progress` is called with the bytes done and the bytes in all.
    """
    names = str(type).split(",") if isinstance(type, str | int) else list(type)
    target = to or ("gguf" if Path(output).suffix.lower() == ".gguf" else "uqff")
    if target not in _TARGETS or not names:
        raise ArgumentError(f"quantize needs a type, and writes {' or '.join(_TARGETS)}")
    recipe = QuantizeRecipe(
        source=source,
        output=Path(output),
        force=force,
        reading=Reading(variant, allow_newer, world_size),
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        types=tuple(dict.fromkeys(find_codec(name).name for name in names)),
        to=target,
        pins=tuple(
            pin.items()
            if isinstance(pin, Mapping)
            else map(_split_pin, [pin] if isinstance(pin, str) else pin)
        ),
        imatrix=imatrix,
        topology=topology,
    )
    return execute(recipe, Running(threads, progress, dry_run, ray))


def _split_pin(text: str) -> tuple[str, str]:
    pattern, equals, type = text.rpartition("=")
    if not equals:
        raise ArgumentError(f"a pin is REGEX=TYPE, such as down_proj=q6k, not {text!r}")
    return pattern, type
