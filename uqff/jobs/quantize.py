"""`uqff.quantize`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from uqff.core.model import Repair
from uqff.core.plan import Dropped, Outputs, WrittenFile
from uqff.errors import ArgumentError, quote, warn
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs, Recipe
from uqff.execution.workers import Progress
from uqff.formats.shard_sizes import parse_size
from uqff.formats.side_files import read_side_file
from uqff.jobs.assignment import OneType
from uqff.jobs.importance import ImportanceMatrix
from uqff.jobs.pins import Pin, parse_pin
from uqff.jobs.pipeline import PlannedVariant, plan_job
from uqff.jobs.topology import parse_topology
from uqff.opening.models import Reading
from uqff.quant import kernels
from uqff.quant.codec import Shape
from uqff.quant.names import find_codec
from uqff.quant.types import TYPES
from uqff.spelling import make_path, normalize_format_name
from uqff.storage.folder import Location
from uqff.targets.registry import make_target
from uqff.targets.target import Request

_FORMATS = ("uqff", "gguf")


@dataclass(frozen=True, slots=True)
class QuantizedLayer:
    """What became of one layer in one variant.

    Attributes:
        name: The layer's name in the checkpoint, without `.weight`.
        variant: The name of the variant, which is its default type.
        shape: The shape of the weight.
        requested: The type that the default or a pin asked for.
        type: The type that the layer has.
        nbytes: Its size in that type.
        reason: Why `type` is not `requested`, or None.
        importance: Whether the importance matrix had an entry for it. None if no matrix was given,
            or if the type cannot use one.
    """

    name: str
    variant: str
    shape: Shape
    requested: str
    type: str
    nbytes: int
    reason: str | None
    importance: bool | None


@dataclass(frozen=True, slots=True)
class QuantizeResult:
    """What `quantize` wrote, or in a dry run would write.

    Attributes:
        output: The folder or file that was named.
        files: The files, with their sizes.
        nbytes: The size of all those files.
        source_nbytes: The size of the source's weight files.
        layers: Every layer of every variant.
        dropped: The source's tensors that the output does not hold, with the reason.
        kernels: What did the encoding: `avx2` or `baseline` for the C kernels, or `numpy`.
        repairs: What was changed so that the runtime reads the model as its source means it.
    """

    output: str
    files: tuple[WrittenFile, ...]
    nbytes: int
    source_nbytes: int
    layers: tuple[QuantizedLayer, ...]
    dropped: tuple[Dropped, ...]
    kernels: str
    repairs: tuple[Repair, ...] = ()


@dataclass(frozen=True, kw_only=True)
class QuantizeRecipe(Recipe[QuantizeResult]):
    types: tuple[str, ...]
    to: str
    pins: tuple[tuple[str, str], ...]
    imatrix: Location | None = field(repr=False)
    topology: Location | None = field(repr=False)

    def plan(self, inputs: Inputs) -> tuple[Outputs, QuantizeResult]:
        pins, importances = self._read_pins(inputs), self._read_importances(inputs)
        stored = inputs.model(self.source, self.reading)
        if any(not view.is_dense for view in stored.views.values()):
            warn(
                f"{stored.name} is quantized already, and quantizing twice adds up both errors; "
                "use the original"
            )
        codecs = tuple(TYPES[name] for name in self.types)
        request = Request(self.output, self.file, self.max_shard_size, codecs, force=self.force)
        target = make_target(self.to, request)
        job = plan_job(stored, target, [OneType(codec, pins, importances) for codec in codecs])

        layers = tuple(layer for planned in job.variants for layer in _describe_layers(planned))
        _warn_of_unused_options(layers, pins, importances)
        return job.outputs, QuantizeResult(
            output=str(self.output),
            files=job.outputs.written,
            nbytes=sum(file.nbytes for file in job.outputs.files),
            source_nbytes=sum(file.nbytes for file in stored.files),
            layers=layers,
            dropped=job.dropped,
            repairs=job.repairs,
            kernels=kernels.choose_variant(),
        )

    def _read_pins(self, inputs: Inputs) -> list[Pin]:
        """Return the topology's pins, and then the caller's, which win over them."""
        pins = []
        if self.topology is not None:
            source = inputs.file(self.topology)
            pins = parse_topology(read_side_file(source), source.name)
        return pins + [parse_pin(pattern, type) for pattern, type in self.pins]

    def _read_importances(self, inputs: Inputs) -> ImportanceMatrix | None:
        if self.imatrix is None:
            return None
        from uqff.formats.imatrix import read_imatrix  # it brings GGUF's schemas along

        source = inputs.file(self.imatrix)
        return ImportanceMatrix(source.name, read_imatrix(source))


def _describe_layers(planned: PlannedVariant) -> Iterator[QuantizedLayer]:
    for key, layer in planned.variant.layers.items():
        choice = planned.types[key]
        yield QuantizedLayer(
            name=key,
            variant=planned.variant.name or "",
            shape=layer.weight.shape,
            requested=choice.requested.name,
            type=choice.codec.name,
            nbytes=layer.weight.nbytes,
            reason=choice.reason,
            importance=choice.is_guided,
        )


def _warn_of_unused_options(
    layers: Sequence[QuantizedLayer], pins: Sequence[Pin], importances: ImportanceMatrix | None
) -> None:
    for pin in pins:
        if not any(pin.matches(layer.name) for layer in layers):
            warn(f"the selector {quote(pin.selector)} matches no layer")
    if importances is not None and not any(layer.importance for layer in layers):
        warn(f"{importances.name} guides no layer: it has no entry for one whose type can use it")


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
    strict: bool = False,
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
    threads: int | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
) -> QuantizeResult:
    """Quantize a model to UQFF 1.2 for mistral.rs, or to GGUF for llama.cpp.

    Anything that will keep the runtime from running the output draws a `UqffWarning`.

    Args:
        source: A model's folder, one of its files, or a URL such as `hf://org/name`.
        output: The folder to write, or a file whose name ends in `.gguf`.
        type: The type for most layers, such as `"q4k"`. Several, as a list or with commas between
            them, give one variant each.
        to: The format to write. The default is `"gguf"` for a `.gguf` file, and else `"uqff"`.
        imatrix: An importance matrix, from llama.cpp or mistral.rs, that guides the rounding.
        pin: Types for single layers: a mapping from regular expressions over layer names to types,
            or texts of the form `REGEX=TYPE`. The last that matches wins.
        topology: A YAML file that gives types to layers as mistral.rs does. A pin wins over it.
        dry_run: Plan the job and return its result, with exact sizes, but write nothing.
        strict: Raise an error, and write nothing, if the output would not run or would be wrong.
        variant: Which model to take from a source folder that holds several.
        allow_newer: Try a UQFF 1.x source that is newer than 1.2.
        world_size: How many ranks wrote the source, if it is a distributed checkpoint.
        threads: How many threads to use. The default is one for each core.
        max_shard_size: Start a new shard above this size, in bytes or as text such as `"5GB"`.
        force: Replace files that exist.
        ray: The address of a Ray cluster to run on, which shares storage with this machine.
        progress: Called now and then with the bytes that are done and the bytes in all.

    Returns:
        The files, and the type that each layer got.

    Raises:
        UqffError: An input is damaged, or the model cannot be written in this format.
        ValueError: An argument is wrong, such as an unknown type.
        OSError: A file cannot be read or written, or it exists and `force` is not set.
    """
    type_names = str(type).split(",") if isinstance(type, str | int) else list(type)
    default_format = "gguf" if Path(output).suffix.lower() == ".gguf" else "uqff"
    format = normalize_format_name(to or default_format)
    if format not in _FORMATS or not type_names:
        raise ArgumentError(f"quantize needs a type, and writes {' or '.join(_FORMATS)}")
    recipe = QuantizeRecipe(
        source=source,
        output=make_path(output),
        force=force,
        reading=Reading(variant, allow_newer, world_size),
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        types=tuple(dict.fromkeys(find_codec(name).name for name in type_names)),
        to=format,
        pins=_list_pins(pin),
        imatrix=imatrix,
        topology=topology,
    )
    return execute(recipe, Running(threads, progress, dry_run, ray, strict))


def _list_pins(pin: Mapping[str, str] | Iterable[str]) -> tuple[tuple[str, str], ...]:
    if isinstance(pin, Mapping):
        return tuple(pin.items())
    return tuple(map(_split_pin, [pin] if isinstance(pin, str) else pin))


def _split_pin(text: str) -> tuple[str, str]:
    pattern, equals, type = text.rpartition("=")
    if not equals:
        raise ArgumentError(f"a pin is REGEX=TYPE, such as down_proj=q6k, not {text!r}")
    return pattern, type
