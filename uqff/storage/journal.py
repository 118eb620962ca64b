"""The note beside a staged file of how much of it is safe. Losing any of it only costs time."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from uqff.storage import disk
from uqff.storage.buffers import allocate

_VALUE, _SLOT = 32, 64  # a slot holds a value and its SHA-256, which tells a torn or missing write


class Journal:
    """A count in the first slot, then a slot for each entry's digest. Write only what a sync has covered."""

    def __init__(self, data_path: Path, *, believed: bool) -> None:
        self.path = data_path.with_suffix(".done")
        self.count = 0
        self.digests: dict[int, str] = {}  # by the entry's place
        self._believed = believed

    def __enter__(self) -> Self:
        # Held open, so that a process which outlives its job cannot write into a later job's journal.
        self._fd = disk.create(self.path)
        try:
            self._load()
        except BaseException:
            os.close(self._fd)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def _load(self) -> None:
        buffer = allocate(os.fstat(self._fd).st_size)
        if buffer.size and self._believed:
            content = buffer[: disk.read_at(self._fd, buffer, 0)].tobytes()
            for at in range(0, len(content), _SLOT):
                value = content[at : at + _VALUE]
                if hashlib.sha256(value).digest() == content[at + _VALUE : at + _SLOT]:
                    self.digests[at // _SLOT - 1] = value.hex()
            self.count = int(self.digests.pop(-1, "0"), 16)
            return
        if buffer.size:  # it must be gone for good before the data file looks whole again
            os.ftruncate(self._fd, 0)
            os.fsync(self._fd)
        self.write(0, {})  # takes a block of the disk while there is one

    def write(self, count: int, digests: Mapping[int, str]) -> None:
        for place, text in {-1: f"{count:064x}", **digests}.items():
            value = bytes.fromhex(text)
            disk.write_at(self._fd, value + hashlib.sha256(value).digest(), (place + 1) * _SLOT)
