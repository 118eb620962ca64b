"""`uqff.edit`, which changes the metadata of a .safetensors or .uqff file.

A new header that fits in the old one's place is written over it, however large the file is. One
that does not fit makes the file be copied, with room to spare for later edits. Either way the
payloads stay as they are, and an interrupted edit loses nothing.
"""

import contextlib
import errno
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from uqff import limits
from uqff.core.plan import OutputFile, PartOf
from uqff.errors import ArgumentError, UnsupportedError, locate_errors
from uqff.execution.arguments import check_metadata, check_text
from uqff.execution.fill import fill
from uqff.execution.recipe import name_staged_file
from uqff.execution.workers import Progress, choose_thread_count
from uqff.formats.gguf.identity import is_gguf
from uqff.formats.safetensors.patching import find_torn_header, patch_header
from uqff.formats.safetensors.reading import FRAME_NBYTES, parse_header, read_container
from uqff.formats.safetensors.writing import SPARE_NBYTES, encode_header, frame_header
from uqff.quant.dense import DATA
from uqff.quant.dtypes import U8
from uqff.records.families import Slot
from uqff.spelling import expand_home
from uqff.storage import disk
from uqff.storage.buffers import padded
from uqff.storage.folder import LocalFolder
from uqff.storage.source import FileSource, Source, Span
from uqff.storage.staging import Staging

_PAYLOAD_ALIGNMENT = 64


@dataclass(frozen=True, slots=True)
class EditResult:
    """What `edit` did.

    Attributes:
        file: The path that was given.
        changed: Whether the metadata now differs from what it was.
        in_place: False if the header had no room, so that the file was rewritten.
        spare_nbytes: The room that the header has left for later edits.
        metadata: All of the file's metadata after the edit.
    """

    file: str
    changed: bool
    in_place: bool
    spare_nbytes: int
    metadata: dict[str, str]


def edit(
    path: str | os.PathLike[str],
    *,
    set: Mapping[str, str] | Iterable[str] = (),
    unset: Iterable[str] = (),
    progress: Progress | None = None,
) -> EditResult:
    """Change the metadata of one .safetensors or .uqff file.

    The header is overwritten in place if it has room. Otherwise the whole file is rewritten. If
    an earlier edit was interrupted while it wrote the header, the old header is put back first.

    Args:
        path: The file. Each shard of a model has metadata of its own.
        set: The keys to add or change, as a mapping or as texts of the form "KEY=VALUE".
        unset: The keys to remove. One that is not there is ignored.
        progress: Is told the bytes done and the bytes in all, if the file has to be rewritten.

    Returns:
        The new metadata, whether it has changed, and whether it was written in place.

    Raises:
        ArgumentError: A text has no "=", a key is both set and unset, or a key starts with
            "uqff.", which marks those that describe the file.
        TypeError: A key or value is no string.
        UqffError: The file is damaged or is a GGUF file, or the header would be too large.
        OSError: The path is no file, another job is writing it, or writing failed.
    """
    changes = _collect_changes(set, unset)
    file = _resolve_file(path)
    with contextlib.ExitStack() as stack, locate_errors(str(path)):
        stage = stack.enter_context(Staging(file.parent, file.name))
        # The staging folder may hold the only copy of a header that an earlier edit has torn. It
        # must stay until that header is back.
        stage.keep = stage.has_work
        fd = os.open(file, os.O_RDWR | disk.BINARY)
        stack.callback(os.close, fd)
        _restore_torn_header(fd, file)
        stage.adopt(None)
        stage.keep = False

        source = stack.enter_context(contextlib.closing(FileSource(str(file), mapped=False)))
        if is_gguf(source):
            message = "it is a GGUF file; only safetensors and UQFF files can be edited"
            raise UnsupportedError("format-known", message)
        payload_offset = read_container(source).payload_offset
        old_front = source.read(0, payload_offset)  # The length field, the header and its padding.
        old_header = old_front[FRAME_NBYTES:].tobytes().decode()
        header, metadata, changed = _edit_header(old_header, changes)

        in_place = FRAME_NBYTES + len(header) <= payload_offset
        if not in_place:
            payload_offset = _rewrite_file(source, payload_offset, header, file, stage, progress)
        elif changed:
            patch_header(fd, old_front, frame_header(header, payload_offset), stage)
        spare_nbytes = payload_offset - FRAME_NBYTES - len(header)
        return EditResult(str(path), changed, in_place, spare_nbytes, metadata)


