"""The small file beside a staged file that records how much of it is safely on the disk.

A job that resumes reads the journal to skip the work that is done. Record only what a sync of
the staged file has covered. Losing any part of a journal then costs nothing but time.

The journal is a row of slots. Each holds a 32-byte value and then that value's SHA-256, which
shows up a torn or missing write. The first slot holds the count of finished units of work, and
each later slot holds one of the digests that the job has computed.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from uqff.storage import disk, system_calls
from uqff.storage.buffers import allocate

_VALUE_NBYTES = 32
_SLOT_NBYTES = 64
_COUNT_SLOT = 0
_FIRST_DIGEST_SLOT = 1


class Journal:
    """The journal of the staged file at `data_path`, for use in a `with` block.

    Entering reads what an earlier run recorded if `trusted` is true, and erases it otherwise.

    Attributes:
        count: How many units the earlier run had finished.
        digests: The earlier run's digests in hexadecimal, by the numbers that it gave them.
    """

    def __init__(self, data_path: Path, *, trusted: bool) -> None:
        self.path = data_path.with_suffix(".done")
        self.count = 0
        self.digests: dict[int, str] = {}
        self._trusted = trusted

    def __enter__(self) -> Self:
        # The file stays open, so that a process which outlives its job cannot write into the
        # journal that a later job makes under the same name.
        self._fd = disk.create(self.path)
        try:
            nbytes = os.fstat(self._fd).st_size
            if nbytes and self._trusted:
                self._load(nbytes)
            else:
                self._start_afresh(nbytes)
        except BaseException:
            os.close(self._fd)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def write(self, count: int, digests: Mapping[int, str]) -> None:
        """Record the count of finished units, and add digests to those recorded before."""
        self._write_slot(_COUNT_SLOT, count.to_bytes(_VALUE_NBYTES, "big"))
        for number, digest in digests.items():
            self._write_slot(_FIRST_DIGEST_SLOT + number, bytes.fromhex(digest))

    def _write_slot(self, slot: int, value: bytes) -> None:
        disk.write_at(self._fd, _add_checksum(value), slot * _SLOT_NBYTES)

    def _load(self, nbytes: int) -> None:
        buffer = allocate(nbytes)
        read_nbytes = disk.read_at(self._fd, buffer, 0)
        content = buffer[:read_nbytes].tobytes()
        for slot, start in enumerate(range(0, len(content), _SLOT_NBYTES)):
            value = content[start : start + _VALUE_NBYTES]
            if content[start : start + _SLOT_NBYTES] != _add_checksum(value):
                continue
            if slot == _COUNT_SLOT:
                self.count = int.from_bytes(value, "big")
            else:
                self.digests[slot - _FIRST_DIGEST_SLOT] = value.hex()

    def _start_afresh(self, old_nbytes: int) -> None:
        if old_nbytes:
            # The old record must be gone for good before the staged file looks whole again.
            system_calls.resize(self._fd, 0)
            system_calls.sync(self._fd)
        self.write(0, {})  # This claims a block of the disk while there is still one free.


def _add_checksum(value: bytes) -> bytes:
    return value + hashlib.sha256(value).digest()
