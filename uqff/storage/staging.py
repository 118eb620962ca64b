"""Makes a set of output files appear all together or not at all.

The files are written into a hidden *staging folder* beside their final place, and are renamed
when all of them are whole. A writer enters a `Staging`, calls `adopt`, writes and syncs its files
under `path`, and calls `publish`.

Several renames cannot be atomic together. So their list is synced first, as the *commit*. From
then on the new data counts as written, and whoever next takes the staging folder finishes the
renames.

The lock does not keep a user from removing the staging folder, and another writer may then make a
new one of the same name. So a writer checks that the folder is still its own before it publishes
or clears it.

A *fingerprint* is a text that is equal for two runs that write the same bytes. It is stored with
the staged files, so that a later run knows whether it can go on from them.
"""

import contextlib
import errno
import json
import os
import stat
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

from uqff.errors import InvalidError
from uqff.storage import disk, system_calls
from uqff.storage.folder import check_inside

SUFFIX = ".uqff-staging"

# The staging folder's own files. All others in it are staged work.
COMMIT = "commit.json"
_LOCK = "lock"
_FINGERPRINT = "fingerprint"

_LONG_NAME_NBYTES = 200  # File systems allow 255, and the suffix must still fit.

# Copying a mode fails if there is no old file, and on mounted buckets and the like, which have
# no modes.
_NO_MODE_ERRNOS = (errno.ENOENT, errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP)


def name_staging_folder(file: str | None) -> str:
    """Name the staging folder of one file with its shards, or with None that of a whole folder."""
    if file is None:
        return SUFFIX
    encoded = os.fsencode(file)
    if len(encoded) < _LONG_NAME_NBYTES:
        return f".{file}{SUFFIX}"
    import hashlib  # Every reader imports this module, and few need OpenSSL.

    return f".{hashlib.sha256(encoded).hexdigest()}{SUFFIX}"


def list_affected_names(commit: Mapping[str, object]) -> list[object]:
    """List the files that a commit replaces or removes. The commit may be damaged."""
    moves, stale = commit.get("moves"), commit.get("stale")
    names: list[object] = []
    if isinstance(moves, dict):
        names += moves.values()
    if isinstance(stale, list):
        names += stale
    return names


