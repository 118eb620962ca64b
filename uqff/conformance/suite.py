"""Writing the cases to a folder, for those who run them without Python."""

import errno
from pathlib import Path

from uqff.conformance.cases import MODULES, suite_files
from uqff.conformance.runner import write_files


def write_suite(folder: Path, *, force: bool = False) -> dict[str, bytes]:
    """Make `folder` hold the suite. With `force`, cases that differ are replaced and those that are gone removed."""
    files = suite_files()
    cases = [path.parent for module in MODULES for path in folder.glob(f"{module}/*/*/case.json")]
    stale = [
        p
        for case in cases
        for p in case.rglob("*")
        if p.is_file() and p.relative_to(folder).as_posix() not in files
    ]
    fresh = {
        name: data
        for name, data in files.items()
        if not (folder / name).is_file() or (folder / name).read_bytes() != data
    }
    if not force and (
        clashes := [*stale, *(folder / name for name in fresh if (folder / name).exists())]
    ):
        raise FileExistsError(
            errno.EEXIST,
            "it differs from the suite; --force replaces or removes it",
            str(clashes[0]),
        )
    for path in stale:
        path.unlink()
        for parent in path.relative_to(folder).parents[:-1]:
            if not any((folder / parent).iterdir()):
                (folder / parent).rmdir()
    write_files(fresh, folder)
    return files
