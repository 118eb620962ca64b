"""A mapping that makes its values when they are first asked for.

A checkpoint may have a hundred thousand tensors, of which a caller wants one. With this mapping,
opening it need not build an object for each of them.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

Row = TypeVar("Row")
Value = TypeVar("Value")


class Lazy(Mapping[str, Value], Generic[Row, Value]):
    """A read-only mapping that makes a value when it is looked up.

    Args:
        rows: The keys, each with the raw material of its value.
        make: A function that makes a value from a key and its row.
        sort: Whether to list the keys in sorted order, and not in the order of `rows`.
        keep: Whether to keep the values, so that a key always gives the same object, also across
            threads. Those that are cheap to make, and compare equal anyway, need not be kept.
    """

    def __init__(
        self,
        rows: Mapping[str, Row],
        make: Callable[[str, Row], Value],
        *,
        sort: bool = False,
        keep: bool = True,
    ) -> None:
        self._rows = rows
        self._make = make
        self._sort = sort
        self._keep = keep
        self._made: dict[str, Value] = {}

    def __getitem__(self, key: str) -> Value:
        if key in self._made:
            return self._made[key]
        value = self._make(key, self._rows[key])
        # If two threads make the value at once, `setdefault` gives both of them the first one.
        return self._made.setdefault(key, value) if self._keep else value

    def peek(self, key: str) -> Value:
        """Look a value up without keeping it, for a caller that needs no particular object."""
        return self._made[key] if key in self._made else self._make(key, self._rows[key])

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._rows) if self._sort else self._rows)

    def __len__(self) -> int:
        return len(self._rows)
