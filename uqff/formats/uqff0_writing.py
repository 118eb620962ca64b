"""From views to the shards of a 0.x export, laid out byte for byte as the engine did."""

from collections.abc import Sequence

from uqff.core.model import Version
from uqff.core.plan import OutputFile, measure_piece
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.formats.shard_sizes import split_by_size
from uqff.formats.uqff1.writing import SHARD_NBYTES, LayerViews
from uqff.quant.dtypes import U8
from uqff.records.building import layer_pieces, lowest_version


def plan_record_files(
    stem: str,
    records: Sequence[LayerViews],
    version: Version | None = None,
    max_nbytes: int | None = None,
) -> list[OutputFile]:
    """All records get one version: the lowest that holds them, or `version` if that is higher."""
    version = max([version or (0, 0, 0), *(lowest_version(record.weight) for record in records)])
    entries = []
    for number, (weight, bias) in enumerate(records):
        pieces = layer_pieces(weight, bias, version)
        entries.append(Entry(str(number), U8, (sum(map(measure_piece, pieces)),), pieces))
    shards = split_by_size(entries, lambda entry: entry.nbytes, max_nbytes or SHARD_NBYTES)
    return [
        lay_out(f"{stem}-{number}.uqff", sort_like_safetensors(shard))
        for number, shard in enumerate(shards)
    ]
