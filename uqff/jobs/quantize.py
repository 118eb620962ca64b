"""`uqff.quantize`."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from uqff.core.model import Repair
from uqff.core.plan import Dropped, Outputs, WrittenFile
from uqff.errors import ArgumentError, quote, warn
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs
from uqff.execution.workers import Progress
from uqff.formats.shard_sizes import parse_size
from uqff.formats.side_files import read_side_file
from uqff.jobs.assignment import Assignment, OneType
from uqff.jobs.importance import ImportanceMatrix
from uqff.jobs.keys import Keys, collect_job_keys
from uqff.jobs.mixes import MIXES, NamedMix, find_mix
from uqff.jobs.naming import check_name
from uqff.jobs.pins import Pin, parse_pin
from uqff.jobs.pipeline import PlannedVariant, plan_job, summarize_planned_variant
from uqff.jobs.reprs import format_briefly
from uqff.jobs.source import Adapters, JobSource, ModelRecipe, describe_source
from uqff.jobs.summary import VariantSummary
from uqff.jobs.topology import parse_topology
from uqff.opening.models import Reading
from uqff.quant import kernels
from uqff.quant.codec import Shape
from uqff.quant.names import find_codec, normalize_type_name
from uqff.quant.types import ENCODED_TYPES
from uqff.spelling import make_path, normalize_format_name
from uqff.storage.folder import Location
from uqff.targets.registry import make_target
from uqff.targets.target import Layer, Request, Variant

_FORMATS = ("uqff", "gguf", "mlx")


@dataclass(frozen=True, slots=True)
class QuantizedLayer:
    """What became of one layer in one variant.

    Attributes:
        name: The layer's name in the checkpoint, without `.weight`.
        variant: The name of the variant, which is its default type or its mix.
        shape: The shape of the weight.
        requested: The type that the default, the mix or a pin asked for.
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
        variants: The size, the bits for each weight and the types of each variant.
        commands: Shell commands, any one of which runs the output. Empty if no runtime does.
    """

    output: str
    files: tuple[WrittenFile, ...]
    nbytes: int
    source_nbytes: int
    layers: tuple[QuantizedLayer, ...]
    dropped: tuple[Dropped, ...]
    kernels: str
    repairs: tuple[Repair, ...] = ()
    variants: tuple[VariantSummary, ...] = ()
    commands: tuple[str, ...] = field(default=(), repr=False)

    __repr__ = format_briefly


@dataclass(frozen=True, kw_only=True)
class QuantizeRecipe(ModelRecipe[QuantizeResult]):
    variants: tuple[str, ...]  # each a type, in lower case, or a mix, in upper case
    to: str
    name: str | None
    keys: tuple[tuple[str, Any], ...]
    card: bool
    pins: tuple[tuple[str, str], ...]
    imatrix: Location | None = field(repr=False)
    topology: Location | None = field(repr=False)

    def plan(self, inputs: Inputs) -> tuple[Outputs, QuantizeResult]:
        pins, importances = self._read_pins(inputs), self._read_importances(inputs)
        stored = self.open_source(inputs)
        if any(not view.is_dense for view in stored.views.values()):
            warn(
                f"{stored.name} is quantized already, and quantizing twice adds up both errors; "
                "use the original"
            )
        assignments = [_make_assignment(name, pins, importances) for name in self.variants]
        job = plan_job(stored, make_target(self.to, self._make_request(inputs)), assignments)

        layers = tuple(layer for planned in job.variants for layer in _describe_layers(planned))
        _warn_of_unused_pins(pins, job.variants[0].variant.layers)
        if importances is not None:
            _warn_if_unused(importances, layers)
        variants = (planned.variant for planned in job.variants)
        return job.outputs, QuantizeResult(
            output=str(self.output),
            files=job.outputs.written,
            nbytes=sum(file.nbytes for file in job.outputs.files),
            source_nbytes=sum(file.nbytes for file in stored.files),
            layers=layers,
            dropped=job.dropped,
            repairs=job.repairs,
            commands=job.commands,
            kernels=kernels.choose_variant(),
            variants=tuple(map(summarize_planned_variant, variants, job.outputs.variants)),
        )

    def _make_request(self, inputs: Inputs) -> Request:
        return Request(
            self.output,
            self.file,
            self.max_shard_size,
            types=tuple(ENCODED_TYPES[name] for name in self.variants if name not in MIXES),
            mixes=tuple(name for name in self.variants if name in MIXES),
            name=self.name,
            source_name=self.source_name,
            source_repository=self.source_repository,
            keys=self.keys,
            imatrix_labels=self._label_imatrix(inputs),
            card=self.card,
            force=self.force,
        )

    def _label_imatrix(self, inputs: Inputs) -> tuple[tuple[str, str], ...]:
        if self.imatrix is None or self.to != "gguf":
            return ()
        from uqff.formats.imatrix import label_imatrix

        return tuple(label_imatrix(inputs.file(self.imatrix)).items())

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


def _make_assignment(
    name: str, pins: Sequence[Pin], importances: ImportanceMatrix | None
) -> Assignment:
    if name in MIXES:
        return NamedMix(name, pins, importances)
    return OneType(ENCODED_TYPES[name], pins, importances)


def _label(variant: Variant) -> str:
    return variant.mix or variant.name or ""


def _describe_layers(planned: PlannedVariant) -> Iterator[QuantizedLayer]:
    for key, layer in planned.variant.layers.items():
        choice = planned.types[key]
        yield QuantizedLayer(
            name=key,
            variant=_label(planned.variant),
            shape=layer.weight.shape,
            requested=choice.requested.name,
            type=choice.codec.name,
            nbytes=layer.weight.nbytes,
            reason=choice.reason,
            importance=choice.is_guided,
        )


def _warn_of_unused_pins(pins: Sequence[Pin], layers: Mapping[str, Layer]) -> None:
    for pin in pins:
        if not pin.select(layers):
            warn(f"the selector {quote(pin.selector)} matches no layer")


def _warn_if_unused(importances: ImportanceMatrix, layers: Sequence[QuantizedLayer]) -> None:
    if not any(layer.importance for layer in layers):
        warn(f"{importances.name} guides no layer: it has no entry for one whose type can use it")


def quantize(
    source: JobSource,
    output: str | os.PathLike[str],
    type: str | int | Iterable[str] | None = None,
    *,
    mix: str | Iterable[str] | None = None,
    name: str | None = None,
    to: Literal["uqff", "gguf", "mlx"] | None = None,
    imatrix: Location | None = None,
    pin: Mapping[str, str] | Iterable[str] = (),
    topology: Location | None = None,
    lora: Adapters = (),
    config: Mapping[str, Any] | None = None,
    set: Keys = (),
    card: bool = False,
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
        source: A model's folder, one of its files, a URL such as `hf://org/name`, bytes, an
            open binary file, an open `Checkpoint`, or a mapping of arrays or torch tensors.
        output: The folder to write, or a file whose name ends in `.gguf`.
        type: The type for most layers, such as `"q4k"`. Several, as a list or with commas between
            them, give one variant each. `"Q4_K_M"`, which is no type, is taken as that mix.
        mix: In place of `type`, one or several of llama.cpp's mixes of types, such as `"Q4_K_M"`.
        name: What to call the files in a folder. A GGUF is `NAME-MIX.gguf`, by default with the
            source's name. In UQFF it is the variant's name, or the start of each if there are
            several.
        to: The format to write. The default is `"gguf"` for a `.gguf` file, and else `"uqff"`.
        imatrix: An importance matrix, from llama.cpp or mistral.rs, that guides the rounding.
        pin: Types for single layers: a mapping from regular expressions over layer names to types,
            or texts of the form `REGEX=TYPE`. The last that matches wins. One that matches no
            name of the checkpoint is tried on GGUF's names, such as `blk.0.ffn_down.weight`.
        topology: A YAML file that gives types to layers as mistral.rs does. A pin wins over it.
        lora: PEFT adapters to merge into the source, each as `ADAPTER` or `ADAPTER:WEIGHT`.
        config: The model's config, if the source is a mapping of tensors.
        set: Keys to add to the metadata or to change, as for `edit`.
        card: Also write a README.md for the model's page, or add rows to the table of one.
        dry_run: Plan the job and return its result, with exact sizes, but write nothing.
        strict: Raise an error, and write nothing, where the job would warn that the output will
            not run, or will compute something other than the source does.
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
    variants = _list_variants(type, mix)
    default_format = "gguf" if Path(output).suffix.lower() == ".gguf" else "uqff"
    format = normalize_format_name(to or default_format)
    if format not in _FORMATS:
        raise ArgumentError(f"quantize writes {' or '.join(_FORMATS)}")
    recipe = QuantizeRecipe(
        **describe_source(source, config, lora),
        output=make_path(output),
        force=force,
        reading=Reading(variant, allow_newer, world_size),
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        variants=variants,
        to=format,
        name=check_name(name),
        keys=collect_job_keys(set, format),
        card=card,
        pins=_list_pins(pin),
        imatrix=imatrix,
        topology=topology,
    )
    return execute(recipe, Running(threads, progress, dry_run, ray, strict))


def _list_variants(
    type: str | int | Iterable[str] | None, mix: str | Iterable[str] | None
) -> tuple[str, ...]:
    """Return each type or mix once, spelled as in `ENCODED_TYPES` or `MIXES`."""
    type_names, mix_names = _split_names(type), _split_names(mix)
    if bool(type_names) == bool(mix_names):
        raise ArgumentError(
            "quantize needs a type, such as -t q4k (type=), or else a mix, "
            "such as --mix Q4_K_M (mix=), and not both"
        )
    return tuple(dict.fromkeys([*map(_find_type_or_mix, type_names), *map(find_mix, mix_names)]))


def _split_names(names: str | int | Iterable[str] | None) -> list[str]:
    if names is None:
        return []
    texts = [names] if isinstance(names, str | int) else names
    return [name for text in texts for name in str(text).split(",")]


def _find_type_or_mix(name: str) -> str:
    if normalize_type_name(name) not in ENCODED_TYPES:
        with contextlib.suppress(ArgumentError):
            return find_mix(name)
    return find_codec(name).name


def _list_pins(pin: Mapping[str, str] | Iterable[str]) -> tuple[tuple[str, str], ...]:
    if isinstance(pin, Mapping):
        return tuple(pin.items())
    return tuple(map(_split_pin, [pin] if isinstance(pin, str) else pin))


def _split_pin(text: str) -> tuple[str, str]:
    pattern, equals, type = text.rpartition("=")
    if not equals:
        raise ArgumentError(f"a pin is REGEX=TYPE, such as down_proj=q6k, not {text!r}")
    return pattern, type
