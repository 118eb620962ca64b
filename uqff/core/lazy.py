"""A mapping whose values are made when first asked for, so that opening costs little for each tensor."""

from collections.abc import Callable, Iterator, Mapping
from typing import Generic, TypeVar

R = TypeVar("R")
T = TypeVar("T")


class Lazy(Mapping[str, T], Generic[R, T]):
    """Has the keys of `rows`, in its order or sorted. A key always gives the same object."""

    def __init__(
        self, rows: Mapping[str, R], make: Callable[[str, R], T], *, sort: bool = False
    ) -> None:
        self._rows, self._make, self._sort = rows, make, sort
        self._made: dict[str, T] = {}

    def __getitem__(self, key: str) -> T:
        if key in self._made:
            return self._made[key]
        return self._made.setdefault(key, self._make(key, self._rows[key]))

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._rows) if self._sort else self._rows)

    def __len__(self) -> int:
        return len(self._rows)
