"""A drop-in replacement for the `safetensors` package, with the same calls, arguments and bytes.

Put `uqff.` before the name in an import, as in `from uqff.safetensors.torch import load_file`.
torch is imported only when a torch tensor is asked for.
"""

from uqff.safetensors import numpy, torch
from uqff.safetensors._errors import SafetensorError
from uqff.safetensors._reading import safe_open

__version__ = "0.8.0"
"""The release of `safetensors` that this stands in for. Programs choose their calls by it."""

__all__ = ["SafetensorError", "numpy", "safe_open", "torch"]
