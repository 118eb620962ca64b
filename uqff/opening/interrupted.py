"""Refusing a model that an interrupted write or edit has left half-changed.

Both leave a hidden staging folder behind, so a folder without one needs no further reads.
"""

from uqff.errors import InvalidError
from uqff.formats.jsontext import read_object
from uqff.formats.safetensors.patching import check_whole
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.opening.siblings import ShardSet
from uqff.storage import staging
from uqff.storage.folder import Folder


def _list_staging_folders(folder: Folder) -> list[str]:
    return [name for name in folder.names() if name.endswith(staging.SUFFIX)]


def check_published(folder: Folder, name: str | None) -> None:
    """Refuse a folder that is between the renames of a write, and so may mix old and new files.

    If the caller named one file, `name`, then only a write that includes that file counts.
    """
    for stage in _list_staging_folders(folder):
        commit = f"{stage}/{staging.COMMIT}"
        if not folder.has(commit):
            continue
        renames = read_object(folder.open(commit))
        if name is None or name in staging.list_affected_names(renames):
            message = (
                "a write was interrupted while its files were being renamed; run it again to finish"
            )
            file = folder.path(name) if name else folder.name
            raise InvalidError("publish-complete", message, file=file)


def check_headers_whole(folder: Folder, name: str | None, files: ShardSet) -> None:
    """Refuse a model that has a file whose header an edit has left half-written.

    If the caller named one file, `name`, and its siblings are known without reading an index, then
    only they and the residual are checked. Otherwise every file in the folder is.
    """
    if not _list_staging_folders(folder):
        return
    suspects = set(folder.names())
    if name is not None and not files.index:
        suspects &= {*files.names, RESIDUAL}
    for suspect in sorted(suspects):
        check_whole(folder, suspect)
