"""Reading the small files that lie beside the weights."""

from uqff import limits
from uqff.storage.source import Source


def read_side_file(source: Source) -> bytes:
    limits.JSON_NBYTES.check(source.size, file=source.name)
    return source.read_bytes(0, source.size)
