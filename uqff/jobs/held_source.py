"""A source that the caller holds: an open `Checkpoint`, or a mapping of arrays or torch tensors."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from uqff.core.model import Checkpoint, Config, File, Model
from uqff.errors import ArgumentError
from uqff.execution.arguments import check_text, make_named_view
from uqff.execution.recipe import Inputs
from uqff.formats.assets import CONFIG, make_asset_lister
from uqff.formats.jsontext import read_object
from uqff.storage.buffers import allocate
from uqff.storage.folder import LONE, LoneFolder
from uqff.storage.source import MemorySource

_NAME = "<tensors>"


@dataclass(frozen=True, slots=True)
class HeldSource:
    """A model that a job reads and does not close. The `repr` counts toward the job's fingerprint.

    Attributes:
        model: The model.
        config: Its config, which no file may show, as the caller can give or change it.
        is_converted: Whether it has another layout than its files have.
        config_location: The folder, or the config in it, from which the config and the side files
            are to be taken instead.
    """

    model: Model = field(repr=False)
    config: Config | None
    is_converted: bool
    config_location: str | None = field(default=None, repr=False)

    def open(self, inputs: Inputs) -> Model:
        """Return the model, as one of a job's inputs."""
        inputs.borrow(self.model.folder)
        model = replace(self.model, config=self.config)
        if self.config_location is None:
            return model
        folder, file = inputs.folder(self.config_location)
        config = read_object(folder.open(file or CONFIG))
        return replace(model, config=config, assets=make_asset_lister(folder))


def hold_source(tensors: Mapping[str, Any], config: Any) -> HeldSource:
    """Make a job's source of a caller's tensors. None of their values is read.

    Args:
        tensors: A `Checkpoint`, or arrays, torch tensors or `Tensor`s by name.
        config: A mapping, a config of transformers, or the path of a config or of its folder. With
            None, a checkpoint keeps its own.

    Raises:
        TypeError: A name is no string, a value is no tensor, or the config is none of these.
        ArgumentError: There are no tensors.
    """
    model = tensors._model if isinstance(tensors, Checkpoint) else _make_model(tensors)
    if isinstance(config, str | os.PathLike):
        return HeldSource(model, None, model.is_converted, os.fsdecode(config))
    own = model.config if config is None else _copy_config(config)
    return HeldSource(model, own, model.is_converted)


def _make_model(tensors: Mapping[str, Any]) -> Model:
    if not tensors:
        raise ArgumentError("the source holds no tensors")
    for name in tensors:
        check_text(name, f"the tensor name {name!r}")
    views = {name: make_named_view(tensors[name], name) for name in sorted(tensors)}
    # This file has no identity, so no later job takes up work that was done on other values.
    folder = LoneFolder(MemorySource(allocate(0), _NAME))
    folder.open(LONE)
    nbytes = sum(view.nbytes for view in views.values())
    file = File(LONE, _NAME, nbytes, {"format": "pt"})  # as transformers would have saved it
    is_quantized = not all(view.is_dense for view in views.values())
    return Model(_NAME, "safetensors", folder, (file,), views, is_converted=is_quantized)


def _copy_config(config: Any) -> Config:
    """Return what a config.json would hold once this config was saved."""
    if hasattr(config, "to_json_string"):
        text = config.to_json_string()
    elif isinstance(config, Mapping):
        text = json.dumps(dict(config), default=_spell_value)
    else:
        kind = type(config).__name__
        raise TypeError(f"config= is a mapping, a config of transformers or a path, not a {kind}")
    copy: Config = json.loads(text)
    copy.pop("_name_or_path", None)  # It may be a path on this machine.
    return copy


def _spell_value(value: Any) -> Any:
    """Spell what JSON lacks, and a config in memory often has."""
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"config= holds a {type(value).__name__}, which JSON cannot store")
