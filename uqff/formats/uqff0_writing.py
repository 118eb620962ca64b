"""Planning the shards of UQFF 0.x, laid out byte for byte as mistral.rs wrote them."""

from collections.abc import Sequence

from uqff.core.model import Version
from uqff.core.plan import OutputFile, measure_piece
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.formats.shard_sizes import split_by_size
from uqff.formats.uqff1.writing import SHARD_NBYTES, LayerViews
from uqff.quant.dtypes import U8
from uqff.records.building import build_layer_record, find_lowest_version


def plan_record_files(
    stem: str,
    records: Sequence[LayerViews],
    version: Version | None = None,
    max_nbytes: int | None = None,
) -> list[OutputFile]:
    """Plan the files `<stem>-0.uqff`, `<stem>-1.uqff` and so on, with the records in this order.

    All records get one version: the lowest that holds them all, or `version` if that is higher.
    """
    needed_versions = [find_lowest_version(record.weight) for record in records]
    version = max([version or (0, 0, 0), *needed_versions])
    entries = []
    for number, (weight, bias) in enumerate(records):
        pieces = build_layer_record(weight, bias, version)
        record_nbytes = sum(map(measure_piece, pieces))
        entries.append(Entry(str(number), U8, (record_nbytes,), pieces))
    shards = split_by_size(entries, lambda entry: entry.nbytes, max_nbytes or SHARD_NBYTES)
    return [
        lay_out(f"{stem}-{number}.uqff", sort_like_safetensors(shard))
        for number, shard in enumerate(shards)
    ]
