"""What each layer would cost in each type that it may have, in bytes and in KL divergence.

The sensitivities from `uqff calibrate` turn a layer's rounding errors into KL divergence. A layer
without any gets a *rough* cost: the relative error of its output, times what such an error usually
costs in a layer of its role. That is the case for a vision tower, and for every layer if the
importance matrix comes from another program.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from uqff.architectures.roles import EXPERTS, MLP, ROUTERS, Place, Role, Tower
from uqff.core.arrange import take_half
from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import ArgumentError, InvalidError, UqffError, collect_faults, quote, warn
from uqff.execution.workers import Crew, choose_thread_count
from uqff.formats.sensitivities import TIED_HEAD, Sensitivities, Sensitivity
from uqff.jobs.assignment import LayerType, Planning, add_even_importance, add_importance
from uqff.jobs.importance import ImportanceMatrix
from uqff.jobs.pins import Pin, apply_pins, find_layer_codec
from uqff.jobs.row_sample import RowSample
from uqff.quant.codec import Codec
from uqff.quant.dtypes import F16
from uqff.sources.plain import make_plain
from uqff.sources.samples import is_remote
from uqff.targets.target import Arrangement, Layer, Target

_REMOTE_THREADS = 16  # Each spends most of its time waiting for rows.

# What a relative error in a layer's output costs, beside the same in a query projection. These
# follow the sensitivities of SmolLM2-135M and granite-4.0-350m, which agree within a factor of two.
_ROUGH_COSTS = {
    **dict.fromkeys((Role.KEY, Role.VALUE, Role.LATENT_KEY_VALUE_UP), 1.5),
    **dict.fromkeys((*MLP, *EXPERTS), 3.0),
    Role.QUERY_KEY_VALUE: 4.0,
    **dict.fromkeys((Role.GATE_UP, Role.EXPERT_GATE_UP, Role.SHARED_GATE_UP), 6.0),
    Role.EMBEDDING: 10.0,
    Role.HEAD: 70.0,
}
_OUTER_BLOCK_FACTOR = 2.5  # for the first two blocks and the last
_MOST_MEDIANS = 100  # see `_make_rough_factors`
_HALVES = {Role.GATE: 0, Role.UP: 1}  # of a fused matrix that a target has split


class Candidate(NamedTuple):
    """One type for one layer."""

    type: LayerType
    nbytes: int
    cost: float


class Menu(NamedTuple):
    """The types that are worth considering for a layer."""

    candidates: list[Candidate]  # from the smallest on, each with a lower cost than the one before
    is_measured: bool  # whether the costs are KL divergences, and not rough ones


class _Estimate(NamedTuple):
    costs: list[float]
    rough_costs: list[float]  # known for every layer, so that the two kinds can be put on one scale
    is_measured: bool


def list_candidate_types(
    arrangement: Arrangement, target: Target[Any], pins: Sequence[Pin]
) -> dict[str, list[LayerType]]:
    """Return the types that each layer may have, from the smallest on. No weight is read."""
    if not target.budget_types:
        raise ArgumentError("--size and --bits (size=, bits=) do not apply to this format; use -t")
    pinned, candidates = apply_pins(pins, arrangement.layers), {}
    for key, layer in arrangement.layers.items():
        if (pin := pinned.get(key)) is not None:
            codec, reason = target.find_nearest_type(arrangement, layer, pin, is_pinned=True)
            candidates[key] = [LayerType(codec, pin, reason)]
            continue
        # An error in a router may send a token to another expert, which no sensitivity foresees.
        names = () if layer.place.role in ROUTERS else target.budget_types
        dense = "f16" if layer.weight.dtype == F16 else "bf16"
        codecs = map(find_layer_codec, (*names, dense))
        choices = [target.find_nearest_type(arrangement, layer, codec) for codec in codecs]
        usable = [codec for codec, reason in choices if reason is None] or [choices[-1].codec]
        usable.sort(key=lambda codec: measure_weight(layer, codec))
        candidates[key] = [LayerType(codec, codec) for codec in usable]
    return candidates


def measure_weight(layer: Layer, codec: Codec) -> int:
    """Return the bytes that a layer's weight takes in a type."""
    return sum(part.nbytes for part in codec.parts(layer.weight.shape).values())


