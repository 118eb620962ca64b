"""`uqff.convert`."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from uqff.core.model import Repair
from uqff.core.plan import Dropped, Outputs, WrittenFile
from uqff.errors import ArgumentError
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs
from uqff.execution.workers import Progress
from uqff.formats.shard_sizes import parse_size
from uqff.jobs.assignment import KeepTypes
from uqff.jobs.keys import Keys, collect_job_keys
from uqff.jobs.naming import check_name
from uqff.jobs.pins import find_layer_codec
from uqff.jobs.pipeline import Recoded, plan_job
from uqff.jobs.reprs import format_briefly
from uqff.jobs.source import Adapters, JobConfig, JobSource, ModelRecipe, describe_source
from uqff.opening.models import Reading
from uqff.quant.dtypes import DType, find_dtype
from uqff.spelling import make_path, normalize_format_name
from uqff.storage.folder import Location
from uqff.targets.registry import TARGETS, make_target
from uqff.targets.target import Request


@dataclass(frozen=True, slots=True)
class ConvertResult:
    """What `convert` wrote, or in a dry run would write.

    Attributes:
        output: The folder or file that was named.
        format: The format that it has.
        files: The files, with their sizes.
        nbytes: The size of all those files.
        recoded: The tensors that could not keep their type.
        dropped: The source's tensors that the output does not hold, with the reason.
        restored: The names of the tensors that were taken from the original checkpoint.
        repairs: What was changed so that the runtime reads the model as its source means it.
        commands: Shell commands, any one of which runs the output. Empty if no runtime does.
    """

    output: str
    format: str
    files: tuple[WrittenFile, ...]
    nbytes: int
    recoded: tuple[Recoded, ...]
    dropped: tuple[Dropped, ...]
    restored: tuple[str, ...]
    repairs: tuple[Repair, ...] = ()
    commands: tuple[str, ...] = ()

    __repr__ = format_briefly


@dataclass(frozen=True, kw_only=True)
class ConvertRecipe(ModelRecipe[ConvertResult]):
    to: str
    name: str | None
    keys: tuple[tuple[str, Any], ...]
    card: bool
    dtype: DType | None
    fallback: str | None
    original: Location | None = field(repr=False)

    def plan(self, inputs: Inputs) -> tuple[Outputs, ConvertResult]:
        stored = self.open_source(inputs, unrounded=self.dtype is not None)
        request = Request(
            self.output,
            self.file,
            self.max_shard_size,
            dtype=self.dtype,
            fallback=None if self.fallback is None else find_layer_codec(self.fallback),
            original=None if self.original is None else inputs.model(self.original),
            force=self.force,
            name=self.name,
            source_name=self.source_name,
            source_repository=self.source_repository,
            keys=self.keys,
            card=self.card,
        )
        job = plan_job(stored, make_target(self.to, request), [KeepTypes(request.fallback)])
        return job.outputs, ConvertResult(
            output=str(self.output),
            format=self.to,
            files=job.outputs.written,
            nbytes=sum(file.nbytes for file in job.outputs.files),
            recoded=tuple(job.variants[0].recoded),
            dropped=job.dropped,
            repairs=job.repairs,
            commands=job.commands,
            restored=job.restored,
        )


def convert(
    source: JobSource,
    output: str | os.PathLike[str],
    to: Literal["uqff", "uqff-0", "safetensors", "gguf", "mlx"] | None = None,
    *,
    name: str | None = None,
    dtype: Any = None,
    fallback: str | None = None,
    original: Location | None = None,
    lora: Adapters = (),
    config: JobConfig | None = None,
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
) -> ConvertResult:
    """Move a model to another format. Quantized blocks are copied where the format holds them.

    Anything that will keep the runtime from running the output draws a `UqffWarning`.

    Args:
        source: A model's folder, one of its files, a URL such as `hf://org/name`, bytes, an
            open binary file, an open `Checkpoint`, or a mapping of arrays or torch tensors. A PEFT
            adapter is merged into the base model that it names.
        output: The folder to write, or a file whose name ends in `.gguf` or `.safetensors`.
        to: The format to write. The default is the one that the suffix of `output` names.
        name: What to call the files in a folder: `NAME.gguf`, or in UQFF the variant.
        dtype: The float dtype for dense tensors, such as `"f16"`. By default they keep theirs, and
            decoded ones become BF16.
        fallback: The type for layers whose blocks the format cannot hold. Without it, such a layer
            is an error.
        original: The checkpoint that the source was made from, to supply what the source lacks.
        lora: PEFT adapters to merge into the source, each as `ADAPTER`, as `ADAPTER:WEIGHT`, or
            as a pair of the two.
        config: If the source is a mapping, its config: a dict, a config of transformers, or a
            folder that holds config.json and side files such as the tokenizer's.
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
        The files, and each tensor that was changed, dropped or restored.

    Raises:
        UqffError: An input is damaged, or the model cannot be written in this format.
        ValueError: An argument is wrong, such as an unknown format.
        OSError: A file cannot be read or written, or it exists and `force` is not set.
    """
    format = normalize_format_name(to or Path(output).suffix)
    if format not in TARGETS:
        raise ArgumentError(f"say which format to write, with --to (to=): {', '.join(TARGETS)}")
    recipe = ConvertRecipe(
        **describe_source(source, config, lora),
        output=make_path(output),
        force=force,
        reading=Reading(variant, allow_newer, world_size),
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        to=format,
        name=check_name(name),
        keys=collect_job_keys(set, format),
        card=card,
        dtype=None if dtype is None else _find_float_dtype(dtype),
        fallback=None if fallback is None else find_layer_codec(fallback).name,
        original=original,
    )
    return execute(recipe, Running(threads, progress, dry_run, ray, strict))


def _find_float_dtype(name: Any) -> DType:
    dtype = find_dtype(name)
    if not dtype.is_float or dtype.bits < 8:
        raise ArgumentError(
            "the dtype must be a float of at least 8 bits, such as bf16, f16 or f32, "
            f"not {dtype.name}"
        )
    return dtype
