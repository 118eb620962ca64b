"""Models that GGUF holds as another, simpler architecture that computes the same."""

from dataclasses import replace

from uqff.architectures.registry import find_architecture
from uqff.core.model import Model


def simplify_for_gguf(model: Model) -> Model:
    """Return a checkpoint as the architecture that its GGUF holds, which is mostly its own.

    Raises:
        UnsupportedError: The model uses something that the simpler architecture lacks.
    """
    architecture = find_architecture(model.config)
    if architecture is None or architecture.simplify_for_gguf is None or architecture.towers:
        return model
    views, config = dict(model.views), dict(model.config or {})
    architecture.simplify_for_gguf(views, config)
    return replace(model, views=views, config=config)
