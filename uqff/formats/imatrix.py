"""Importance matrices: llama.cpp's two forms and the engine's own, told apart by their content."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import construct as cs
import numpy as np

from uqff import limits
from uqff.core.view import View
from uqff.errors import InvalidError, MalformedError, locate_errors, quote
from uqff.formats.gguf.reading import read_gguf
from uqff.formats.gguf.schemas import MAGIC
from uqff.formats.impostors import diagnose_impostor
from uqff.quant.codec import Importance
from uqff.quant.dtypes import F32
from uqff.storage.source import Source, Span

Entries: TypeAlias = dict[str, Callable[[], Importance]]
"""By the name that the file gives. Weights are read when asked for: those of a large model's experts take gigabytes."""

# Both binary forms are a count of entries, and for each a name with its length, a head, and `length` F32 values.
_LEGACY = cs.Int32ul, cs.Struct("calls" / cs.Int32ul, "length" / cs.Int32ul)
_CIMATRIX = cs.Int64ul, cs.Struct("length" / cs.Int64ul)
_SUMS, _COUNTS = ".in_sum2", ".counts"


def _divided(span: Span, calls: int) -> Importance:
    with np.errstate(all="ignore"):
        means: Importance = span.source.read(span.offset, span.nbytes).view("<f4") / np.float32(
            calls or 1
        )
    return means


def _binary(
    source: Source, integer: Any, head: Any
) -> Iterator[tuple[str, Callable[[], Importance]]]:
    position = 0

    def take(nbytes: int) -> Span:
        nonlocal position
        if (position := position + nbytes) > source.size:
            message = f"it is no importance matrix, or is cut short: it has {source.size:,} bytes of {position:,}"
            raise MalformedError("imatrix-complete", f"{message} or more")
        return Span(source, position - nbytes, nbytes)

    def parse(schema: Any) -> Any:
        return schema.parse(take(schema.sizeof()).read_bytes())

    for _ in range(
        parse(integer)
    ):  # each entry takes bytes, so a false count ends at the end of the file
        name = take(parse(integer))
        limits.NAME_LENGTH.check(name.nbytes)
        fields = parse(head)
        values = take(4 * fields.length)
        if not name.nbytes or not values.nbytes:
            raise MalformedError(
                "imatrix-complete", "it is no importance matrix: an entry has no name or no values"
            )
        yield (
            name.read_bytes().decode(errors="replace"),
            functools.partial(_divided, values, fields.get("calls", 1)),
        )


def _mean(sums: View, counts: View) -> Importance:
    """An expert that no token reached gets zeros, and with them is quantized as if there were no matrix."""
    total, count = (
        view.read_values(0, view.size, F32).view("<f4").reshape(counts.size, -1)
        for view in (sums, counts)
    )
    with np.errstate(all="ignore"):
        return np.where(count == 0, 0, total / count).astype(np.float32).reshape(-1)


def _gguf(source: Source) -> Iterator[tuple[str, Callable[[], Importance]]]:
    file = read_gguf(source)
    if (kind := file.metadata.get("general.type")) != "imatrix":
        raise InvalidError(
            "imatrix-entries", f"it is no importance matrix: its general.type is {quote(kind)}"
        )
    for name in dict.fromkeys(
        key.rpartition(".")[0] for key in file.views if key.endswith((_SUMS, _COUNTS))
    ):
        sums, counts = file.views.get(name + _SUMS), file.views.get(name + _COUNTS)
        if (
            sums is None
            or counts is None
            or not sums.shape
            or not sums.size
            or counts.size * sums.shape[-1] != sums.size
        ):
            raise InvalidError(
                "imatrix-entries",
                f"it needs {_SUMS} and {_COUNTS}, with a count a row",
                tensor=name,
            )
        yield name, functools.partial(_mean, sums, counts)


def read_imatrix(source: Source) -> Entries:
    start = source.read_bytes(0, min(source.size, 64))
    # Where the engine's form has the upper half of its count, the legacy form has the length of a name.
    form = _CIMATRIX if start[4:8] == bytes(4) else _LEGACY
    entries: Entries = {}
    try:
        with locate_errors(source.name):
            for name, read in _gguf(source) if start.startswith(MAGIC) else _binary(source, *form):
                if name in entries:
                    raise InvalidError("names-unique", "it has more than one entry", tensor=name)
                entries[name] = read
                limits.TENSOR_COUNT.check(len(entries))
            if not entries:
                raise MalformedError(
                    "imatrix-complete", "it is no importance matrix, or one without entries"
                )
    except MalformedError as error:
        raise diagnose_impostor(start, source.name) or error from None
    return entries
