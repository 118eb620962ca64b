"""The targets, by the name of the format that each writes."""

import pkgutil
from typing import Any

from uqff.targets.target import Request, Target

# A target is imported when it is chosen, as no job needs another's tables.
TARGETS = {
    "uqff": "uqff.targets.mistralrs.version1:MistralRs1",
    "uqff-0": "uqff.targets.mistralrs.version0:MistralRs0",
    "safetensors": "uqff.targets.transformers:Transformers",
    "gguf": "uqff.targets.llama_cpp.gguf:LlamaCpp",
    "mlx": "uqff.targets.mlx.target:Mlx",
}


def make_target(format: str, request: Request) -> Target[Any]:
    """Return the target that writes a format, set up for one request."""
    target: Target[Any] = pkgutil.resolve_name(TARGETS[format])(request)
    return target