class Staging:
    """A staging folder, which is locked against other writers for the length of a `with` block.

    Args:
        folder: The folder that the files go to. It is made if need be.
        file: The output's name if it is one file with its shards, or None if it is the folder.
        sync: Whether to sync the renames.

    Attributes:
        path: The staging folder.
        keep: Whether work that was not published stays when the block ends, for a later run.
        finished: The fingerprint of an interrupted run whose renames were finished on entering.
        run_id: A random text for the names of staged files, which no other writer will use.
    """

    def __init__(self, folder: Path, file: str | None = None, *, sync: bool = True) -> None:
        self._output = folder / (file or "")
        disk.check_path(self._output)
        self.folder = folder
        self.path = folder / name_staging_folder(file)
        self.keep = False
        self.finished: str | None = None
        self.run_id = os.urandom(8).hex()
        self._sync = sync
        self._new_folders: list[Path] = []  # Those that entering makes, the innermost first.
        self._lock_fd: int | None = None

    def __enter__(self) -> Self:
        ancestry = (self.folder, *self.folder.parents)
        self._new_folders = [path for path in ancestry if not path.exists()]
        if not self._new_folders and not self.folder.is_dir():
            message = "this is a file, and the output needs a folder"
            raise NotADirectoryError(errno.ENOTDIR, message, str(self.folder))
        try:
            while self._lock_fd is None:
                self._try_to_lock()
            if self.has_commit:
                self.finished = self._finish_commit()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_ours(self) -> bool:
        """Whether the staging folder is the very one that this writer has locked."""
        return self._lock_fd is not None and disk.is_at(self._lock_fd, self.path / _LOCK)

    @property
    def has_work(self) -> bool:
        """Whether any file of ours is staged."""
        own_files = (_LOCK, _FINGERPRINT)
        return self.is_ours and any(name not in own_files for name in os.listdir(self.path))

    @property
    def has_commit(self) -> bool:
        """Whether a list of renames has been synced, and not yet carried out to its end."""
        return (self.path / COMMIT).exists()

    def check_ours(self) -> None:
        """Raise an `OSError` if the staging folder has been removed since it was locked."""
        if not self.is_ours:
            raise disk.make_lost_error(self.path)

    def adopt(self, fingerprint: str | None) -> bool:
        """Keep an earlier run's files and return True if it had this fingerprint, or start empty.

        A run without a fingerprint always starts empty, and cannot be resumed.
        """
        self.check_ours()
        if fingerprint is None:
            self._empty()
            return False
        stored = self.path / _FINGERPRINT
        if stored.is_file() and stored.read_bytes() == fingerprint.encode():
            return True
        self._empty()
        # The old journals must be gone for good before the new fingerprint vouches for them.
        disk.sync_folder(self.path)
        disk.write_file(stored, fingerprint.encode())
        return False

    def publish(
        self, moves: Mapping[str, str], stale: Iterable[str] = (), fingerprint: str | None = None
    ) -> None:
        """Put the staged files in their places. A file that is replaced passes on its mode.

        Args:
            moves: The final name of each staged file, in the order in which they are to appear.
                The caller has synced these files.
            stale: The names of files from an earlier output, which are removed afterwards.
            fingerprint: This run's, so that a run which finishes the renames knows whose they are.

        Raises:
            OSError: The staged files are gone, or the folder cannot take them. This is found out
                before any file is replaced.
        """
        stale = sorted(set(stale) - set(moves.values()))
        self.check_ours()
        for name in (*moves.values(), *stale):
            _check_can_change(self.folder / name)
        for staged_name, final_name in moves.items():
            disk.check_holds(self.path / staged_name, 0)
            _copy_mode(self.folder / final_name, self.path / staged_name)
        is_atomic = len(moves) + len(stale) <= 1
        if not is_atomic or fingerprint is not None:
            self._write_commit({"moves": moves, "stale": stale, "fingerprint": fingerprint})
        self._move_into_place(moves, stale)
        self.keep = False

    def close(self) -> None:
        """Release the lock, and remove the staging folder unless it holds something to keep.

        This never raises, so that it hides no earlier error. It may be called twice.
        """
        if self._lock_fd is None:
            return
        is_cleared = False
        with contextlib.suppress(OSError):
            is_needed = (self.keep and self.has_work) or self.has_commit
            if self.is_ours and not is_needed:
                self._empty()
                is_cleared = True
        lock_fd, self._lock_fd = self._lock_fd, None
        if not is_cleared:
            os.close(lock_fd)
            return
        with contextlib.suppress(OSError):  # It stops at the first folder that is not empty.
            _remove_lock(lock_fd, self.path / _LOCK)
            for path in (self.path, *self._new_folders):
                path.rmdir()

    def _try_to_lock(self) -> None:
        """Set `_lock_fd`, unless the lock's last holder removes the folder at the same moment."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.path.is_symlink():  # Its content gets deleted, so it must be our own folder.
            raise OSError(errno.ELOOP, "the staging folder is a link; remove it", str(self.path))
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as cleanup:
            fd = disk.create(self.path / _LOCK)
            cleanup.callback(os.close, fd)
            if not disk.try_lock(fd):
                message = "another job is writing here; wait for it to end"
                raise OSError(errno.EBUSY, message, str(self._output))
            # The last holder removes the lock file, and a lock on a removed file excludes nobody.
            if disk.is_at(fd, self.path / _LOCK):
                self._lock_fd = fd
                cleanup.pop_all()

    def _write_commit(self, commit: Mapping[str, object]) -> None:
        draft = self.path / "commit.draft"
        disk.write_file(draft, json.dumps(commit).encode())
        os.replace(draft, self.path / COMMIT)
        disk.sync_folder(self.path)

    def _finish_commit(self) -> str | None:
        """Do the renames that an interrupted run has left undone, and return its fingerprint."""
        commit_path = self.path / COMMIT
        file = str(commit_path)
        try:
            commit = json.loads(commit_path.read_bytes())
            moves = {
                check_inside(staged_name, file): check_inside(final_name, file)
                for staged_name, final_name in commit["moves"].items()
            }
            stale = [check_inside(name, file) for name in commit["stale"]]
            fingerprint: str | None = commit["fingerprint"]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            message = "it is damaged; remove its folder"
            raise InvalidError("publish-complete", message, file=file) from None
        remaining = {name: moves[name] for name in moves if (self.path / name).exists()}
        self._move_into_place(remaining, stale)
        return fingerprint

    def _move_into_place(self, moves: Mapping[str, str], stale: Iterable[str]) -> None:
        changed_folders = {self.folder}
        for staged_name, final_name in moves.items():
            target = self.folder / final_name
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(self.path / staged_name, target)
            changed_folders.add(target.parent)
        for name in stale:
            (self.folder / name).unlink(missing_ok=True)
        if self._sync:
            for folder in changed_folders:
                disk.sync_folder(folder)
        self._empty()

    def _empty(self) -> None:
        """Delete everything but the lock, in an order that is safe to interrupt.

        The fingerprint goes first, since no journal is trusted without it. The commit goes last.
        """
        names = os.listdir(self.path)
        work = [name for name in names if name not in (_FINGERPRINT, COMMIT, _LOCK)]
        first = [_FINGERPRINT] if _FINGERPRINT in names else []
        last = [COMMIT] if COMMIT in names else []
        for name in first + work + last:
            (self.path / name).unlink()


def _remove_lock(fd: int, path: Path) -> None:
    """Close and remove a lock file, but never one that the next writer has taken meanwhile."""
    if sys.platform == "win32":  # There a file cannot be removed while anybody has it open.
        os.close(fd)
        path.unlink()
    else:
        try:
            path.unlink()
        finally:
            os.close(fd)


def _check_can_change(target: Path) -> None:
    """Raise if a file could not be put at this path, or removed from it."""
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "a folder is in the way", str(target))
    parent = next(folder for folder in target.parents if os.path.lexists(folder))
    if not parent.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "a file is in the way of a folder", str(parent))
    if not os.access(parent, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, "the folder cannot be written to", str(parent))
    system_calls.check_replaceable(target)


def _copy_mode(old: Path, new: Path) -> None:
    try:
        new.chmod(stat.S_IMODE(old.stat().st_mode))
    except OSError as error:
        if error.errno not in _NO_MODE_ERRNOS:
            raise
