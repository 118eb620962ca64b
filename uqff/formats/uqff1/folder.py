"""The names of the files in a UQFF export's folder."""

import re

SUFFIX = ".uqff"
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>0|[1-9][0-9]{0,4})(?P<suffix>\.uqff)", re.S | re.I)
"""A shard's name, such as q4k-0.uqff. The shards of one set share their stem."""


def parse_stem(name: str) -> str:
    """Return the name of the shard set that a .uqff file belongs to."""
    match = SHARD.fullmatch(name)
    return match["stem"] if match else name[: -len(SUFFIX)]
