"""Importance matrices, which say how much each input column of a layer matters.

There are three forms, and the content tells them apart: llama.cpp's GGUF form, its legacy binary
form, and the binary `.cimatrix` of mistral.rs. All three give the same result: for each entry, a
function that reads the mean square of the activations in each column. We write the first.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import construct as cs
import numpy as np
from numpy.typing import NDArray

from uqff import limits
from uqff.core.view import ArrayView, View
from uqff.errors import InvalidError, MalformedError, quote
from uqff.formats.gguf.identity import MAGIC, is_gguf
from uqff.formats.gguf.reading import MAX_NAME_NBYTES, read_gguf
from uqff.formats.gguf.schemas import Metadata
from uqff.formats.impostors import HEAD_NBYTES
from uqff.formats.side_files import explain_failure
from uqff.quant.codec import Importance
from uqff.quant.dtypes import F32
from uqff.storage.source import Source, Span

_Reader: TypeAlias = Callable[[], Importance]

Entries: TypeAlias = dict[str, _Reader]
"""A reader for each entry, by its name in the file.

Values are read only when they are asked for, since those of a large model's experts take gigabytes.
"""


class _BinaryForm(NamedTuple):
    """The schemas of a binary form.

    The file starts with the number of entries. Each entry is the length of its name, the name, the
    `fields`, and then as many F32 values as the field `length` says.
    """

    integer: Any  # for the number of entries and the length of a name
    fields: Any


_LEGACY = _BinaryForm(cs.Int32ul, cs.Struct("calls" / cs.Int32ul, "length" / cs.Int32ul))
_CIMATRIX = _BinaryForm(cs.Int64ul, cs.Struct("length" / cs.Int64ul))

# The legacy form may end in this.
_TRAILER = cs.Struct("chunks" / cs.Int32ul, "dataset" / cs.Prefixed(cs.Int32ul, cs.GreedyBytes))

# In the GGUF form an entry is two tensors, whose names end in these.
_SUMS = ".in_sum2"
_COUNTS = ".counts"
# llama.cpp refuses a file with a long tensor name. So such an entry is stored under a short name
# with this prefix, and the key of that name holds the long one.
_ALIAS = "uqff.entry."


class Activations(NamedTuple):
    """An entry of the GGUF form. Both arrays have a row for each expert, or else only one."""

    sums: NDArray[np.float32]  # of the squares in each column
    counts: NDArray[np.float32]  # of tokens, in a single column


@dataclass(frozen=True, slots=True)
class _BinaryReader:
    """Reads the means of one entry of a binary form."""

    sums: Span
    calls: int

    def __call__(self) -> Importance:
        sums = self.sums.source.read(self.sums.offset, self.sums.nbytes).view("<f4")
        with np.errstate(all="ignore"):
            means: Importance = sums / np.float32(self.calls or 1)
        return means


def _list_binary_entries(source: Source, form: _BinaryForm) -> Iterator[tuple[str, _Reader]]:
    position = 0

    def take(nbytes: int) -> Span:
        nonlocal position
        start = position
        position += nbytes
        if position > source.size:
            message = (
                "it is no importance matrix, or is cut short: "
                f"it has {source.size:,} bytes of {position:,} or more"
            )
            raise MalformedError("imatrix-complete", message)
        return Span(source, start, nbytes)

    def parse(schema: Any) -> Any:
        return schema.parse(take(schema.sizeof()).read_bytes())

    # Every entry takes some bytes, so the end of the file stops a count that is false.
    entry_count = parse(form.integer)
    for _ in range(entry_count):
        name = take(parse(form.integer))
        limits.NAME_LENGTH.check(name.nbytes)
        fields = parse(form.fields)
        values = take(F32.nbytes(fields.length))
        if not name.nbytes or not values.nbytes:
            message = "it is no importance matrix: an entry has no name or no values"
            raise MalformedError("imatrix-complete", message)
        reader = _BinaryReader(values, fields.get("calls", 1))
        yield name.read_bytes().decode(errors="replace"), reader


def _read_gguf_means(sums: View, counts: View) -> Importance:
    """Divide each row of sums by its count of tokens. There is one row for each expert.

    An expert that no token reached gets zeros, and is then quantized as if there were no matrix.
    """

    def read_rows(view: View) -> Any:
        return view.read_values(0, view.size, F32).view("<f4").reshape(counts.size, -1)

    sum_rows, count_rows = read_rows(sums), read_rows(counts)
    with np.errstate(all="ignore"):
        means = np.where(count_rows == 0, 0, sum_rows / count_rows)
        return means.astype(np.float32).reshape(-1)


def _has_count_for_each_row(sums: View, counts: View) -> bool:
    if not sums.shape or not sums.size:
        return False
    return counts.size * sums.shape[-1] == sums.size


def _list_gguf_entries(source: Source) -> Iterator[tuple[str, _Reader]]:
    file = read_gguf(source)
    file_type = file.metadata.get("general.type")
    if file_type != "imatrix":
        message = f"it is no importance matrix: its general.type is {quote(file_type)}"
        raise InvalidError("imatrix-entries", message)
    names = [
        tensor.rpartition(".")[0] for tensor in file.views if tensor.endswith((_SUMS, _COUNTS))
    ]
    for name in dict.fromkeys(names):
        sums, counts = file.views.get(name + _SUMS), file.views.get(name + _COUNTS)
        if sums is None or counts is None or not _has_count_for_each_row(sums, counts):
            message = f"it needs {_SUMS} and {_COUNTS}, with a count a row"
            raise InvalidError("imatrix-entries", message, tensor=name)
        if name.startswith(_ALIAS):
            name = str(file.metadata.get(name, name))
        yield name, functools.partial(_read_gguf_means, sums, counts)


def _list_entries(source: Source, head: bytes) -> Iterator[tuple[str, _Reader]]:
    if head.startswith(MAGIC):
        return _list_gguf_entries(source)
    # In a .cimatrix these bytes are the upper half of the count of entries, and so are zero.
    # In the legacy form they are the length of the first name, which is not.
    form = _CIMATRIX if head[4:8] == bytes(4) else _LEGACY
    return _list_binary_entries(source, form)


def read_imatrix(source: Source) -> Entries:
    """List the entries of an importance matrix in any of the three forms."""
    head = source.read_bytes(0, min(source.size, HEAD_NBYTES))
    entries: Entries = {}
    with explain_failure(head, source.name):
        for name, reader in _list_entries(source, head):
            if name in entries:
                raise InvalidError("names-unique", "it has more than one entry", tensor=name)
            entries[name] = reader
            limits.TENSOR_COUNT.check(len(entries))
        if not entries:
            message = "it is no importance matrix, or one without entries"
            raise MalformedError("imatrix-complete", message)
    return entries


def lay_out_imatrix(
    entries: Mapping[str, Activations], datasets: Sequence[str], chunk_count: int, chunk_size: int
) -> tuple[Metadata, dict[str, View]]:
    """Return the keys and the tensors of the GGUF form. A *chunk* is a window of tokens."""
    metadata = Metadata()
    metadata.put("general.type", "str", "imatrix")
    metadata.put_array("imatrix.datasets", "str", datasets)
    metadata.put("imatrix.chunk_count", "u32", chunk_count)
    metadata.put("imatrix.chunk_size", "u32", chunk_size)
    views: dict[str, View] = {}
    for index, (name, entry) in enumerate(entries.items()):
        if len((name + _SUMS).encode()) > MAX_NAME_NBYTES:
            metadata.put(f"{_ALIAS}{index}", "str", name)
            name = f"{_ALIAS}{index}"
        views[name + _SUMS], views[name + _COUNTS] = map(ArrayView, entry)
    return metadata, views


def label_imatrix(source: Source) -> dict[str, str]:
    """Return the keys by which a GGUF says that this importance matrix has guided it.

    Files are named without their folders, which are nobody else's business.
    """
    entries = read_imatrix(source)
    labels = {"file": source.name, "entries_count": len(entries), **_read_origin(source, entries)}
    return {
        f"quantize.imatrix.{key}": re.split(r"[/\\]", str(value))[-1]
        .encode(errors="replace")
        .decode()
        for key, value in labels.items()
        if value
    }


def _read_origin(source: Source, entries: Entries) -> dict[str, Any]:
    """Return the text that a matrix was measured on, and how many chunks of it, if it says so."""
    if is_gguf(source):
        metadata = read_gguf(source).metadata
        datasets = metadata.get("imatrix.datasets")
        dataset = datasets[0] if isinstance(datasets, list) and datasets else None
        return {"dataset": dataset, "chunks_count": metadata.get("imatrix.chunk_count")}
    last = next(reversed(entries.values()))
    assert isinstance(last, _BinaryReader)
    start = last.sums.offset + last.sums.nbytes
    try:
        trailer = _TRAILER.parse(source.read_bytes(start, min(source.size - start, 4096)))
    except cs.ConstructError:
        return {}
    return {"dataset": trailer.dataset.decode(errors="replace"), "chunks_count": trailer.chunks}
