"""From views to the files of a 1.2 export."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from uqff.core.plan import OutputFile
from uqff.core.view import View
from uqff.errors import locate_errors
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.formats.shard_sizes import split_by_size
from uqff.formats.uqff1.reading import FORMAT, NEWEST, SHARD_COUNT, VERSION_ENTRIES
from uqff.quant.dtypes import U8, U32, DType
from uqff.records.families import LAYOUTS, WEIGHT, arrays_of, check_bias, fields_of
from uqff.records.versions import format_version

RESIDUAL = "residual.safetensors"
SHARD_NBYTES = 10 << 30  # the engine's cap
VERSION_METADATA = {"uqff.version": format_version(NEWEST)}


class LayerViews(NamedTuple):
    weight: View
    bias: View | None = None


def _integer_entry(name: str, dtype: DType, value: Any) -> Entry:
    array = np.asarray(value, f"<u{dtype.word_nbytes}")
    return Entry(name, dtype, array.shape, [array.tobytes()])


def make_version_entries() -> list[Entry]:
    return [
        _integer_entry(name, U32, number)
        for name, number in zip(VERSION_ENTRIES, NEWEST, strict=True)
    ]


def make_layer_entries(key: str, weight: View, bias: View | None = None) -> list[Entry]:
    stem, family = f"{key}.weight", weight.codec.family
    fields = fields_of(weight)
    entries = [_integer_entry(f"{stem}.{FORMAT}", U8, family)]
    entries += [
        _integer_entry(f"{stem}.{name}", dtype, fields[name])
        for name, dtype in LAYOUTS[family].fields.items()
    ]
    for array, (dtype, shape, payload) in arrays_of(weight).items():
        entries.append(
            Entry(stem if array == WEIGHT else f"{stem}.{array}", dtype, shape, [payload])
        )
    if bias is not None:
        with locate_errors(bias.file, stem):
            check_bias(weight, bias.shape)
        entries.append(Entry.of_view(f"{key}.bias", bias))
    return entries


def sort_entries(entries: Iterable[Entry]) -> list[Entry]:
    # Wide elements come first, which aligns every payload. Small entries lie together, for readers far from the file.
    return sorted(
        entries, key=lambda entry: (-entry.dtype.word_nbytes, entry.nbytes <= 16, entry.name)
    )


def plan_shard_files(
    stem: str,
    layers: Mapping[str, LayerViews],
    metadata: Mapping[str, str],
    max_nbytes: int | None = None,
) -> list[OutputFile]:
    """Lay out a shard set. A layer's entries stay together, so that one worker can fill a shard on its own."""
    groups = [make_layer_entries(key, *layers[key]) for key in sorted(layers)]
    shards = split_by_size(
        groups, lambda group: sum(entry.nbytes for entry in group), max_nbytes or SHARD_NBYTES
    )
    shards[0].append(make_version_entries())
    metadata = {**metadata, **VERSION_METADATA, SHARD_COUNT: str(len(shards))}
    return [
        lay_out(
            f"{stem}-{number}.uqff",
            sort_entries(e for group in shard for e in group),
            metadata,
            stamped=True,
        )
        for number, shard in enumerate(shards)
    ]


def plan_residual_file(views: Mapping[str, View], metadata: Mapping[str, str]) -> OutputFile:
    entries = sort_like_safetensors(Entry.of_view(name, view) for name, view in views.items())
    return lay_out(RESIDUAL, entries, {**metadata, **VERSION_METADATA}, stamped=True)
