"""Cutting a model into shards by size."""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import TypeVar

from uqff import limits
from uqff.errors import ArgumentError

T = TypeVar("T")

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([kmgt]i?b|[kmgtb]?)\s*")


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from a text such as "5GB" (powers of 1000) or "512MiB" (of 1024)."""
    match = _SIZE.fullmatch(str(size).lower())  # numpy's integers print as plain ones do
    nbytes = int(Decimal(match[1]) * _UNITS[match[2]]) if match else 0
    if nbytes < 1:
        raise ArgumentError(
            f"{size!r} is no size; give bytes, or a number with a unit, such as 5GB or 512MiB"
        )
    return nbytes


def split_by_size(items: Iterable[T], nbytes: Callable[[T], int], limit: int) -> list[list[T]]:
    """Fill shards in order. An exact fit stays, an oversize item is alone, and there is always one shard."""
    shards: list[list[T]] = [[]]
    used = 0
    for item in items:
        if shards[-1] and used + nbytes(item) > limit:
            shards.append([])
            used = 0
        shards[-1].append(item)
        used += nbytes(item)
    limits.SHARD_COUNT.check(len(shards))
    return shards


def make_natural_key(name: str) -> list[str]:
    """Sorts block 2 before block 10, so that a shard holds neighbouring blocks."""
    return [part.zfill(20) for part in re.split(r"([0-9]+)", name)]
