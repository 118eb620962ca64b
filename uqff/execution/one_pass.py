"""Stages and fills files whose tensors are in the caller's memory.

Such a write cannot be resumed, as the tensors are gone when the process is. So unlike a job in
`execute` it keeps no journal, and leaves nothing behind when it fails.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from uqff.core.plan import OutputFile
from uqff.errors import UqffError
from uqff.execution.fill import fill
from uqff.execution.recipe import name_staged_file
from uqff.execution.workers import choose_thread_count
from uqff.storage.staging import Staging


@contextlib.contextmanager
def open_empty_staging(path: Path, *, sync: bool = True) -> Iterator[Staging]:
    """Lock and yield an empty staging folder for the file `path` and its shards."""
    stage = Staging(path.parent, path.name, sync=sync)
    try:
        with stage:
            stage.adopt(None)
            yield stage
    except BaseException:
        # After the commit some old files may be gone, so the only way out is forward. Entering
        # the staging folder again finishes the renames.
        with contextlib.suppress(OSError, UqffError):
            if stage.has_commit:
                with Staging(path.parent, path.name, sync=sync):
                    pass
        raise


def stage_files(
    files: Sequence[OutputFile], stage: Staging, *, sync: bool = True
) -> dict[str, str]:
    """Fill planned files in a staging folder, and return the moves for `Staging.publish`."""
    moves = {}
    for file in files:
        path = stage.path / f"{stage.run_id}-{name_staged_file(file)}"
        fill(file, path, threads=choose_thread_count(None), sync=sync)
        moves[path.name] = file.name
    return moves
