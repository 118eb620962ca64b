"""Budgets, which limit the size of a variant: how they are spelled, and what they bound."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from uqff.errors import ArgumentError, quote
from uqff.formats.shard_sizes import parse_size
from uqff.jobs.summary import VariantSummary

_UNITS = {
    "TB": 10**12,
    "TiB": 1 << 40,
    "GB": 10**9,
    "GiB": 1 << 30,
    "MB": 10**6,
    "MiB": 1 << 20,
    "kB": 10**3,
    "KiB": 1 << 10,
}
_BITS = re.compile(r"\s*(?P<number>[0-9]{1,9}(\.[0-9]{0,20})?)\s*(bpw|bits?)?\s*", re.I)


class Budget(ABC):
    """A limit on the size of one variant."""

    @property
    @abstractmethod
    def name(self) -> str:
        """What the variant is called, such as "8GB" or "4.5bpw"."""

    @abstractmethod
    def find_limit(self, variant: VariantSummary) -> int:
        """Return how many bytes any variant of the same model may have."""

    @abstractmethod
    def count_nbytes(self, variant: VariantSummary) -> int:
        """Return those bytes of a variant that count toward the limit."""

    @abstractmethod
    def describe_least(self, smallest: VariantSummary) -> str:
        """Return the least budget of this kind that a variant meets, as the user would give it."""


@dataclass(frozen=True)
class SizeBudget(Budget):
    """Bounds the files that hold a variant's weights, with their headers."""

    nbytes: int

    @property
    def name(self) -> str:
        """The shortest spelling with at most three decimals that means exactly this size."""
        spellings = [
            f"{self.nbytes / unit_nbytes:.3f}".rstrip("0").rstrip(".") + unit
            for unit, unit_nbytes in _UNITS.items()
            if 1 <= self.nbytes // unit_nbytes < 10_000
        ]
        exact = [text for text in spellings if parse_size(text) == self.nbytes]
        return min(exact, key=len, default=f"{self.nbytes}bytes")

    def find_limit(self, variant: VariantSummary) -> int:
        return self.nbytes

    def count_nbytes(self, variant: VariantSummary) -> int:
        return variant.nbytes

    def describe_least(self, smallest: VariantSummary) -> str:
        nbytes = smallest.nbytes
        step = 10 ** max(0, len(str(nbytes)) - 3)
        rounded_up = SizeBudget(nbytes + -nbytes % step)
        return f"{nbytes} bytes, which fits --size {rounded_up.name.removesuffix('bytes')}"


@dataclass(frozen=True)
class BitsBudget(Budget):
    """Bounds the bits for each weight, which as in every summary leave out the headers."""

    bits: Decimal

    @property
    def name(self) -> str:
        return f"{self.bits.normalize():f}bpw"

    def find_limit(self, variant: VariantSummary) -> int:
        return math.floor(Fraction(self.bits) * variant.parameters / 8)

    def count_nbytes(self, variant: VariantSummary) -> int:
        return sum(type.nbytes for type in variant.types)

    def describe_least(self, smallest: VariantSummary) -> str:
        hundredths = math.ceil(Fraction(800 * self.count_nbytes(smallest), smallest.parameters))
        return f"{hundredths / 100:.2f} bits a weight"


def parse_size_budget(text: str) -> Budget:
    """Read a size such as "8GB" or "7.5GiB", or raise `ArgumentError`."""
    return SizeBudget(parse_size(text))


def parse_bits_budget(text: str) -> Budget:
    """Read a number of bits such as "4.5", or raise `ArgumentError`."""
    match = _BITS.fullmatch(text)
    if match is None or not Decimal(match["number"]):
        raise ArgumentError(f"{quote(text)} is no number of bits for each weight, such as 4.5")
    return BitsBudget(Decimal(match["number"]).normalize())
