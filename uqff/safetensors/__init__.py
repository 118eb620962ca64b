"""A drop-in for the `safetensors` package: the same calls, arguments and bytes."""

from uqff.safetensors import numpy, torch
from uqff.safetensors._reading import SafetensorError, safe_open

__all__ = ["SafetensorError", "numpy", "safe_open", "torch"]
