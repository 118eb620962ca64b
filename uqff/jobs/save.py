"""`uqff.save` and `uqff.save_dcp`."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from uqff.errors import ArgumentError
from uqff.execution.destinations import destination, fill_all, named_view, staged
from uqff.formats.safetensors.dcp import make_sharding_metadata, name_rank_file
from uqff.formats.safetensors.writing import lay_out
from uqff.formats.shard_sizes import split_by_size
from uqff.quant.codec import Shape


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Write arrays, torch tensors and `Tensor`s to a .safetensors or .uqff file, all or nothing.

    Above `max_shard_size`, shards appear beside `path` instead. The files of an earlier save to `path` are replaced.
    """
    target = destination(path, metadata, max_shard_size)
    shapes: dict[str, Shape] = {}
    groups = []
    for name, value in tensors.items():
        view = named_view(value, name)
        groups.append(target.entries(name, view, shapes))
        shapes[name] = view.shape
    cut = split_by_size(groups, lambda group: sum(entry.nbytes for entry in group), target.limit)
    shards = [[entry for group in shard for entry in group] for shard in cut]
    shards[0] += target.opening_entries()
    files = [
        lay_out(name, target.order(shard), target.metadata(len(shards)), stamped=target.stamped)
        for name, shard in zip(target.names(len(shards)), shards, strict=True)
    ]
    total_size = sum(entry.nbytes for shard in shards for entry in shard)
    files += target.index([[entry.name for entry in shard] for shard in shards], total_size)
    with staged(target.path) as stage:
        stale = target.replaced(len(shards))
        stage.publish(fill_all(files, stage), stale)


def save_dcp(
    folder: str | os.PathLike[str], pieces: Mapping[str, tuple[Any, Sequence[int]]], *, rank: int
) -> None:
    """Write one rank's file of a distributed checkpoint. Ranks count from 0, and may write at the same time.

    `pieces` maps each tensor's name to this rank's part of it, and to that part's first index along each axis.
    """
    if operator.index(rank) < 0:
        raise ArgumentError(f"ranks count from 0, so there is no rank {rank}")
    arrays, corners = {}, {}
    for name, piece in pieces.items():
        if not isinstance(piece, tuple | list) or len(piece) != 2:
            raise TypeError(f"the piece of {name!r} must be a pair: an array and its offsets")
        view, corner = named_view(piece[0], name), list(map(operator.index, piece[1]))
        if len(corner) != len(view.shape) or min(corner, default=0) < 0:
            raise ArgumentError(
                f"{name!r} has {len(view.shape)} axes and needs an offset from 0 up for each, not {corner}"
            )
        if view.size:  # to torch's reader an empty piece can hide a real one at the same offsets
            arrays[name], corners[name] = piece[0], corner
    save(
        Path(folder, name_rank_file(operator.index(rank))),
        arrays,
        metadata=make_sharding_metadata(corners),
    )
