"""The lines that sum up the variants of a job or of a folder."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from uqff.cli.output import print_table
from uqff.spelling import format_size

if TYPE_CHECKING:
    from uqff.jobs.summary import VariantSummary

_MOST_TYPES = 3
_LEAST_SHARE = 0.01


def print_variants(variants: Iterable["VariantSummary"]) -> None:
    """Print one line for each variant, with its size, its bits a weight and its main types."""
    rows = [
        [variant.name, format_size(variant.nbytes), _format_bits(variant), _format_types(variant)]
        for variant in variants
    ]
    print_table(None, rows, "<>><")


def _format_bits(variant: "VariantSummary") -> str:
    bits = variant.bits_per_weight
    return "" if bits is None else f"{bits:.2f} bits a weight"


def _format_types(variant: "VariantSummary") -> str:
    """Name the types that hold the most weights, as in "71% q4k, 29% q6k"."""
    shares = [(type.parameters / max(variant.parameters, 1), type.name) for type in variant.types]
    largest = sorted(shares, reverse=True)[:_MOST_TYPES]
    return ", ".join(f"{share:.0%} {name}" for share, name in largest if share >= _LEAST_SHARE)
