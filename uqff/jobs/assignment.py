"""Assigning a type to every layer of a model. Each way of doing so is an `Assignment`."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from uqff.architectures.roles import Role
from uqff.core.model import Model
from uqff.core.recode import uses_importance
from uqff.core.tensor import find_importance_misfit
from uqff.errors import InvalidError, UnsupportedError
from uqff.jobs.importance import ImportanceMatrix
from uqff.jobs.pins import Pin, apply_pins
from uqff.jobs.summary import VariantSummary
from uqff.quant.codec import Codec, Importance
from uqff.quant.types import TYPES
from uqff.targets.target import Arrangement, Layer, Target

# The embedding and the head get more bits than the other layers, as they do in mistral.rs.
_PROMOTED_ROLES = (Role.EMBEDDING, Role.PER_BLOCK_EMBEDDING, Role.HEAD)
_PROMOTED = {
    **dict.fromkeys(("q2k", "q3k", "q4k", "q4_0", "q4_1", "iq4_nl", "iq4_xs"), "q6k"),
    **dict.fromkeys(("q5k", "q6k", "q8k", "q5_0", "q5_1", "q8_1"), "q8_0"),
    **dict.fromkeys(("afq2", "afq3", "afq4"), "afq6"),
    "afq6": "afq8",
}

# Without importance these types take their scales from a formula, which gives mistral.rs's bytes.
_SEARCHED_ONLY_WITH_IMPORTANCE = ("q4_0", "q4_1", "q5_0", "q5_1")


class LayerType(NamedTuple):
    """What one layer is to be stored as."""

    codec: Codec
    requested: Codec  # what the assignment wanted, before the target had its say
    reason: str | None = None  # why the layer does not get that, or does not keep its own type
    importance: Importance | None = None
    is_guided: bool | None = None  # None without an importance matrix, or if the type takes none


class Planning(NamedTuple):
    """What else the pipeline offers to an assignment."""

    stored: Model  # the source as it was opened
    plain: Model | None  # the same made plain, unless the target had no use for that
    summarize: Callable[[dict[str, LayerType]], VariantSummary]  # lays out files with these types


class Assignment(ABC):
    """Gives one variant of a model its types."""

    checks_values = False
    """Whether NaN and infinity are refused in the tensors that stay dense, too."""

    @property
    @abstractmethod
    def name(self) -> str | None:
        """The variant's name, or None to leave that to the target."""

    @property
    def mix(self) -> str | None:
        """llama.cpp's name for the mix that the types follow, or None if they follow none."""
        return None

    @abstractmethod
    def assign(
        self, arrangement: Arrangement, target: Target[Any], planning: Planning
    ) -> dict[str, LayerType]:
        """Return a type for each layer, by its key."""


@dataclass(frozen=True)
class KeepTypes(Assignment):
    """Every layer keeps its blocks. One that cannot is refused, unless there is a fallback."""

    fallback: Codec | None = None

    @property
    def name(self) -> None:
        return None

    def assign(
        self, arrangement: Arrangement, target: Target[Any], planning: Planning
    ) -> dict[str, LayerType]:
        types = {}
        for key, layer in arrangement.layers.items():
            codec, reason = layer.weight.codec, None
            if cause := target.explain_recoding(arrangement, layer):
                fallback = self._require_fallback(arrangement, key, cause)
                codec, also = target.find_nearest_type(arrangement, layer, fallback)
                reason = cause if also is None else f"{cause}, and {also}"
            elif layer.weight.is_dense:
                codec, reason = target.choose_dense_type(arrangement, layer.weight)
            types[key] = LayerType(codec, codec, reason)
        return types

    def _require_fallback(self, arrangement: Arrangement, key: str, cause: str) -> Codec:
        if self.fallback is not None:
            return self.fallback
        message = (
            f"{cause}; --fallback q8_0 (fallback=) re-encodes such layers, "
            "and --fallback f32 keeps their values"
        )
        file = arrangement.model.name
        raise UnsupportedError("type-kept", message, file=file, tensor=f"{key}.weight")


@dataclass(frozen=True)
class OneType(Assignment):
    """Every layer gets the default type or that of its pin, or else the nearest that can run."""

    checks_values = True

    default: Codec
    pins: Sequence[Pin] = ()
    importances: ImportanceMatrix | None = None
    promotes: bool = True  # whether the embedding and the head get more bits

    @property
    def name(self) -> str:
        return self.default.name

    def assign(
        self, arrangement: Arrangement, target: Target[Any], planning: Planning
    ) -> dict[str, LayerType]:
        pinned, types = apply_pins(self.pins, arrangement.layers), {}
        for key, layer in arrangement.layers.items():
            pin = pinned.get(key)
            requested = pin or self._choose_default(layer, target)
            codec, reason = target.find_nearest_type(
                arrangement, layer, requested, is_pinned=pin is not None
            )
            choice = LayerType(codec, requested, reason)
            types[key] = add_importance(choice, key, layer, self.importances)
        return types

    def _choose_default(self, layer: Layer, target: Target[Any]) -> Codec:
        promotes = self.promotes and target.promotes_embedding
        if promotes and layer.place.role in _PROMOTED_ROLES and self.default.name in _PROMOTED:
            return TYPES[_PROMOTED[self.default.name]]
        return self.default


def add_importance(
    choice: LayerType, key: str, layer: Layer, importances: ImportanceMatrix | None
) -> LayerType:
    """Let an importance matrix guide a layer that is encoded anew, if its type can use one."""
    is_copied = choice.codec == layer.weight.codec
    if importances is None or is_copied or not uses_importance(choice.codec, layer.weight):
        return choice
    importance = importances.read_entry(key, layer.place, *_list_source_keys(layer))
    if importance is not None and (cause := find_importance_misfit(importance, layer.weight.shape)):
        message = f"{cause}; is the matrix from another model?"
        raise InvalidError("imatrix-fits", message, file=importances.name, tensor=f"{key}.weight")
    return choice._replace(importance=importance, is_guided=importance is not None)


def _list_source_keys(layer: Layer) -> list[str]:
    """Return the layer's key before a target renamed it, unless it is joined from several."""
    names = [view.name for view in itertools.islice(layer.weight.origins(), 2)]
    return [name.removesuffix(".weight") for name in names if name and len(names) == 1]


def add_even_importance(choice: LayerType, layer: Layer) -> LayerType:
    """Weigh all columns alike, where that gains the search for the scales.

    This is for assignments that have no bytes of mistral.rs to match.
    """
    if choice.importance is not None or choice.codec.name not in _SEARCHED_ONLY_WITH_IMPORTANCE:
        return choice
    return choice._replace(importance=_make_even_importance(layer.weight.shape[-1]))


@functools.cache
def _make_even_importance(column_count: int) -> Importance:
    return np.ones(column_count, np.float32)
