"""Dividing a model into shards of a limited size, in the same way for every format."""

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from uqff import limits
from uqff.errors import ArgumentError

T = TypeVar("T")

# The bytes in each unit. "k" and "kb" are 1000 and "kib" is 1024, and so on up to "tib".
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"\s*(?P<number>[0-9]+\.?[0-9]*|\.[0-9]+)\s*(?P<unit>[kmgt]i?b|[kmgtb]?)\s*")


def parse_size(size: int | str) -> int:
    """Return the bytes in a size such as 1000, "5GB" (powers of 1000) or "512MiB" (of 1024).

    Raises:
        ArgumentError: It is not a size, or is less than one byte.
    """
    from decimal import Decimal

    # A number goes through its text too, which lets numpy's integers pass as plain ones.
    match = _SIZE.fullmatch(str(size).lower())
    nbytes = int(Decimal(match["number"]) * _UNITS[match["unit"]]) if match else 0
    if nbytes < 1:
        raise ArgumentError(
            f"{size!r} is no size; give bytes, or a number with a unit, such as 5GB or 512MiB"
        )
    return nbytes


def split_by_size(items: Iterable[T], nbytes: Callable[[T], int], limit: int) -> list[list[T]]:
    """Divide items into shards of at most `limit` bytes each, keeping their order.

    An item above the limit gets a shard of its own. Without any items there is one empty shard.
    """
    shards: list[list[T]] = [[]]
    shard_nbytes = 0
    for item in items:
        item_nbytes = nbytes(item)
        if shards[-1] and shard_nbytes + item_nbytes > limit:
            shards.append([])
            shard_nbytes = 0
        shards[-1].append(item)
        shard_nbytes += item_nbytes
    limits.SHARD_COUNT.check(len(shards))
    return shards


def make_natural_key(name: str) -> list[str]:
    """Return a sort key that puts block 2 before block 10, so that a shard holds neighbours."""
    return [run.zfill(20) for run in re.split(r"([0-9]+)", name)]
