"""Faults that any file can have, or that lie in its values."""

from uqff.core.view import Stored
from uqff.quant.codec import MAIN
from uqff.testing.faults.fault import (
    ALL_FORMATS,
    Change,
    Edit,
    FaultTable,
    NoPlaceError,
    Victim,
)

TABLE = FaultTable()

_NAN_BYTE = b"\xff"  # in either byte order, a float of 16 bits or more is NaN if all bits are set
_WEB_PAGE = b"<!DOCTYPE html>\n<html><body><h1>401 Unauthorized</h1></body></html>\n"


def _cut(victim: Victim, size: int) -> Change:
    return victim.edit(Edit(size, victim.source.size - size))


def _replace_content(victim: Victim, content: bytes) -> Change:
    return victim.edit(Edit(0, victim.source.size, content))


@TABLE.add("truncated", "data-in-bounds", ALL_FORMATS)
def _cut_last_payload(victim: Victim) -> Change:
    """The file ends in the middle of its last tensor."""
    if not (tensors := victim.list_tensors()):
        raise NoPlaceError("a tensor")
    payload = tensors[-1].main
    return _cut(victim, payload.offset + payload.nbytes // 2)


@TABLE.add("truncated-header", "header-in-bounds", ALL_FORMATS)
def _cut_header(victim: Victim) -> Change:
    """The file ends in the middle of its header."""
    return _cut(victim, victim.header_nbytes // 2)


@TABLE.add("empty-file", "file-is-model", ALL_FORMATS)
def _empty(victim: Victim) -> Change:
    """The file has no bytes."""
    return _cut(victim, 0)


@TABLE.add("lfs-pointer", "file-is-model", ALL_FORMATS)
def _leave_lfs_pointer(victim: Victim) -> Change:
    """The file is a Git LFS pointer, as after a clone without LFS."""
    lines = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{'0' * 64}"]
    return _replace_content(victim, "\n".join([*lines, f"size {victim.source.size}\n"]).encode())


@TABLE.add("web-page", "file-is-model", ALL_FORMATS)
def _leave_web_page(victim: Victim) -> Change:
    """The file is the error page of a failed download."""
    return _replace_content(victim, _WEB_PAGE)


def _find_first_float(view: Stored) -> tuple[int, int] | None:
    """Return the offset and size of a float that a tensor's values depend on, if it has one."""
    layout = view.codec.scale_layout
    if layout is not None and layout.in_blocks:
        offset, dtype = layout.in_blocks[0]
        return view.spans[MAIN].offset + offset, dtype.word_nbytes
    for name, part in view.parts.items():
        if part.dtype.is_float and part.dtype.bits >= 16:
            return view.spans[name].offset, part.dtype.word_nbytes
    return None


@TABLE.add("nan-value", "values-finite", ALL_FORMATS)
def _write_nan(victim: Victim) -> Change:
    """One value of a tensor is NaN, or one scale if it is quantized."""
    for view in sorted(victim.list_tensors(), key=lambda view: len(view.shape) < 2):
        if (place := _find_first_float(view)) is not None:
            offset, nbytes = place
            return victim.overwrite(offset, _NAN_BYTE * nbytes)
    raise NoPlaceError("a tensor with float values or scales")


@TABLE.add("blank-matrix", "matrix-not-blank", [name for name in ALL_FORMATS if name != "dcp"])
def _blank_matrix(victim: Victim) -> Change:
    """The smallest matrix is all zeros, as after a download with a hole."""
    matrices = [
        view
        for view in victim.list_tensors()
        if len(view.shape) == 2 and view.dtype.is_float and view.codec.scale_layout is not None
    ]
    if not matrices:
        raise NoPlaceError("a matrix of floats")
    view = min(matrices, key=lambda view: view.nbytes)
    # GGUF has all the parts of a tensor in one payload.
    nbytes = view.nbytes if victim.format == "gguf" else view.main.nbytes
    return victim.overwrite(view.main.offset, bytes(nbytes))
