"""Runs a model on text, to calibrate it or to compare it with another.

This is the only package that uses transformers. It builds the architecture's own class without
any weights, and gives it tensors that read from our views whenever they are multiplied. So memory
follows the activations, and not the size of the model.

Its modules import torch and transformers at once, so jobs call `require_extra` first.
"""

from uqff.extras import require


def require_extra(purpose: str) -> None:
    """Raise a `ModuleNotFoundError` that says what to install, unless models can be run."""
    for module in ("torch", "transformers"):
        require(module, "run", purpose)