def _collect_changes(
    to_set: Mapping[str, str] | Iterable[str], to_unset: Iterable[str]
) -> dict[str, str | None]:
    """Check the caller's changes, and return each key's new value, or None to remove the key."""
    if not isinstance(to_set, Mapping):
        to_set = dict(_parse_setting(text) for text in _wrap_lone_text(to_set))
    changes: dict[str, str | None] = dict(check_metadata(to_set) or {})
    for key in _wrap_lone_text(to_unset):
        check_text(key, f"the metadata key {key!r}")
        if changes.get(key) is not None:
            raise ArgumentError(f"the key {key!r} cannot be both set and unset")
        changes[key] = None
    for key in changes:
        if key.startswith("uqff."):
            raise ArgumentError(
                f"{key!r} cannot be edited: uqff.* keys describe the file, "
                "and are computed when it is written"
            )
    return changes


def _wrap_lone_text(texts: Iterable[str]) -> Iterable[str]:
    """Take one string for a list of one, and not for a list of its characters."""
    return [texts] if isinstance(texts, str) else texts


def _parse_setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentError(f"a setting is KEY=VALUE, not {text!r}")
    return key, value


def _resolve_file(path: str | os.PathLike[str]) -> Path:
    """Check that a file exists, and follow links, so that a link stays a link after a rewrite."""
    disk.check_path(path)
    path = expand_home(path)
    if os.path.isdir(path):
        message = "each file has metadata of its own; name one in this folder"
        raise IsADirectoryError(errno.EISDIR, message, str(path))
    os.stat(path)  # Raise now, or taking the lock would make the folders of a mistyped path.
    return Path(path).resolve()


def _restore_torn_header(fd: int, file: Path) -> None:
    with contextlib.closing(LocalFolder(str(file.parent), mapped=False)) as folder:
        old_front = find_torn_header(folder, file.name)
        if old_front is not None:
            disk.write_at(fd, old_front, 0)
            os.fsync(fd)


def _edit_header(
    old_header: str, changes: Mapping[str, str | None]
) -> tuple[bytes, dict[str, str], bool]:
    """Return the new header without padding, its metadata, and whether that has changed."""
    # The entries are taken as plain JSON, which keeps any fields that we do not know.
    entries, old_metadata = parse_header(old_header)
    old_metadata = old_metadata or {}
    merged = {**old_metadata, **changes}
    metadata = {key: value for key, value in merged.items() if value is not None}
    if metadata == old_metadata:
        return old_header.rstrip().encode(), metadata, False
    return encode_header(entries, metadata or None), metadata, True


def _rewrite_file(
    source: Source,
    old_payload_offset: int,
    header: bytes,
    file: Path,
    stage: Staging,
    progress: Progress | None,
) -> int:
    """Replace a file by a copy with a larger header, and return where its payloads now start."""
    # The spare room must not take the header past the limit, even after it is rounded up.
    room_below_limit = limits.HEADER_NBYTES.maximum - _PAYLOAD_ALIGNMENT - len(header)
    spare_nbytes = max(0, min(SPARE_NBYTES, room_below_limit))
    payload_offset = padded(FRAME_NBYTES + len(header) + spare_nbytes, _PAYLOAD_ALIGNMENT)
    front = frame_header(header, payload_offset)

    # All payloads are copied together, as if they were one tensor of bytes.
    payloads = Span(source, old_payload_offset, source.size - old_payload_offset)
    output = OutputFile(file.name, payload_offset, header=lambda _: front)
    output.append(PartOf(Slot(U8, (payloads.nbytes,), payloads).view(), DATA))

    def report(done_nbytes: int) -> None:
        if progress:
            progress(done_nbytes, output.nbytes)

    staged_path = stage.path / name_staged_file(output)
    fill(output, staged_path, threads=choose_thread_count(None), report=report)
    source.check_unchanged()
    stage.publish({staged_path.name: file.name})
    return payload_offset
