"""Laying out a folder of `model*.safetensors` with its side files, for transformers and for MLX."""

import errno
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from uqff.core.model import Model
from uqff.core.plan import OutputFile, Outputs
from uqff.errors import UqffError, warn_of_fault
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.writing import Entry, drop_own_keys, lay_out, sort_like_safetensors
from uqff.formats.shard_sizes import make_natural_key, split_by_size
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.sources.adapters import is_adapter
from uqff.storage.folder import LocalFolder
from uqff.targets.files import collect_metadata, list_present_files, plan_side_files
from uqff.targets.mistralrs.obstacles import list_displacing_files
from uqff.targets.replacing import find_stale_side_files
from uqff.targets.target import Request

_USUAL_NAME = "model.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_SHARD = re.compile(r"[0-9]-of-[0-9]+\.safetensors$")


def check_holds_no_export(request: Request) -> None:
    """Refuse to put weights beside a UQFF export, if mistral.rs would then load them."""
    is_export = RESIDUAL in list_present_files(_get_folder(request))
    if is_export and list_displacing_files([request.file or _USUAL_NAME]):
        message = (
            "it holds a UQFF export, and mistral.rs would load these weights in its place; "
            "write elsewhere"
        )
        raise FileExistsError(errno.EEXIST, message, str(request.output))


def plan_checkpoint(
    request: Request, model: Model, tensors: Mapping[str, Sequence[Entry]], format: str
) -> Outputs:
    """Lay out the shards, their index and the side files.

    Args:
        request: Says where the output goes, and how large a shard may be.
        model: Has the config, the side files and the metadata.
        tensors: The entries of each tensor, which stay together in one shard.
        format: The metadata's `format`, unless the model has its own.
    """
    name = request.file or _USUAL_NAME
    ordered = [tensors[key] for key in sorted(tensors, key=make_natural_key)]
    limit = request.max_shard_size or sys.maxsize
    groups = split_by_size(ordered, lambda entries: sum(entry.nbytes for entry in entries), limit)
    shards = {
        shard: [entry for entries in group for entry in entries]
        for shard, group in zip(index_file.name_shards(name, len(groups)), groups, strict=True)
    }

    index_metadata = _read_index_metadata(model)
    metadata = {"format": format} | drop_own_keys(index_metadata) | collect_metadata(request, model)
    weights = [
        lay_out(shard, sort_like_safetensors(entries), metadata, stamped=True)
        for shard, entries in shards.items()
    ]
    files = [*weights, *(plan_side_files(model) if request.file is None else [])]
    if len(shards) > 1:
        # Counts such as total_parameters are wrong once a tensor has been dropped.
        files.append(_plan_index(name, shards, {} if model.dropped else index_metadata))
    folder = _get_folder(request)
    earlier = _find_earlier_weights(folder, name)
    if request.file is None:
        earlier += find_stale_side_files(request, model, earlier)
        if _ADAPTER_CONFIG in list_present_files(folder) and not is_adapter(model):
            warn_of_fault(
                f"{folder} holds {_ADAPTER_CONFIG}, so transformers would load that "
                "adapter with these weights or in their place; move it elsewhere"
            )
    stale = sorted(set(earlier) - {file.name for file in files})
    return Outputs(files, stale, variants=[weights])


def _get_folder(request: Request) -> Path:
    return request.output.parent if request.file else request.output


def _find_earlier_weights(folder: Path, name: str) -> list[str]:
    """List the files of an earlier save, with those shards that other tools name otherwise."""
    present = list_present_files(folder)
    earlier = index_file.find_earlier_save(name, present)
    index = index_file.name_index(name)
    if index in earlier:
        with suppress(UqffError), closing(LocalFolder(str(folder))) as opened:
            listed = index_file.read_index(opened, index).shards
            earlier += [shard for shard in listed if shard in present and _SHARD.search(shard)]
    return earlier


def _plan_index(
    name: str, shards: dict[str, list[Entry]], metadata: dict[str, object]
) -> OutputFile:
    listing = {shard: [entry.name for entry in group] for shard, group in shards.items()}
    total_size = sum(entry.nbytes for group in shards.values() for entry in group)
    # Strings have gone into the shards' own metadata. Only an index can hold other values.
    others = {key: value for key, value in metadata.items() if not isinstance(value, str)}
    content = index_file.build_index(listing, total_size, others)
    return OutputFile.of_bytes(index_file.name_index(name), content)


def _read_index_metadata(model: Model) -> dict[str, object]:
    """huggingface_hub keeps a sharded model's metadata in its index."""
    index = next(filter(index_file.INDEX.fullmatch, model.folder.sources), None)
    # A distributed checkpoint opens an index only to learn which files are another model's.
    if index is None or model.format == "dcp":
        return {}
    metadata = index_file.read_index(model.folder, index).metadata
    return {key: value for key, value in metadata.items() if key != "total_size"}
