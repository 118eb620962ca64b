"""`uqff.save` and `uqff.save_dcp`, which write tensors that the caller has all at hand.

Every argument is checked and every file is planned before the first byte is written. For tensors
that arrive one at a time there is `uqff.Writer`.
"""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from uqff.core.plan import OutputFile
from uqff.errors import ArgumentError
from uqff.execution.arguments import make_named_view
from uqff.execution.destinations import Destination, make_destination
from uqff.execution.one_pass import open_empty_staging, stage_files
from uqff.formats.safetensors.dcp import make_sharding_metadata, name_rank_file
from uqff.formats.safetensors.writing import Entry, lay_out
from uqff.formats.shard_sizes import split_by_size
from uqff.quant.codec import Shape
from uqff.spelling import make_path


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Write tensors to a .safetensors or .uqff file, or to shards beside it.

    The files appear all together or not at all, and replace those of an earlier save to the same
    path. Missing folders are made.

    Args:
        path: The file to write. Its suffix, .safetensors or .uqff, chooses the format.
        tensors: Numpy arrays, torch tensors or `uqff.Tensor`s, by name. In a .uqff file each
            `KEY.weight` becomes a layer, and only those may be quantized.
        metadata: Strings to store in the header of each file.
        max_shard_size: The most that the tensors of one file may take, as bytes or as a text such
            as "5GB". Above it, shards appear in place of `path`. A tensor is never split. By
            default a .safetensors file has no limit, and a .uqff file has the format's usual
            shard size.

    Raises:
        ArgumentError: The suffix or the size is not understood, a name is reserved, or the file
            cannot hold one of the tensors.
        TypeError: A name or the metadata is not made of strings, or a value is no tensor.
        UqffError: A tensor breaks a rule or a limit of the format.
        OSError: Another writer holds the path, a file that is no part of an earlier save is in
            the way, or writing failed.
    """
    destination = make_destination(path, metadata, max_shard_size)
    shards = _split_into_shards(tensors, destination)
    files = _plan_files(shards, destination)
    with open_empty_staging(destination.path) as stage:
        stale = destination.find_replaced_files(len(shards))
        stage.publish(stage_files(files, stage), stale)


def _split_into_shards(tensors: Mapping[str, Any], destination: Destination) -> list[list[Entry]]:
    """Return the entries of each shard. The entries of one tensor stay together."""
    shapes: dict[str, Shape] = {}
    entries_by_tensor = []
    for name, value in tensors.items():
        view = make_named_view(value, name)
        entries_by_tensor.append(destination.make_entries(name, view, shapes))
        shapes[name] = view.shape
    groups = split_by_size(entries_by_tensor, _measure_entries, destination.max_shard_nbytes)
    shards = [[entry for entries in group for entry in entries] for group in groups]
    shards[0] += destination.make_opening_entries()
    return shards


def _plan_files(shards: list[list[Entry]], destination: Destination) -> list[OutputFile]:
    files = []
    for name, entries in zip(destination.name_shards(len(shards)), shards, strict=True):
        ordered = destination.order_entries(entries)
        metadata = destination.make_metadata(len(shards))
        files.append(lay_out(name, ordered, metadata, stamped=destination.stamped))
    entry_names = [[entry.name for entry in entries] for entries in shards]
    total_nbytes = sum(_measure_entries(entries) for entries in shards)
    return files + destination.plan_index(entry_names, total_nbytes)


def _measure_entries(entries: Sequence[Entry]) -> int:
    return sum(entry.nbytes for entry in entries)


def save_dcp(
    folder: str | os.PathLike[str], pieces: Mapping[str, tuple[Any, Sequence[int]]], *, rank: int
) -> None:
    """Write one rank's file of a PyTorch distributed checkpoint (DCP) in safetensors form.

    Each process of a training job calls this with its own pieces of the tensors. They may all do
    so at the same time, and `uqff.open` then puts the pieces together.

    Args:
        folder: The checkpoint's folder, which is the same for all ranks.
        pieces: For each tensor's name, a pair of this rank's piece and that piece's offsets. The
            offsets are its first index within the whole tensor, along each axis.
        rank: This process's number, counted from 0.

    Raises:
        ArgumentError: The rank is negative, or a piece lacks an offset from 0 up for each axis.
        TypeError: A piece is not a pair of a tensor and integers.
        UqffError: A piece breaks a limit of the format.
        OSError: Writing failed.
    """
    rank = operator.index(rank)
    if rank < 0:
        raise ArgumentError(f"ranks count from 0, so there is no rank {rank}")
    tensors = {}
    offsets_by_name = {}
    for name, piece in pieces.items():
        if not isinstance(piece, tuple | list) or len(piece) != 2:
            raise TypeError(f"the piece of {name!r} must be a pair: an array and its offsets")
        tensor, given_offsets = piece
        view = make_named_view(tensor, name)
        offsets = [operator.index(offset) for offset in given_offsets]
        if len(offsets) != len(view.shape) or any(offset < 0 for offset in offsets):
            raise ArgumentError(
                f"{name!r} has {len(view.shape)} axes and needs an offset from 0 up for each, "
                f"not {offsets}"
            )
        if view.size:  # In torch's reader an empty piece can hide a real one at the same offsets.
            tensors[name] = tensor
            offsets_by_name[name] = offsets
    path = make_path(folder) / name_rank_file(rank)
    save(path, tensors, metadata=make_sharding_metadata(offsets_by_name))
