"""Giving a model's tensors the names that its architecture is published with."""

from dataclasses import replace

from uqff.architectures.naming import find_published_names
from uqff.core.model import Model
from uqff.errors import quote


def restore_published_names(model: Model) -> Model:
    """Return the model under the names that the runtimes know, and note that as a repair."""
    new_names = find_published_names(model.views, model.config)
    if not new_names:
        return model
    views = {new_names.get(name, name): view for name, view in model.views.items()}
    weights = (new_names.get(f"{key}.weight", f"{key}.weight") for key in model.layers)
    layers = frozenset(name.removesuffix(".weight") for name in weights)
    old, new = min(new_names.items())
    change = f"gave {len(new_names):,} their published names, such as {quote(new)} for {quote(old)}"
    return replace(model, views=views, layers=layers).note_repair("tensors", change)
