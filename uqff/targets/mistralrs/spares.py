"""Weights that a model does not use, and that a loader of mistral.rs refuses to do without."""

import contextlib
from dataclasses import replace

from uqff.architectures.blueprint import draw_blueprint_of
from uqff.architectures.parts import Spare
from uqff.architectures.registry import find_mistralrs_loader
from uqff.core.model import Model
from uqff.errors import InvalidError, quote


def find_absent_spares(model: Model) -> dict[str, str]:
    """Return the name of each that is absent, with that of the same tensor in the first block."""
    blueprint = None
    if find_mistralrs_loader(model.config).needs_spares:
        with contextlib.suppress(InvalidError):  # other checks report a config that makes no sense
            blueprint = draw_blueprint_of(model)
    if blueprint is None:
        return {}
    first_prefix = next(prefix for prefix, block, _ in blueprint.body if block == 0)
    pairs = (
        (f"{prefix}{part.key}.{leaf}", f"{first_prefix}{part.key}.{leaf}")
        for prefix, _, part in blueprint.body
        if isinstance(part, Spare)
        for leaf in ("weight", "bias")
    )
    return {name: like for name, like in pairs if name not in model.views and like in model.views}


def add_spares(model: Model) -> Model:
    """Fill their places with copies from the first block, and note that as a repair."""
    absent = find_absent_spares(model)
    if not absent:
        return model
    views = {**model.views, **{name: model.views[like] for name, like in absent.items()}}
    keys = {name.removesuffix(".weight"): like for name, like in absent.items()}
    layers = {key for key, like in keys.items() if like.removesuffix(".weight") in model.layers}
    change = f"added {len(absent):,} that mistral.rs loads but never uses, as {quote(min(absent))}"
    return replace(model, views=views, layers=model.layers | layers).note_repair("tensors", change)
