"""The quantized types that a model's values went through before they got their present ones.

A tensor that is decoded, or encoded a second time, keeps the error of its first type. An output
records those types, so that `verify --original` does not take that error for damage.
"""

from uqff.core.model import Layout, Model
from uqff.quant.types import TYPES

EARLIER_TYPES = "uqff.earlier_types"
"""The key in the metadata of a UQFF variant's first shard, a UQFF 0.x residual or a GGUF."""


def read_earlier_types(model: Model) -> set[str]:
    """Return the names of the known types that an export or a GGUF records."""
    if model.layout == Layout.CHECKPOINT:
        return set()
    texts = (file.metadata.get(EARLIER_TYPES) for file in model.files)
    names = {name for text in texts if isinstance(text, str) for name in text.split(",")}
    return names & TYPES.keys()
