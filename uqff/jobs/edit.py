"""`uqff.edit`."""

import contextlib
import errno
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from uqff import limits
from uqff.core.plan import OutputFile, PartOf
from uqff.errors import ArgumentError, UnsupportedError, locate_errors
from uqff.execution.destinations import check_text, checked_metadata
from uqff.execution.fill import fill
from uqff.execution.recipe import name_staged_file
from uqff.execution.workers import Progress, choose_thread_count
from uqff.formats.gguf.header import is_gguf
from uqff.formats.safetensors.patching import find_torn_header, patch_header
from uqff.formats.safetensors.reading import FRAME_NBYTES, parse_header, read_container
from uqff.formats.safetensors.writing import SPARE_NBYTES, encode_header, frame_header
from uqff.quant.dense import DATA
from uqff.quant.dtypes import U8
from uqff.records.families import Slot
from uqff.storage import disk
from uqff.storage.buffers import padded
from uqff.storage.folder import LocalFolder
from uqff.storage.source import Source, Span
from uqff.storage.staging import Staging


@dataclass(frozen=True, slots=True)
class EditResult:
    file: str
    changed: bool
    in_place: bool  # False if the header had no room, and the file was rewritten
    spare_nbytes: int  # the room that the header has left
    metadata: dict[str, str]


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentError(f"a setting is KEY=VALUE, not {text!r}")
    return key, value


def _changes(
    given: Mapping[str, str] | Iterable[str], unset: Iterable[str]
) -> dict[str, str | None]:
    if not isinstance(given, Mapping):
        given = dict(map(_pair, [given] if isinstance(given, str) else given))
    changes: dict[str, str | None] = {**(checked_metadata(given) or {})}
    for key in [unset] if isinstance(unset, str) else unset:
        check_text(key, f"the metadata key {key!r}")
        if changes.setdefault(key, None) is not None:
            raise ArgumentError(f"the key {key!r} cannot be both set and unset")
    if own := next((key for key in changes if key.startswith("uqff.")), None):
        raise ArgumentError(
            f"{own!r} cannot be edited: uqff.* keys describe the file, and are computed when it is written"
        )
    return changes


def _rewrite(
    source: Source, start: int, header: bytes, file: Path, stage: Staging, progress: Progress | None
) -> int:
    """Copy the payloads behind a larger header, and return where they now start."""
    length = min(len(header) + SPARE_NBYTES, max(len(header), limits.HEADER_NBYTES.maximum - 64))
    moved = padded(FRAME_NBYTES + length, 64)
    front, nbytes = frame_header(header, moved), source.size - start
    output = OutputFile(file.name, moved, header=lambda _: front)
    output.append(PartOf(Slot(U8, (nbytes,), Span(source, start, nbytes)).view(), DATA))
    report = progress or (lambda *_: None)
    path = stage.path / name_staged_file(output)
    fill(
        output,
        path,
        threads=choose_thread_count(None),
        report=lambda done: report(done, output.nbytes),
    )
    source.check_unchanged()
    stage.publish({path.name: file.name})
    return moved


def _mend(fd: int, file: Path) -> None:
    with contextlib.closing(LocalFolder(str(file.parent), mapped=False)) as folder:
        if (old := find_torn_header(folder, file.name)) is not None:
            disk.write_at(fd, old, 0)
            os.fsync(fd)


def edit(
    path: str | os.PathLike[str],
    *,
    set: Mapping[str, str] | Iterable[str] = (),
    unset: Iterable[str] = (),
    progress: Progress | None = None,
) -> EditResult:
    """Change the metadata of one .safetensors or .uqff file: in place if its header has room, else by rewriting it.

    `set` maps keys to values, or lists "KEY=VALUE" texts. `progress` is told the bytes done and in all of a rewrite.
    """
    changes = _changes(set, unset)
    if os.path.isdir(path):
        raise IsADirectoryError(
            errno.EISDIR, "each file has metadata of its own; name one in this folder", str(path)
        )
    os.stat(path)  # or taking the lock would make the folders of a mistyped path
    file = Path(path).resolve()  # a link stays a link, whether or not its target is rewritten
    with contextlib.ExitStack() as stack, locate_errors(str(path)):
        stage = stack.enter_context(Staging(file.parent, file.name))
        stage.keep = stage.has_work
        fd = os.open(file, os.O_RDWR | disk.BINARY)
        stack.callback(os.close, fd)
        _mend(fd, file)
        stage.keep = stage.adopt(None)
        source = stack.enter_context(
            contextlib.closing(LocalFolder(str(file.parent), mapped=False))
        ).open(file.name)
        if is_gguf(source):
            raise UnsupportedError(
                "format-known", "it is a GGUF file; only safetensors and UQFF files can be edited"
            )
        start = read_container(source).payload_offset
        old = source.read(0, start)
        text = old[FRAME_NBYTES:].tobytes().decode()
        index, before = parse_header(text)  # as JSON, which keeps any fields that we do not know
        metadata = {
            key: value for key, value in {**(before or {}), **changes}.items() if value is not None
        }
        changed = metadata != (before or {})
        header = encode_header(index, metadata or None) if changed else text.rstrip().encode()
        in_place = FRAME_NBYTES + len(header) <= start
        if not in_place:
            start = _rewrite(source, start, header, file, stage, progress)
        elif changed:
            patch_header(fd, old, frame_header(header, start), stage)
        return EditResult(
            str(path), changed, in_place, start - FRAME_NBYTES - len(header), metadata
        )
