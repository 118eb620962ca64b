"""`uqff.edit`, which changes the metadata of a file, or a model's chat template.

In a .safetensors or .uqff file, a new header that fits in the old one's place is written over it,
however large the file is. One that does not fit makes the file be copied, with room to spare for
later edits. Either way the payloads stay as they are, and an interrupted edit loses nothing.
"""

import contextlib
import errno
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from uqff import limits
from uqff.core.plan import OutputFile, PartOf
from uqff.errors import ArgumentError, locate_errors
from uqff.execution.fill import fill
from uqff.execution.source_watch import SourceWatch
from uqff.execution.workers import Progress, choose_thread_count
from uqff.formats.gguf.identity import is_gguf
from uqff.formats.safetensors.patching import find_torn_header, patch_header
from uqff.formats.safetensors.reading import FRAME_NBYTES, parse_header, read_container
from uqff.formats.safetensors.writing import SPARE_NBYTES, encode_header, frame_header
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.jobs.edit_template import read_template, replace_template
from uqff.jobs.keys import Keys, check_values_are_text, collect_changes
from uqff.jobs.reprs import format_briefly
from uqff.jobs.summary import abridge
from uqff.opening.models import open_model
from uqff.opening.siblings import resolve_sharded_name
from uqff.quant.dense import DATA
from uqff.quant.dtypes import U8
from uqff.records.families import Slot
from uqff.spelling import expand_home
from uqff.storage import disk, system_calls
from uqff.storage.buffers import padded
from uqff.storage.folder import LocalFolder
from uqff.storage.source import FileSource, Source, Span
from uqff.storage.staging import Staging

_PAYLOAD_ALIGNMENT = 64

# Where the Hub's client keeps a file, and where other stores do that name files by their hashes.
_CACHE_BLOB = re.compile(r"/(\w+--[^/]+/blobs/[^/]+|blobs/(\w+/)?(sha256-)?[0-9a-f]{40,64})$")


@dataclass(frozen=True, slots=True)
class EditResult:
    """What `edit` did.

    Attributes:
        file: The path that was given.
        changed: Whether the metadata now differs from what it was.
        in_place: False if the file was rewritten, as its header had no room or it had hard links.
            A GGUF's header never has room.
        spare_nbytes: The room that the header has left for later edits.
        metadata: All of the file's metadata after the edit, or the first shard's. A GGUF's long
            lists are given by their length.
    """

    file: str
    changed: bool
    in_place: bool
    spare_nbytes: int
    metadata: dict[str, Any]

    __repr__ = format_briefly


