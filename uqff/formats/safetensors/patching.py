"""Overwriting a header in place, safely.

No disk does that atomically. An interrupted write leaves a *torn* header, partly old and partly
new, which may still be valid JSON with a letter of some name doubled or lost. So both headers are
first synced to a journal. It lets readers refuse a torn header, and lets the next edit put the old
one back.
"""

import contextlib
import os

import numpy as np

from uqff import limits
from uqff.errors import InvalidError
from uqff.formats.safetensors.reading import FRAME_NBYTES
from uqff.storage import disk, system_calls
from uqff.storage.buffers import Bytes, as_bytes
from uqff.storage.folder import Folder
from uqff.storage.staging import Staging, name_staging_folder

JOURNAL = "headers"
"""The journal's name in the staging folder.

It holds the old header and then the new one, each with its length field and its padding.
"""


def find_torn_header(folder: Folder, name: str) -> Bytes | None:
    """Return the old header to put back if the file's header is torn, and otherwise None."""
    journal_name = f"{name_staging_folder(name)}/{JOURNAL}"
    if not folder.has(journal_name):
        return None
    journal, file = folder.open(journal_name), folder.open(name)
    nbytes, remainder = divmod(journal.size, 2)
    if remainder or nbytes > min(file.size, FRAME_NBYTES + limits.HEADER_NBYTES.maximum):
        return None
    old, new = journal.read(0, nbytes), journal.read(nbytes, nbytes)
    present = file.read(0, nbytes)
    is_old, is_new = present == old, present == new
    if is_old.all() or is_new.all():
        return None
    # A byte that comes from neither header shows that the journal is about another file.
    return old if (is_old | is_new).all() else None


def check_whole(folder: Folder, name: str) -> None:
    """Refuse a file whose header is torn."""
    if find_torn_header(folder, name) is not None:
        message = (
            "an edit was interrupted while its header was being written; "
            "run `uqff edit` on it again"
        )
        raise InvalidError("publish-complete", message, file=folder.path(name))


def _write_journal(stage: Staging, old: bytes, new: bytes) -> None:
    draft = stage.path / f"{JOURNAL}.draft"
    disk.write_file(draft, old + new)
    os.replace(draft, stage.path / JOURNAL)
    disk.sync_folder(stage.path)
    disk.sync_folder(stage.folder)


def patch_header(fd: int, old: Bytes, header: bytes, stage: Staging) -> None:
    """Replace the header `old` of an open file with `header`, which has the same length.

    If that fails, either the old header has been put back, or the journal is kept in `stage`.
    """
    new = as_bytes(header)
    # Only the bytes from the first difference to the last are written.
    differs = old != new
    start = int(np.argmax(differs))
    stop = differs.size - int(np.argmax(differs[::-1]))

    _write_journal(stage, old.tobytes(), header)
    stage.keep = True
    try:
        disk.write_at(fd, new[start:stop], start)
        system_calls.sync(fd)
    except BaseException:
        with contextlib.suppress(OSError):
            disk.write_at(fd, old[start:stop], start)
            system_calls.sync(fd)
            stage.keep = False
        raise
    stage.keep = False
