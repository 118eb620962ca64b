"""Turning a model into its stand-in for mistral.rs, and an export of one back into the model.

The stand-in's config keeps the values that it has replaced, under a key of ours.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from uqff.architectures.classifier import Classifier
from uqff.architectures.registry import find_architecture, read_settings
from uqff.architectures.roles import Role
from uqff.architectures.stand_in import StandIn
from uqff.core.arrange import Concat, take_half
from uqff.core.model import Config, Model
from uqff.core.view import Derived, View
from uqff.errors import InvalidError
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32
from uqff.storage.buffers import Bytes

REPLACED = "_uqff_replaced"
"""Our key in a stand-in's config. Its null values stand for keys that the model did not have."""


class _Multiplied(Derived):
    """Another view's values times a factor, in float32."""

    __slots__ = ("factor",)

    def __init__(self, base: View, factor: float) -> None:
        super().__init__(base, base.shape, Dense(F32))
        self.factor = np.float64(factor)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        with np.errstate(all="ignore"):
            values = self.base.read_values(start, stop, F32).view("<f4") * self.factor
            return {DATA: values.astype("<f4").view(np.uint8)}


def find_stand_in(config: Config | None) -> StandIn | None:
    """Return the stand-in that a config's model needs, unless it needs none or is one."""
    architecture = find_architecture(config)
    if config is not None and architecture is not None and REPLACED not in config:
        with contextlib.suppress(InvalidError):  # other checks report a config that makes no sense
            return architecture.stand_in(read_settings(config))
    return None


def make_stand_in(model: Model, *, may_change_values: bool = True) -> Model:
    """Return a model's stand-in, and note that as a repair. A model without one is unchanged."""
    stand_in = find_stand_in(model.config)
    if model.config is None or stand_in is None:
        return model
    if stand_in.changes_values and not may_change_values:
        return model
    views: dict[str, View] = {}
    for name, view in _multiply(model, stand_in.factors).items():
        views |= _rename_and_split(stand_in, name, view)
    weights = (name for key in model.layers for name in _list_new_names(stand_in, f"{key}.weight"))
    layers = frozenset(name.removesuffix(".weight") for name in weights)
    replaced = {key: model.config.get(key) for key in stand_in.config}
    config = model.config | stand_in.config | {REPLACED: replaced}
    model = replace(model, views=views, layers=layers, config=config)
    return model.note_repair("the model", f"wrote it {stand_in.change}, as {stand_in.cause}")


def undo_stand_in(export: Model) -> Model:
    """Return the model that an export stands in for. Any other export stays as it is."""
    replaced = (export.config or {}).get(REPLACED)
    if export.config is None or not isinstance(replaced, dict):
        return export
    gone = {REPLACED, *(key for key, value in replaced.items() if value is None)}
    config = {key: value for key, value in (export.config | replaced).items() if key not in gone}
    stand_in = find_stand_in(config)
    if stand_in is None:
        return export
    model = replace(export, views=_join_and_rename_back(stand_in, export.views), config=config)
    inverses = {role: 1 / factor for role, factor in stand_in.factors.items()}
    return replace(model, views=_multiply(model, inverses))


def _multiply(model: Model, factors: Mapping[Role, float]) -> dict[str, View]:
    classifier, views = Classifier(model), dict(model.views)
    for name, view in model.views.items():
        factor = factors.get(classifier.find_place(name).role, 1)
        if factor != 1:
            views[name] = _Multiplied(view, factor)
    return views


def _list_new_names(stand_in: StandIn, name: str) -> list[str]:
    for piece, halves in stand_in.splits.items():
        if piece in name:
            return [name.replace(piece, half) for half in halves]
    for piece, new_piece in stand_in.renames.items():
        name = name.replace(piece, new_piece)
    return [name]


def _rename_and_split(stand_in: StandIn, name: str, view: View) -> dict[str, View]:
    new_names = _list_new_names(stand_in, name)
    if len(new_names) == 1:
        return {new_names[0]: view}
    if len(view.shape) != 2 or view.shape[0] % 2 or not view.size:
        return {name: view}  # the check against the config has told of it
    return {new_name: take_half(view, which) for which, new_name in enumerate(new_names)}


def _join_and_rename_back(stand_in: StandIn, stored: Mapping[str, View]) -> dict[str, View]:
    views = {}
    for name, view in stored.items():
        for piece, new_piece in stand_in.renames.items():
            name = name.replace(new_piece, piece)
        views[name] = view
    for piece, (first_piece, second_piece) in stand_in.splits.items():
        for name in [name for name in views if first_piece in name]:
            second_name = name.replace(first_piece, second_piece)
            first, second = views[name], views.get(second_name)
            if second is not None and first.shape and first.shape == second.shape:
                shape = (2 * first.shape[0], *first.shape[1:])
                views[name.replace(first_piece, piece)] = Concat([first, second], shape)
                del views[name], views[second_name]
    return views
