"""Notices a source that changes while a job reads it, which would make a mix of two models.

Each source checks what it can by itself: a file its size and its times, and a remote one its
version. That misses a stream, a file on a file system without a time of change, and a file
whose time of change has a harmless explanation too, such as a new mode. So a sample of each local
source's bytes is also compared before and after the job.
"""

import hashlib
from collections.abc import Sequence

from uqff.storage.source import Source

_SAMPLE_COUNT = 32
_SAMPLE_NBYTES = 1024


class SourceWatch:
    """Remembers the state of some sources, as it is when this is made."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._remote = [source for source in sources if source.is_remote]
        self._digests = {source: _hash_sample(source) for source in sources if not source.is_remote}

    def check_local(self) -> None:
        """Raise an `InvalidError` if a source on this machine has changed."""
        for source, digest in self._digests.items():
            source.check_unchanged()
            if _hash_sample(source) != digest:
                raise source.changed()

    def check(self) -> None:
        """Raise an `InvalidError` if any source has changed."""
        self.check_local()
        for source in self._remote:
            source.check_unchanged()


def _hash_sample(source: Source) -> bytes:
    digest = hashlib.sha256()
    stride = max(_SAMPLE_NBYTES, source.size // _SAMPLE_COUNT)
    for offset in range(0, source.size, stride):
        digest.update(source.read_bytes(offset, min(_SAMPLE_NBYTES, source.size - offset)))
    return digest.digest()
