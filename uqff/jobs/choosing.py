"""Giving each layer its type, from the default, the pins and what the target can hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from uqff.core.recode import Finite, uses_importance
from uqff.core.tensor import encode_view, find_importance_misfit
from uqff.core.view import View
from uqff.errors import InvalidError, quote, warn
from uqff.models.pins import Pin
from uqff.models.policy import Fit, fitted, promoted
from uqff.quant.codec import Codec, Importance, Shape


@dataclass(frozen=True, slots=True)
class QuantizedLayer:
    name: str  # without ".weight"
    variant: str  # the default type of its shard set
    shape: Shape
    requested: str  # after promotion and pins
    type: str
    nbytes: int
    reason: str | None  # why `type` is not `requested`
    importance: (
        bool | None
    )  # whether the importance matrix had an entry; None without one, or if the type takes none


class Importances(Protocol):
    name: str

    def for_layer(self, key: str) -> Importance | None: ...


@dataclass(slots=True)
class Chooser:
    pins: Sequence[Pin]  # the last that matches wins
    importances: Importances | None
    layers: list[QuantizedLayer] = field(default_factory=list)
    _matched: set[int] = field(default_factory=set)

    def quantized(self, key: str, weight: View, default: Codec, fit: Fit = fitted) -> View:
        """Return the layer's weight in its type, and note the choice in `layers`."""
        matching = [number for number, pin in enumerate(self.pins) if pin.matches(key)]
        self._matched.update(matching)
        requested = self.pins[matching[-1]].codec if matching else promoted(key, default)
        codec, reason = fit(weight, requested, pinned=bool(matching))
        importance, guided = None, None
        if (
            self.importances is not None
            and codec != weight.codec
            and uses_importance(codec, weight)
        ):
            importance = self.importances.for_layer(key)
            guided = importance is not None
            if importance is not None and (
                cause := find_importance_misfit(importance, weight.shape)
            ):
                message = f"{cause}; is the matrix from another model?"
                raise InvalidError(
                    "imatrix-fits", message, file=self.importances.name, tensor=f"{key}.weight"
                )
        view = encode_view(weight, codec, importance)
        choice = QuantizedLayer(
            key, default.name, view.shape, requested.name, codec.name, view.nbytes, reason, guided
        )
        self.layers.append(choice)
        return Finite(view) if view.is_dense else view

    def warn_of_surprises(self) -> None:
        for number, pin in enumerate(self.pins):
            if number not in self._matched:
                warn(f"the selector {quote(pin.selector)} matches no layer")
        if self.importances is not None and not any(layer.importance for layer in self.layers):
            warn(
                f"{self.importances.name} guides no layer: it has no entry for one whose type can use it"
            )


def checked(name: str, view: View) -> View:
    """Refuse NaN and infinity in a parameter that stays dense. Other buffers, such as masks, may hold them."""
    return Finite(view) if view.dtype.is_float and name.endswith((".weight", ".bias")) else view