class Costs:
    """Estimates the costs of a job's layers once, however many budgets ask.

    Args:
        importances: What guides the encoders.
        sensitivities: Those that the same file holds, if it has any.
        threads: How many threads encode the samples.
    """

    def __init__(
        self,
        importances: ImportanceMatrix,
        sensitivities: Sensitivities | None,
        threads: int | None,
    ) -> None:
        self._importances = importances
        self._sensitivities = {} if sensitivities is None else sensitivities.layers
        self._threads = threads
        self._menus: dict[str, Menu] = {}

    def list_menus(
        self,
        layers: Mapping[str, Layer],
        candidates: Mapping[str, list[LayerType]],
        planning: Planning,
    ) -> dict[str, Menu]:
        """Return each layer's menu, given the result of `list_candidate_types`."""
        if self._menus:
            return self._menus
        types = {
            key: [self._guide(choice, key, layer) for choice in candidates[key]]
            for key, layer in layers.items()
        }
        estimates = self._estimate_all(layers, types, self._find_plain_views(planning))
        self._warn_of_rough_layers(layers, estimates)
        scale = _find_rough_scale(list(estimates.values()))
        for key, (costs, _, is_measured) in estimates.items():
            scaled = costs if is_measured else [scale * cost for cost in costs]
            self._menus[key] = Menu(_drop_dominated(layers[key], types[key], scaled), is_measured)
        return self._menus

    def _guide(self, choice: LayerType, key: str, layer: Layer) -> LayerType:
        return add_even_importance(add_importance(choice, key, layer, self._importances), layer)

    def _find_plain_views(self, planning: Planning) -> Mapping[str, View]:
        """Return the tensors that the sensitivities speak of, which a target may have changed."""
        plain: Model | None = planning.plain
        if plain is None and self._sensitivities:
            # A GGUF of an unknown architecture has no plain form, and is repacked all the same.
            with contextlib.suppress(UqffError), collect_faults():
                plain = make_plain(planning.stored)
        return {} if plain is None else plain.views

    def _estimate_all(
        self,
        layers: Mapping[str, Layer],
        types: Mapping[str, list[LayerType]],
        plain_views: Mapping[str, View],
    ) -> dict[str, _Estimate]:
        names_by_origins = {tuple(view.origins()): name for name, view in plain_views.items()}
        is_tied = all(layer.place.role != Role.HEAD for layer in layers.values())
        last_block = max(layer.place.block or 0 for layer in layers.values())
        estimates = {}

        def estimate(key: str) -> int:
            layer, name = layers[key], f"{key}.weight"
            if name not in plain_views:  # The target has renamed it, and may have split it.
                name = names_by_origins.get(tuple(layer.weight.origins()), name)
            roles = [layer.place.role]
            if is_tied and layer.place == (Role.EMBEDDING, None, Tower.TEXT):
                roles.append(Role.HEAD)
            view, factors = self._read_factors(layer, name, plain_views.get(name), roles)
            usual_cost = _find_usual_cost(layer.place, roles, last_block)
            estimates[key] = _estimate_layer(view, factors, types[key], usual_cost)
            return 0

        threads = choose_thread_count(self._threads)
        if self._threads is None and any(is_remote(layer.weight) for layer in layers.values()):
            threads = max(threads, _REMOTE_THREADS)
        Crew(layers, estimate).run(threads)
        return {key: estimates[key] for key in layers}

    def _read_factors(
        self, layer: Layer, name: str, plain_view: View | None, roles: list[Role]
    ) -> tuple[View, list[Sensitivity]]:
        """Return a layer as the sensitivities know it, with those of them that apply to it.

        A target may multiply a matrix or reorder its rows. That changes what a given error costs,
        but not what storing the matrix costs. So errors are measured in the plain model's matrix.
        """
        if name not in self._sensitivities:
            return layer.weight, []
        view = plain_view or layer.weight
        is_also_head = Role.HEAD in roles[1:] and TIED_HEAD in self._sensitivities
        factors = [self._sensitivities[each]() for each in [name, TIED_HEAD][: 1 + is_also_head]]
        for rows, columns in factors:
            shape = (len(rows), rows.shape[1], columns.shape[1])
            if shape[1:] != view.shape[-2:] or shape[0] not in (1, math.prod(view.shape[:-2])):
                message = (
                    f"its sensitivity is for the shape {list(shape[shape[0] == 1 :])}, and the "
                    f"tensor has {list(view.shape)}; is the matrix from another model?"
                )
                raise InvalidError(
                    "imatrix-fits", message, file=self._importances.name, tensor=name
                )
        if view.shape == layer.weight.shape:
            return view, factors
        half = _HALVES.get(layer.place.role)
        if half is None or take_half(view, half).shape != layer.weight.shape:
            return layer.weight, []
        halves = [Sensitivity(np.hsplit(rows, 2)[half], columns) for rows, columns in factors]
        return take_half(view, half), halves

    def _warn_of_rough_layers(
        self, layers: Mapping[str, Layer], estimates: Mapping[str, _Estimate]
    ) -> None:
        name, advice = self._importances.name, "uqff calibrate measures what each layer costs"
        rough = [
            key
            for key, layer in layers.items()
            if layer.place.tower == Tower.TEXT and not estimates[key].is_measured
        ]
        if not self._sensitivities:
            warn(f"{name} has no sensitivities, so the choice of types is rougher; {advice}")
        elif rough:
            which = quote(rough[0]) + (f" and {len(rough) - 1:,} more" if rough[1:] else "")
            warn(f"{name} has no sensitivity for {which}, so their choice of types is rougher")


