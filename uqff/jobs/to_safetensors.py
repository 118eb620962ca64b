"""`convert --to safetensors`: consolidate, reshard, merge, realign, cast and decode."""

import errno
import sys
from dataclasses import replace
from pathlib import Path

from uqff.core.model import Config, Model
from uqff.core.plan import OutputFile, Outputs
from uqff.core.recode import recode
from uqff.errors import ArgumentError
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.writing import Entry, drop_own_keys, lay_out, sort_like_safetensors
from uqff.formats.shard_sizes import make_natural_key, split_by_size
from uqff.formats.uqff1.folder import DISPLACING
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.jobs.convert import Conversion
from uqff.jobs.export import present_names, side_files
from uqff.jobs.restoring import whole_checkpoint
from uqff.jobs.sources import carried_metadata
from uqff.models.prequantized import without_quantization
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, DType

_USUAL_NAME = "model.safetensors"
_DTYPE_KEYS = ("dtype", "torch_dtype")


def _with_dtype(config: Config, name: str) -> Config:
    """Set the dtype wherever it is given, as in `text_config`."""
    return {
        key: _with_dtype(value, name)
        if isinstance(value, dict)
        else name
        if key in _DTYPE_KEYS
        else value
        for key, value in config.items()
    }


def _decoded_config(config: Config, dtype: DType) -> Config:
    config = {
        key: value
        for key, value in without_quantization(config).items()
        if not key.startswith("_mistralrs_")
    }
    if dtype.bits < 16:  # the key says what to compute in, and no model computes in 8-bit floats
        return config
    declared = {} if config.keys() & set(_DTYPE_KEYS) else dict.fromkeys(_DTYPE_KEYS)
    return _with_dtype(config | declared, dtype.array_name)


def _cast(conversion: Conversion, dtype: DType) -> Model:
    model = whole_checkpoint(conversion)
    views = {
        name: recode(view, Dense(dtype)) if view.dtype.is_float else view
        for name, view in model.views.items()
    }
    return replace(
        model,
        views=views,
        config=None if model.config is None else _decoded_config(model.config, dtype),
    )


def _index_metadata(model: Model) -> dict[str, object]:
    """huggingface_hub keeps a sharded model's metadata in its index."""
    index = next(filter(index_file.INDEX.fullmatch, model.folder.sources), None)
    # A distributed checkpoint opens an index only to learn which files are another model's.
    found = (
        {}
        if index is None or model.format == "dcp"
        else index_file.read_index(model.folder, index).metadata
    )
    return {key: value for key, value in found.items() if key != "total_size"}


def _check_output(output: Path, name: str, present: list[str]) -> None:
    if output.suffix.lower() in (".gguf", ".uqff"):
        raise ArgumentError(
            f"safetensors go into a folder or a .safetensors file, not {output.name}"
        )
    if RESIDUAL in present and DISPLACING.fullmatch(name):
        message = "it holds a UQFF export, and the engine would load these weights in its place; write elsewhere"
        raise FileExistsError(errno.EEXIST, message, str(output))


def plan(conversion: Conversion) -> Outputs:
    recipe, model = conversion.recipe, conversion.model
    name, present = recipe.file or _USUAL_NAME, present_names(recipe.folder)
    _check_output(recipe.output, name, present)
    casts = recipe.dtype is not None or model.format not in ("safetensors", "dcp")
    if recipe.fallback is not None or (recipe.original is not None and not casts):
        raise ArgumentError(
            "--fallback does not apply to safetensors, nor --original to tensors that are only copied"
        )
    if casts:
        model = _cast(conversion, recipe.dtype or BF16)
    indexed = _index_metadata(model)
    metadata = {"format": "pt", **drop_own_keys(indexed), **carried_metadata(model)}
    entries = [
        Entry.of_view(key, model.views[key]) for key in sorted(model.views, key=make_natural_key)
    ]
    groups = split_by_size(
        entries, lambda entry: entry.nbytes, recipe.max_shard_size or sys.maxsize
    )
    held = dict(zip(index_file.name_shards(name, len(groups)), groups, strict=True))
    files = [
        lay_out(shard, sort_like_safetensors(group), metadata, stamped=True)
        for shard, group in held.items()
    ]
    if recipe.file is None:
        files += side_files(model.config, model.assets())
    if len(groups) > 1:
        listing = {shard: [entry.name for entry in group] for shard, group in held.items()}
        # Only an index can hold what is no string. Counts, such as total_parameters, change when a tensor goes.
        rest = {
            key: value
            for key, value in indexed.items()
            if not isinstance(value, str) and not conversion.dropped
        }
        index = index_file.build_index(listing, sum(entry.nbytes for entry in entries), rest)
        files.append(OutputFile.of_bytes(index_file.name_index(name), index))
    return Outputs(
        files,
        sorted(set(index_file.find_earlier_save(name, present)) - {file.name for file in files}),
    )
