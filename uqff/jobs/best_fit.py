"""The assignment for `--size` and `--bits`: the types that fit, and lose least of the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from uqff.errors import ArgumentError
from uqff.jobs.assignment import Assignment, LayerType, Planning
from uqff.jobs.budgets import Budget
from uqff.jobs.costs import Candidate, Costs, Menu, list_candidate_types
from uqff.jobs.knapsack import Option, choose_options
from uqff.jobs.pins import Pin
from uqff.targets.target import Arrangement, Target

_SPARE_SHARE = 125  # A choice should leave no more than one byte in so many unused.


@dataclass
class BestFit(Assignment):
    """Every layer gets the type of its pin, or else the one that serves the whole model best.

    Attributes:
        costs: None in a trial before calibrating, which takes the smallest types.
        limit: How many bytes the budget allows. `assign` sets it.
        predicted_kl: What the chosen types cost, if any cost was measured. `assign` sets it.
    """

    checks_values = True

    budget: Budget
    pins: Sequence[Pin]
    costs: Costs | None
    limit: int = field(default=0, init=False)
    predicted_kl: float | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return self.budget.name

    def assign(
        self, arrangement: Arrangement, target: Target[Any], planning: Planning
    ) -> dict[str, LayerType]:
        candidates = list_candidate_types(arrangement, target, self.pins)
        smallest_types = {key: types[0] for key, types in candidates.items()}
        smallest = planning.summarize(smallest_types)
        self.limit = self.budget.find_limit(smallest)
        spare_nbytes = self.limit - self.budget.count_nbytes(smallest)
        if spare_nbytes < 0:
            model = "with these pins, the model" if self.pins else "the model"
            raise ArgumentError(
                f"{model} does not fit into {self.name}; "
                f"the smallest possible size is {self.budget.describe_least(smallest)}"
            )
        if self.costs is None:
            return smallest_types

        menus = self.costs.list_menus(arrangement.layers, candidates, planning)
        chosen = self._choose(menus, spare_nbytes, planning)
        if chosen is None:
            return smallest_types
        costs = [chosen[key].cost for key, menu in menus.items() if menu.is_measured]
        self.predicted_kl = math.fsum(costs) if costs else None
        return _select_types(chosen)

    def _choose(
        self, menus: Mapping[str, Menu], spare_nbytes: int, planning: Planning
    ) -> dict[str, Candidate] | None:
        """Choose by the weights' sizes, and again with less room if the files come out too large.

        Headers, padding and the number of shards all depend on the types. So only the target's own
        layout of a choice tells its size.
        """
        options = [[Option(c.nbytes, c.cost) for c in menu.candidates] for menu in menus.values()]
        least = sum(menu[0].nbytes for menu in options)
        room = least + spare_nbytes
        while True:
            numbers = choose_options(options, room, room - self.limit // _SPARE_SHARE)
            chosen = {key: menus[key].candidates[n] for key, n in zip(menus, numbers, strict=True)}
            nbytes = sum(candidate.nbytes for candidate in chosen.values())
            summary = planning.summarize(_select_types(chosen))
            excess = self.budget.count_nbytes(summary) - self.limit
            if excess <= 0:
                return chosen
            if nbytes == least:  # Another type of the same size needs a longer header.
                return None
            room = max(least, nbytes - excess)


def _select_types(chosen: Mapping[str, Candidate]) -> dict[str, LayerType]:
    return {key: candidate.type for key, candidate in chosen.items()}
