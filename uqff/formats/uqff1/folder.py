"""The names in an export's folder."""

import re

SUFFIX = ".uqff"
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>0|[1-9][0-9]{0,4})(?P<suffix>\.uqff)", re.S | re.I)

DISPLACING = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json|consolidated\.safetensors"
    r"|pytorch_model-.*"
)
"""Weights that the engine loads instead of the residual when they lie beside it."""


def parse_stem(name: str) -> str:
    """The name of the shard set that a .uqff file belongs to."""
    match = SHARD.fullmatch(name)
    return match["stem"] if match else name[: -len(SUFFIX)]
