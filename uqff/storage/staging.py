"""All-or-nothing output: files are written in a hidden folder beside their place, and renamed when all are whole.

Several renames cannot be atomic together. So their list is synced first, as the *commit*. From then on the new data
counts as written, and whoever next takes the staging folder finishes the renames.
"""

import contextlib
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from uqff.errors import InvalidError
from uqff.storage import disk
from uqff.storage.folder import check_inside

SUFFIX = ".uqff-staging"
COMMIT = "commit.json"
_LOCK, _FINGERPRINT = "lock", "fingerprint"


def name_staging_folder(file: str | None) -> str:
    """The staging folder's name, for one file with its shards, or for a whole folder."""
    if file is None:
        return SUFFIX
    short = file if len(os.fsencode(file)) < 200 else hashlib.sha256(os.fsencode(file)).hexdigest()
    return f".{short}{SUFFIX}"


def _keep_mode(old: Path, new: Path) -> None:
    try:
        shutil.copymode(old, new)
    except OSError as error:  # mounted buckets and the like have no modes
        if error.errno not in (
            errno.ENOENT,
            errno.EPERM,
            errno.EACCES,
            errno.ENOSYS,
            errno.ENOTSUP,
        ):
            raise


class Staging:
    """A locked staging folder. Leaving it drops what was not published, unless `keep` is set."""

    def __init__(self, folder: Path, file: str | None = None, *, sync: bool = True) -> None:
        self.folder = folder
        self.path = folder / name_staging_folder(file)
        self.keep = False
        self.finished: str | None = (
            None  # the fingerprint of an interrupted publication that entering completed
        )
        self._output = folder / (file or "")
        self._sync = sync
        self._made: list[Path] = []
        self._lock_fd: int | None = None

    def __enter__(self) -> Self:
        self._made = [path for path in (self.folder, *self.folder.parents) if not path.exists()]
        if not self._made and not self.folder.is_dir():
            raise NotADirectoryError(
                errno.ENOTDIR, "this is a file, and the output needs a folder", str(self.folder)
            )
        try:
            self._take_lock()
            if (self.path / COMMIT).exists():
                self.finished = self._finish_commit()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take_lock(self) -> None:
        while self._lock_fd is None:
            self.path.mkdir(parents=True, exist_ok=True)
            if self.path.is_symlink():  # its content gets deleted, so it must be ours
                raise OSError(
                    errno.ELOOP, "the staging folder is a link; remove it", str(self.path)
                )
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as undo:
                fd = disk.create(self.path / _LOCK)
                undo.callback(os.close, fd)
                if not disk.try_lock(fd):
                    raise OSError(
                        errno.EBUSY,
                        "another job is writing here; wait for it to end",
                        str(self._output),
                    )
                # The last holder removes the lock file, and a lock on a removed file excludes nobody.
                if os.path.samestat(os.fstat(fd), os.stat(self.path / _LOCK)):
                    self._lock_fd = fd
                    undo.pop_all()

    @property
    def has_work(self) -> bool:
        return any(name not in (_LOCK, _FINGERPRINT) for name in os.listdir(self.path))

    def adopt(self, fingerprint: str | None) -> bool:
        """Keep the files of an earlier run if it had this fingerprint, and say so. Otherwise start empty."""
        mark = self.path / _FINGERPRINT
        if fingerprint is not None and mark.is_file() and mark.read_bytes() == fingerprint.encode():
            return True
        self._empty()
        if fingerprint is not None:
            disk.sync_folder(
                self.path
            )  # old journals must be gone for good before the new fingerprint covers them
            disk.write_file(mark, fingerprint.encode())
        return False

    def publish(
        self, moves: Mapping[str, str], stale: Iterable[str] = (), fingerprint: str | None = None
    ) -> None:
        """Rename staged files, which the caller has synced, to their final names in order. Then remove `stale`."""
        stale = sorted(set(stale) - set(moves.values()))
        for staged, name in moves.items():
            if (self.folder / name).is_dir():
                raise IsADirectoryError(
                    errno.EISDIR, "a folder is in the way", str(self.folder / name)
                )
            _keep_mode(self.folder / name, self.path / staged)
        if len(moves) + len(stale) > 1 or fingerprint is not None:
            draft = self.path / "commit.draft"
            disk.write_file(
                draft,
                json.dumps({"moves": moves, "stale": stale, "fingerprint": fingerprint}).encode(),
            )
            os.replace(draft, self.path / COMMIT)
            disk.sync_folder(self.path)
        self._move(moves, stale)
        self.keep = False

    def _finish_commit(self) -> str | None:
        file = str(self.path / COMMIT)
        try:
            commit = json.loads((self.path / COMMIT).read_bytes())
            moves = {
                check_inside(old, file): check_inside(new, file)
                for old, new in commit["moves"].items()
            }
            stale = [check_inside(name, file) for name in commit["stale"]]
            fingerprint: str | None = commit["fingerprint"]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise InvalidError(
                "publish-complete", "it is damaged; remove its folder", file=file
            ) from None
        self._move({old: new for old, new in moves.items() if (self.path / old).exists()}, stale)
        return fingerprint

    def _move(self, moves: Mapping[str, str], stale: Iterable[str]) -> None:
        for staged, name in moves.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(self.path / staged, self.folder / name)
        for name in stale:
            (self.folder / name).unlink(missing_ok=True)
        if self._sync:
            for parent in {(self.folder / name).parent for name in moves.values()} | {self.folder}:
                disk.sync_folder(parent)
        self._empty()

    def _empty(self) -> None:
        # Without the fingerprint no journal is believed, so it goes first. The commit goes last.
        names = sorted(
            os.listdir(self.path), key=lambda name: (name != _FINGERPRINT, name == COMMIT)
        )
        for name in names:
            if name != _LOCK:
                (self.path / name).unlink()

    def close(self) -> None:
        """Release the lock. This never raises, so that it hides no earlier error, and may be called twice."""
        fd, self._lock_fd = self._lock_fd, None
        if fd is None:
            return
        drop = False
        with contextlib.suppress(OSError):
            if drop := not (self.keep and self.has_work) and not (self.path / COMMIT).exists():
                self._empty()
                (self.path / _LOCK).unlink()
        os.close(fd)
        if drop:
            with contextlib.suppress(OSError):
                for path in (self.path, *self._made):
                    path.rmdir()


def list_affected_names(commit: Mapping[str, object]) -> list[object]:
    """The files that a commit replaces or removes."""
    moves, stale = commit.get("moves"), commit.get("stale")
    return [
        *(moves.values() if isinstance(moves, dict) else ()),
        *(stale if isinstance(stale, list) else ()),
    ]
