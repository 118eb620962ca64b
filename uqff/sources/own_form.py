"""Checkpoints in their publisher's own form, whose settings are not in a config.json."""

from dataclasses import replace

from uqff.architectures.registry import find_own_form
from uqff.core.model import Model
from uqff.formats.jsontext import format_json, read_object


def adopt_own_config(model: Model) -> Model:
    """Take such a model's config from its own file, which becomes one of its side files.

    A config.json beside it is for the same weights in transformers' form, under other names.
    """
    architecture = find_own_form(model.views)
    name = None if architecture is None else architecture.own_config
    if architecture is None or name is None or not model.folder.has(name):
        return model
    settings, list_assets = read_object(model.folder.open(name)), model.assets
    aliased = {key: settings[own] for key, own in architecture.aliases.items() if own in settings}
    names = {"model_type": architecture.name, "architectures": [architecture.class_name]}
    config = settings | aliased | names
    own_file = {name: lambda: format_json(settings)}
    return replace(model, config=config, assets=lambda: {**list_assets(), **own_file})