def _find_usual_cost(place: Place, roles: list[Role], last_block: int) -> float:
    """Return what a relative error usually costs in such a layer."""
    cost = math.fsum(_ROUGH_COSTS.get(role, 1.0) for role in roles)
    return cost * _OUTER_BLOCK_FACTOR if place.block in (0, 1, last_block) else cost


def _estimate_layer(
    view: View, factors: list[Sensitivity], types: list[LayerType], usual_cost: float
) -> _Estimate:
    """Encode a sample of a matrix in each type. Without factors the costs are rough ones."""
    sample = RowSample(view, factors or [_make_rough_factors(view, types)])
    errors = [
        0.0 if choice.codec == view.codec else sample.weigh_error(choice.codec, choice.importance)
        for choice in types
    ]
    signal = sample.weigh_values() or 1.0
    rough_costs = [usual_cost * error / signal for error in errors]
    if not factors:
        return _Estimate(rough_costs, rough_costs, is_measured=False)
    return _Estimate([error / 2 for error in errors], rough_costs, is_measured=True)


def _make_rough_factors(view: View, types: list[LayerType]) -> Sensitivity:
    """Weigh all rows alike, and the columns by their importance if they have any.

    A few columns have huge inputs at a few tokens, and beside them any error would seem small. So
    no column counts for more than a multiple of the median one.
    """
    height, width = view.shape[-2:]
    importances = (choice.importance for choice in types if choice.importance is not None)
    columns = next(importances, np.ones(width, np.float32)).reshape(-1, width)
    medians = np.sort(columns)[:, width // 2, None].astype(np.float64)
    ceilings = np.where(medians > 0, _MOST_MEDIANS * medians, np.inf)
    rows = np.ones((len(columns), height), np.float32)
    return Sensitivity(rows, np.minimum(columns, ceilings).astype(np.float32))


def _find_rough_scale(estimates: list[_Estimate]) -> float:
    """Return the factor that makes the rough cost of a middling layer equal its measured one."""
    ratios = sorted(
        costs[0] / rough_costs[0]
        for costs, rough_costs, is_measured in estimates
        if is_measured and rough_costs[0]
    )
    return ratios[len(ratios) // 2] if ratios else 1.0


def _drop_dominated(layer: Layer, types: list[LayerType], costs: list[float]) -> list[Candidate]:
    """Keep the types that cost less than every other one of at most their size."""

    def list_all() -> Iterator[Candidate]:
        for choice, cost in zip(types, costs, strict=True):
            yield Candidate(choice, measure_weight(layer, choice.codec), cost)

    kept: list[Candidate] = []
    for candidate in sorted(list_all(), key=lambda each: (each.nbytes, each.cost)):
        if not kept or candidate.cost < kept[-1].cost:
            kept.append(candidate)
    return kept
