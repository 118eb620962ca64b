"""Recognising a GGUF by its name or its first bytes, which needs none of the header's schemas."""

import re

from uqff.storage.source import Source

MAGIC = b"GGUF"
SUFFIX = ".gguf"
NUMBERED = re.compile(
    r"(?P<stem>.+)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.S | re.I
)
"""The name of one shard of a split model."""


def is_gguf(source: Source) -> bool:
    """Tell whether a file starts with GGUF's magic bytes."""
    return source.read_bytes(0, min(source.size, len(MAGIC))) == MAGIC
