"""The form in which a family file says how to write a model that mistral.rs would not run rightly.

A *stand-in* is another model, which mistral.rs does run, and from which it computes exactly what
transformers computes from the first. `uqff.sources.stand_ins` makes one, and undoes it.
"""

from collections.abc import Mapping
from typing import NamedTuple

from uqff.architectures.roles import Role
from uqff.core.model import Config


class StandIn(NamedTuple):
    """How a stand-in differs from its model. Every difference can be undone.

    Attributes:
        cause: Why mistral.rs cannot be given the model itself.
        change: What is done about it, to follow "wrote it".
        config: The keys that it has other values for.
        factors: What the tensors of each role are multiplied by.
        renames: Pieces of tensors' names, each with what replaces it.
        splits: The same for fused matrices, with one replacement for each half of the rows.
    """

    cause: str
    change: str
    config: Config
    factors: Mapping[Role, float] = {}
    renames: Mapping[str, str] = {}
    splits: Mapping[str, tuple[str, str]] = {}

    @property
    def changes_values(self) -> bool:
        return any(factor != 1 for factor in self.factors.values())
