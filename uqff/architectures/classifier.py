"""Telling the role of any tensor of a model: by its description, or else by a guess."""

import contextlib

from uqff.architectures.blueprint import draw_blueprint_of
from uqff.architectures.experts import name_stack
from uqff.architectures.guessing import guess_place
from uqff.architectures.parts import strip_leaf
from uqff.architectures.registry import find_architecture
from uqff.architectures.roles import Place, Tower
from uqff.core.model import Model
from uqff.errors import InvalidError


class Classifier:
    """Knows the place of each tensor of one model. Without a model it can only guess."""

    def __init__(self, model: Model | None = None) -> None:
        self._places: dict[str, Place] = {}
        self._towers: dict[str, Tower] = {}
        architecture = None if model is None else find_architecture(model.config)
        if model is None or architecture is None:
            return
        self._towers = dict(architecture.towers)
        # Other checks report a config that cannot be followed. Roles are needed all the same.
        with contextlib.suppress(InvalidError):
            blueprint = draw_blueprint_of(model)
            self._places = {} if blueprint is None else blueprint.list_places()

    def find_place(self, name: str) -> Place:
        """Return the role, block and tower of a tensor, given its name or its key."""
        key = strip_leaf(name_stack(name))
        if key in self._places:
            return self._places[key]
        guess = guess_place(key)
        for prefix, tower in self._towers.items():
            if key.startswith(prefix):
                return Place(guess.role, None, tower)
        return guess
