"""The formats that a generated model can be written in, each as a function that plans its files."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from uqff.core.arrange import Rows
from uqff.core.model import Model
from uqff.core.plan import OutputFile, Outputs
from uqff.core.view import View
from uqff.formats.safetensors.dcp import make_sharding_metadata, name_rank_file
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.jobs.assignment import Assignment, KeepTypes, OneType
from uqff.jobs.pipeline import plan_job
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.quant.floats import divide_up
from uqff.targets.files import plan_side_files
from uqff.targets.registry import make_target
from uqff.targets.target import Request

_DCP_RANKS = 2


class LayoutOptions(NamedTuple):
    """What the caller has chosen, beside the format."""

    output: Path
    file: str | None  # the output's name if it is a GGUF file, and not a folder
    codec: Codec
    max_shard_size: int | None
    force: bool


def _plan_safetensors(model: Model, options: LayoutOptions) -> Outputs:
    entries = [Entry.of_view(name, view) for name, view in model.views.items()]
    weights = lay_out("model.safetensors", sort_like_safetensors(entries), {"format": "pt"})
    return Outputs([weights, *plan_side_files(model)])


def _plan_sharded(model: Model, options: LayoutOptions) -> Outputs:
    """Plan shards of at most half the model by default, so that there are several."""
    half_nbytes = sum(view.nbytes for view in model.views.values()) // 2
    options = options._replace(max_shard_size=options.max_shard_size or half_nbytes)
    return _plan_as_job(model, options, "safetensors", KeepTypes())


def _plan_dcp(model: Model, options: LayoutOptions) -> Outputs:
    """Plan the files of two ranks, as `save_dcp` writes them."""
    rank_files = [_plan_rank_file(model, rank) for rank in range(_DCP_RANKS)]
    return Outputs([*rank_files, *plan_side_files(model)])


def _plan_uqff0(model: Model, options: LayoutOptions) -> Outputs:
    """Give every record the same type, the head's too, as old releases of mistral.rs did."""
    return _plan_as_job(model, options, "uqff-0", OneType(options.codec, promotes=False))


def _plan_uqff(model: Model, options: LayoutOptions) -> Outputs:
    return _plan_as_job(model, options, "uqff", _assign_type(options.codec))


def _plan_gguf(model: Model, options: LayoutOptions) -> Outputs:
    """Give the file one name whatever its type is, so that a test can find it."""
    options = options._replace(file=options.file or "model.gguf")
    return _plan_as_job(model, options, "gguf", _assign_type(options.codec))


def _assign_type(codec: Codec) -> Assignment:
    return KeepTypes() if isinstance(codec, Dense) else OneType(codec)


LAYOUTS: dict[str, Callable[[Model, LayoutOptions], Outputs]] = {
    "safetensors": _plan_safetensors,
    "sharded": _plan_sharded,
    "dcp": _plan_dcp,
    "uqff-0": _plan_uqff0,
    "uqff": _plan_uqff,
    "gguf": _plan_gguf,
}


def _plan_as_job(model: Model, options: LayoutOptions, to: str, assignment: Assignment) -> Outputs:
    """Hand the model to the jobs' own pipeline, so that a fixture is what a job would write."""
    types = (assignment.default,) if isinstance(assignment, OneType) else ()
    request = Request(
        options.output, options.file, options.max_shard_size, types, force=options.force
    )
    return plan_job(model, make_target(to, request), [assignment]).outputs


def _plan_rank_file(model: Model, rank: int) -> OutputFile:
    """Plan one rank's share of each tensor, which is divided along its first axis as FSDP does."""
    entries, corners = [], {}
    for name, view in model.views.items():
        rows_per_rank = divide_up(view.shape[0], _DCP_RANKS)
        start = rank * rows_per_rank
        stop = min(start + rows_per_rank, view.shape[0])
        if start < stop:
            entries.append(Entry.of_view(name, _take_rows(view, start, stop)))
            corners[name] = [start] + [0] * (len(view.shape) - 1)
    metadata = make_sharding_metadata(corners)
    return lay_out(name_rank_file(rank), sort_like_safetensors(entries), metadata)


def _take_rows(view: View, start: int, stop: int) -> View:
    shape = (stop - start, *view.shape[1:])
    row_size = view.size // view.shape[0]
    return Rows(view, shape, row_size, lambda rows: rows + start)
