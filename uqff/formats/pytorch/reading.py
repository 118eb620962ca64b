"""Reading one file that `torch.save` wrote. It is checked before any tensor is handed out."""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from uqff import limits
from uqff.core.view import View
from uqff.errors import (
    Findings,
    InvalidError,
    MalformedError,
    UnsupportedError,
    locate_errors,
    quote,
)
from uqff.formats.impostors import HEAD_NBYTES, diagnose_impostor
from uqff.formats.pytorch.archive import PICKLE, STORAGES, Archive
from uqff.formats.pytorch.identity import is_zip
from uqff.formats.pytorch.pickles import parse_pickle
from uqff.formats.pytorch.state_dict import StateDict, find_state_dict
from uqff.formats.pytorch.strides import make_view
from uqff.quant.floats import divide_up
from uqff.storage.source import Source, Span

_BYTE_ORDER = "byteorder"
_MOST_LISTED = 8  # of the skipped objects, in a message
_MIN_COUNTED_NBYTES = 256 << 10  # A smaller file may expand as far as one of this size.


class Storage(NamedTuple):
    """A member of the archive that holds the values of one or more tensors."""

    tensor: str  # one of them
    span: Span
    crc32: int  # It is 0 if torch was told to compute none.


@dataclass(frozen=True, slots=True)
class PytorchFile:
    """One checkpoint file whose pickle has been read and checked."""

    views: Mapping[str, View]
    skipped: Mapping[str, str]  # what else the pickle holds, with the reason why it is left out
    storages: tuple[Storage, ...]


def _is_big_endian(archive: Archive) -> bool:
    if _BYTE_ORDER not in archive.members:  # Before 2.1 torch wrote none, and now assumes this.
        return False
    span = archive.locate(_BYTE_ORDER)
    order = span._replace(nbytes=min(span.nbytes, HEAD_NBYTES)).read_bytes()
    if order not in (b"little", b"big"):
        raise MalformedError("pytorch-archive", f"its byte order is {quote(order)}")
    return order == b"big"


def _read_state_dict(archive: Archive, findings: Findings) -> StateDict:
    span = archive.locate(PICKLE)
    limits.HEADER_NBYTES.check(span.nbytes)
    content = span.read_bytes()
    if archive.members[PICKLE].CRC not in (0, zlib.crc32(content)):
        message = f"{PICKLE} differs from its checksum, so it was damaged or edited"
        file = span.source.name
        findings.tolerate(InvalidError("pytorch-checksum", message, file=file, offset=span.offset))
    return find_state_dict(parse_pickle(content, span.offset))


def _locate_storages(archive: Archive, found: StateDict) -> dict[str, Storage]:
    """Find the storages that the tensors use, by their keys."""
    users = {tensor.storage_key: name for name, tensor in reversed(found.tensors.items())}
    archive.prefetch(STORAGES + key for key in users)
    storages = {
        key: Storage(name, archive.locate(STORAGES + key), archive.members[STORAGES + key].CRC)
        for key, name in users.items()
    }
    if sum(storage.span.nbytes for storage in storages.values()) > archive.source.size:
        raise MalformedError("pytorch-archive", "its storages are larger than the file")
    return storages


def _list_skipped(skipped: Mapping[str, str]) -> str:
    names_by_reason = defaultdict(list)
    for name, reason in islice(skipped.items(), _MOST_LISTED):
        names_by_reason[reason].append(quote(name))
    listed = [f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items()]
    if len(skipped) > _MOST_LISTED:
        listed.append(f"and {len(skipped) - _MOST_LISTED:,} more")
    return ", ".join(listed)


def read_pytorch_file(source: Source, findings: Findings) -> PytorchFile:
    """Read a checkpoint's directory and pickle, and warn of what is skipped in it.

    Raises:
        UqffError: The file is damaged, is of another format, or holds only what is never read.
    """
    with locate_errors(source.name):
        if not is_zip(source):
            head = source.read_bytes(0, min(source.size, HEAD_NBYTES))
            error = MalformedError("file-is-model", "it is not a PyTorch checkpoint")
            raise diagnose_impostor(head, source.name) or error
        archive = Archive(source)
        found = _read_state_dict(archive, findings)
        if found.skipped and not found.tensors:
            message = (
                f"it holds no tensor that can be read without running its code, only "
                f"{_list_skipped(found.skipped)}; save a model's state_dict(), and not the model"
            )
            raise UnsupportedError("format-known", message)

        big_endian = _is_big_endian(archive)
        storages = _locate_storages(archive, found)
        views = {
            name: make_view(name, tensor, storages[tensor.storage_key].span, big_endian=big_endian)
            for name, tensor in found.tensors.items()
        }
        nbytes = sum(view.nbytes for view in views.values())
        limits.PICKLE_EXPANSION.check(divide_up(nbytes, max(source.size, _MIN_COUNTED_NBYTES)))

    if found.skipped:
        message = f"these are skipped: {_list_skipped(found.skipped)}"
        findings.warn("pytorch-skipped", message, file=source.name)
    return PytorchFile(views, found.skipped, tuple(storages.values()))


def list_checksums(source: Source) -> dict[Storage, str]:
    """Return the storages of a file that has been opened before, each with its CRC-32 in hex."""
    storages = read_pytorch_file(source, Findings(collect=True)).storages
    return {storage: f"{storage.crc32:08x}" for storage in storages if storage.crc32}
