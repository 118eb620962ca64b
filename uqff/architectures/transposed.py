"""The architectures whose blocks hold each matrix transposed, in transformers' `Conv1D`."""

import re
from collections.abc import Mapping
from typing import Any

_TRANSPOSED = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "jais")
_BLOCK = re.compile(r"(^|\.)h\.[0-9]+\.")


def is_held_transposed(name: str, config: Mapping[str, Any] | None) -> bool:
    """Tell whether the rows of a matrix are its inputs, and not its outputs."""
    return (config or {}).get("model_type") in _TRANSPOSED and _BLOCK.search(name) is not None
