"""Applying edits that change a model's tensors and its config together."""

from dataclasses import replace

from uqff.architectures.description import Edit
from uqff.core.model import Model
from uqff.errors import locate_errors
from uqff.formats.assets import CONFIG


def apply_edits(model: Model, *edits: Edit) -> Model:
    """Return a new model. The edits work on copies, so the given one stays as it is."""
    views, config = dict(model.views), dict(model.config or {})
    with locate_errors(model.folder.path(CONFIG)):
        for edit in edits:
            edit(views, config)
    return replace(model, views=views, config=None if model.config is None else config)
