"""Writing the cases to a folder, for those who run them without Python."""

import errno
from pathlib import Path

from uqff.conformance.cases import GROUPS, generate_suite_files
from uqff.conformance.cases.case import Files


def write_files(files: Files, folder: Path) -> None:
    """Write each file at its path within `folder`, making subfolders as they are needed."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def _find_stale_files(folder: Path, files: Files) -> list[Path]:
    """Find the files that lie in the folder of some case, and that the suite does not have."""
    stale = []
    for group in GROUPS:
        for description in folder.glob(f"{group}/*/*/case.json"):
            for path in description.parent.rglob("*"):
                if path.is_file() and path.relative_to(folder).as_posix() not in files:
                    stale.append(path)
    return stale


def _remove_with_empty_parents(path: Path, folder: Path) -> None:
    path.unlink()
    parent = path.parent
    while parent != folder and not any(parent.iterdir()):
        parent.rmdir()
        parent = parent.parent


def write_suite(folder: Path, *, force: bool = False) -> dict[str, bytes]:
    """Make a folder hold the cases. Files in it that belong to no case are left alone.

    Args:
        folder: Where to write them. It need not exist.
        force: Whether to replace cases that differ, and remove those that the suite no longer has.

    Returns:
        The content of every file of the suite, by its path within the folder.

    Raises:
        FileExistsError: Without `force`, a file would have to be replaced or removed.
    """
    files = generate_suite_files()
    stale = _find_stale_files(folder, files)
    to_write = {
        name: content
        for name, content in files.items()
        if not (folder / name).is_file() or (folder / name).read_bytes() != content
    }
    clashes = stale + [folder / name for name in to_write if (folder / name).exists()]
    if clashes and not force:
        message = "it differs from the suite; --force replaces or removes it"
        raise FileExistsError(errno.EEXIST, message, str(clashes[0]))
    for path in stale:
        _remove_with_empty_parents(path, folder)
    write_files(to_write, folder)
    return files