def edit(
    path: str | os.PathLike[str],
    *,
    set: Keys = (),
    unset: Iterable[str] = (),
    chat_template: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> EditResult:
    """Change the metadata of one .safetensors, .uqff or .gguf file, or a model's chat template.

    The header is overwritten in place if it has room. Otherwise the whole file is rewritten. If
    an earlier edit was interrupted while it wrote the header, the old header is put back first.

    Args:
        path: The file. Each shard of a model has metadata of its own. The name under which a
            model was saved in shards stands for all of them, which are edited one by one. Any part
            of a split GGUF stands for the first. For a chat template alone it may be a folder.
        set: The keys to add or change, as a mapping or as texts of the form "KEY=VALUE". In a
            GGUF a value gets the type that llama.cpp expects, or the one before it, as in "u32:7".
        unset: The keys to remove. One that is not there is ignored.
        chat_template: A file of Jinja that becomes the model's default chat template.
        progress: Is told the bytes done and the bytes in all, if the file has to be rewritten.

    Returns:
        The new metadata, whether it has changed, and whether it was written in place.

    Raises:
        ArgumentError: A text has no "=", a key is both set and unset, a key describes the file,
            as those under "uqff." do, a value does not fit its type, or the template is broken.
        TypeError: A key is no string, or a value is none outside a GGUF.
        UqffError: The file is damaged, or the header would be too large.
        OSError: The path is no file or leads into the Hub's cache, another job is writing it,
            or writing failed.
    """
    changes = collect_changes(set, unset)
    template = None if chat_template is None else read_template(chat_template)
    paths = _list_files(path)
    if template is not None and not changes and os.path.isdir(expand_home(path)):
        paths = [_find_first_file(expand_home(path))]
    if _holds_gguf(paths[0]):
        return _edit_gguf(path, paths[0], changes, template, progress)

    check_values_are_text(changes)
    if template is not None and not changes:
        with open_model(paths[0]) as model:
            metadata = dict(model.files[0].metadata)
        has_changed = replace_template(expand_home(paths[0]), template)
        return EditResult(str(path), has_changed, True, 0, metadata)
    files = [_resolve_file(shard) for shard in paths]
    has_new_template = template is not None and replace_template(expand_home(paths[0]), template)
    results = [
        _edit_file(shard, file, changes, progress) for shard, file in zip(paths, files, strict=True)
    ]
    return EditResult(
        file=str(path),
        changed=has_new_template or any(result.changed for result in results),
        in_place=all(result.in_place for result in results),
        spare_nbytes=min(result.spare_nbytes for result in results),
        metadata=results[0].metadata,
    )


def _find_first_file(folder: str) -> str:
    """Return a file of a folder's model. UQFF's variants share their side files, so any will do."""
    shards = sorted(Path(folder).glob("*.uqff"))
    with open_model(shards[0] if shards else folder) as model:
        return model.files[0].path


def _holds_gguf(path: str | os.PathLike[str]) -> bool:
    with contextlib.closing(FileSource(str(_resolve_file(path)), mapped=False)) as source:
        return is_gguf(source)


def _edit_gguf(
    given: str | os.PathLike[str],
    part: str | os.PathLike[str],
    changes: Mapping[str, Any],
    template: str | None,
    progress: Progress | None,
) -> EditResult:
    # GGUF's tables take long to import.
    from uqff.gguf_mapping.tokenizer import TEMPLATE_KEY
    from uqff.jobs.edit_gguf import edit_gguf, warn_of_obstacles

    if template is not None:
        if TEMPLATE_KEY in changes:
            raise ArgumentError(
                f"the chat template is given twice: as a file and as {TEMPLATE_KEY}"
            )
        changes = {**changes, TEMPLATE_KEY: f"str:{template}"}
    with open_model(part) as model:
        first_part = model.files[0].path
    copy = partial(_copy_payloads, progress=progress)
    metadata, changed = edit_gguf(_resolve_file(first_part), changes, copy)
    warn_of_obstacles(Path(first_part))
    shown = {key: abridge(value) for key, value in metadata.items()}
    return EditResult(str(given), changed, not changed, 0, shown)


def _edit_file(
    path: str | os.PathLike[str],
    file: Path,
    changes: Mapping[str, str | None],
    progress: Progress | None,
) -> EditResult:
    """Edit the one `file` that the caller's `path` leads to."""
    with (
        locate_errors(str(path)),
        Staging(file.parent, file.name) as stage,
        contextlib.ExitStack() as stack,
    ):
        # The staging folder may hold the only copy of a header that an earlier edit has torn. It
        # must stay until that header is back.
        stage.keep = stage.has_work
        fd = os.open(file, os.O_RDWR | disk.BINARY)
        stack.callback(os.close, fd)
        _restore_torn_header(fd, file)
        stage.adopt(None)
        stage.keep = False

        source = stack.enter_context(contextlib.closing(FileSource(str(file), mapped=False)))
        payload_offset = read_container(source).payload_offset
        old_front = source.read(0, payload_offset)  # The length field, the header and its padding.
        old_header = old_front[FRAME_NBYTES:].tobytes().decode()
        header, metadata, changed = _edit_header(old_header, changes)

        # A hard link may be a cache's or a backup's copy, which writing in place would change too.
        is_shared = changed and os.fstat(fd).st_nlink > 1
        in_place = FRAME_NBYTES + len(header) <= payload_offset and not is_shared
        if not in_place:
            staged_path = stage.path / f"{stage.run_id}.part"
            payload_offset = _copy_file(source, payload_offset, header, staged_path, progress)
            stack.close()  # Windows replaces no file that is open.
            stage.publish({staged_path.name: file.name})
        elif changed:
            patch_header(fd, old_front, frame_header(header, payload_offset), stage)
        spare_nbytes = payload_offset - FRAME_NBYTES - len(header)
        return EditResult(str(path), changed, in_place, spare_nbytes, metadata)


def _list_files(path: str | os.PathLike[str]) -> list[str | os.PathLike[str]]:
    """Return the shards of a model that was saved under this name, or else just the path."""
    disk.check_path(path)
    substitute = resolve_sharded_name(path)
    if substitute is path:
        return [path]
    with open_model(substitute) as model:
        return [file.path for file in model.files if file.name != RESIDUAL]


def _resolve_file(path: str | os.PathLike[str]) -> Path:
    """Check that a file exists, and follow links, so that a link stays a link after a rewrite."""
    path = expand_home(path)
    if os.path.isdir(path):
        message = "each file has metadata of its own; name one in this folder"
        raise IsADirectoryError(errno.EISDIR, message, str(path))
    if not os.path.exists(path):  # Taking the lock would make the folders of a mistyped path.
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    file = Path(path).resolve()
    if _CACHE_BLOB.search(file.as_posix()):
        message = (
            "it belongs to a download cache, which knows it by its hash and shares it among "
            "revisions; edit a copy, as `cp -L` makes one"
        )
        raise PermissionError(errno.EPERM, message, str(path))
    return file


def _restore_torn_header(fd: int, file: Path) -> None:
    with contextlib.closing(LocalFolder(str(file.parent), mapped=False)) as folder:
        old_front = find_torn_header(folder, file.name)
        if old_front is not None:
            disk.write_at(fd, old_front, 0)
            system_calls.sync(fd)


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


def _copy_file(
    source: Source, old_payload_offset: int, header: bytes, target: Path, progress: Progress | None
) -> int:
    """Copy a file with a new header, and return where its payloads start in the copy."""
    # The spare room must not take the header past the limit, even after it is rounded up.
    room_below_limit = limits.HEADER_NBYTES.maximum - _PAYLOAD_ALIGNMENT - len(header)
    spare_nbytes = max(0, min(SPARE_NBYTES, room_below_limit))
    payload_offset = padded(FRAME_NBYTES + len(header) + spare_nbytes, _PAYLOAD_ALIGNMENT)
    front = frame_header(header, payload_offset)

    payloads = Span(source, old_payload_offset, source.size - old_payload_offset)
    _copy_payloads(front, payloads, target, progress)
    return payload_offset


def _copy_payloads(front: bytes, payloads: Span, target: Path, progress: Progress | None) -> None:
    """Write a header, and all payloads after it, as if they were one tensor of bytes."""
    output = OutputFile(target.name, len(front), header=lambda _: front)
    output.append(PartOf(Slot(U8, (payloads.nbytes,), payloads).view(), DATA))

    def report(done_nbytes: int) -> None:
        if progress:
            progress(done_nbytes, output.nbytes)

    watch = SourceWatch([payloads.source])
    fill(output, target, threads=choose_thread_count(None), report=report)
    watch.check()
