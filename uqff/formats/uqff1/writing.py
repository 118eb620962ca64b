"""Planning the shards and the residual of a UQFF 1.2 export. `reading` explains the entries."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from uqff.core.plan import OutputFile
from uqff.core.view import View
from uqff.errors import locate_errors
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.formats.shard_sizes import split_by_size
from uqff.formats.uqff1.reading import (
    FORMAT,
    NEWEST,
    SHARD_COUNT,
    SMALL_ENTRY_NBYTES,
    VERSION_ENTRIES,
)
from uqff.quant.dtypes import U8, U32, DType
from uqff.records.families import LAYOUTS, WEIGHT, check_bias, list_arrays, list_fields
from uqff.records.versions import format_version

RESIDUAL = "residual.safetensors"
SHARD_NBYTES = 10 << 30  # the size at which mistral.rs starts a new shard
VERSION_METADATA = {"uqff.version": format_version(NEWEST)}


class LayerViews(NamedTuple):
    """The tensors of one layer that is to be written."""

    weight: View
    bias: View | None = None


def _make_field_entry(name: str, dtype: DType, value: Any) -> Entry:
    array = np.asarray(value, f"<u{dtype.word_nbytes}")
    return Entry(name, dtype, array.shape, [array.tobytes()])


def make_version_entries() -> list[Entry]:
    """Make the three entries that state the version of the format."""
    return [
        _make_field_entry(name, U32, number)
        for name, number in zip(VERSION_ENTRIES, NEWEST, strict=True)
    ]


def make_layer_entries(key: str, weight: View, bias: View | None = None) -> list[Entry]:
    """Make all the entries of one layer: its family, its fields, its arrays and its bias."""
    weight_name = f"{key}.weight"
    family = weight.codec.family
    fields = list_fields(weight)
    entries = [_make_field_entry(f"{weight_name}.{FORMAT}", U8, family)]
    for field, dtype in LAYOUTS[family].fields.items():
        entries.append(_make_field_entry(f"{weight_name}.{field}", dtype, fields[field]))
    for array_name, array in list_arrays(weight).items():
        name = weight_name if array_name == WEIGHT else f"{weight_name}.{array_name}"
        entries.append(Entry(name, array.dtype, array.shape, [array.payload]))
    if bias is not None:
        with locate_errors(bias.file, weight_name):
            check_bias(weight, bias.shape)
        entries.append(Entry.of_view(f"{key}.bias", bias))
    return entries


def sort_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Put the entries of a shard into the order of their payloads.

    The widest elements come first, which aligns every payload. Within one width the small entries
    lie together, so that a reader over a network gets them in few requests.
    """

    def make_key(entry: Entry) -> tuple[int, bool, str]:
        is_small = entry.nbytes <= SMALL_ENTRY_NBYTES
        return -entry.dtype.word_nbytes, is_small, entry.name

    return sorted(entries, key=make_key)


def _sum_nbytes(entries: Iterable[Entry]) -> int:
    return sum(entry.nbytes for entry in entries)


def plan_shard_files(
    stem: str,
    layers: Mapping[str, LayerViews],
    metadata: Mapping[str, str],
    max_nbytes: int | None = None,
    first_metadata: Mapping[str, str] | None = None,
) -> list[OutputFile]:
    """Plan the files `<stem>-0.uqff`, `<stem>-1.uqff` and so on.

    The entries of a layer stay in one shard, so that a worker can fill that shard on its own.
    Every shard gets `metadata`, and the first also `first_metadata`.
    """
    entries_by_layer = [make_layer_entries(key, *layers[key]) for key in sorted(layers)]
    shards = split_by_size(entries_by_layer, _sum_nbytes, max_nbytes or SHARD_NBYTES)
    shards[0].append(make_version_entries())
    metadata = {**metadata, **VERSION_METADATA, SHARD_COUNT: str(len(shards))}
    files = []
    for number, shard in enumerate(shards):
        entries = sort_entries(itertools.chain.from_iterable(shard))
        own_metadata = {**metadata, **(first_metadata or {})} if number == 0 else metadata
        files.append(lay_out(f"{stem}-{number}.uqff", entries, own_metadata, stamped=True))
    return files


def plan_residual_file(views: Mapping[str, View], metadata: Mapping[str, str]) -> OutputFile:
    """Plan the file for the dense tensors that belong to no layer."""
    entries = sort_like_safetensors(Entry.of_view(name, view) for name, view in views.items())
    return lay_out(RESIDUAL, entries, {**metadata, **VERSION_METADATA}, stamped=True)
