"""The parts that a description lists: matrices, other tensors and groups of experts.

A *key* is a tensor's name without `.weight` or `.bias`. Within a block, keys and names are given
without the block's prefix, as `self_attn.q_proj`.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

from uqff.architectures.roles import Role
from uqff.architectures.settings import Settings
from uqff.quant.codec import Shape

PROJECTION_ROLES = {
    "gate_proj": Role.EXPERT_GATE,
    "up_proj": Role.EXPERT_UP,
    "down_proj": Role.EXPERT_DOWN,
}
"""The three matrices of an expert, under the names that their stacks have."""

NAMED_PROJECTIONS = {name: name for name in PROJECTION_ROLES}
NUMBERED_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class ExpertForm(Enum):
    """How a checkpoint holds the experts of one block."""

    SEPARATE = auto()  # `experts.0.gate_proj.weight` and so on
    NUMBERED = auto()  # the same, with the matrices named w1, w3 and w2
    FUSED = auto()  # `experts.gate_up_proj`, with the gate's rows first, and `experts.down_proj`
    TRANSPOSED = auto()  # fused, and each matrix transposed
    INTERLEAVED = auto()  # transposed, with biases, and the gate alternates with the up projection

    @property
    def is_fused(self) -> bool:
        return self not in (ExpertForm.SEPARATE, ExpertForm.NUMBERED)


class Parameter(NamedTuple):
    """One tensor of any shape, under its whole name."""

    name: str
    role: Role
    shape: Shape

    def list_tensors(self) -> Iterator[tuple[str, Shape]]:
        yield self.name, self.shape

    def list_roles(self) -> Iterator[tuple[str, Role]]:
        yield strip_leaf(self.name), self.role

    def count_tensors(self) -> int:
        return 1


class Linear(NamedTuple):
    """The matrix `key.weight`, and with `has_bias` the vector `key.bias`."""

    key: str
    role: Role
    rows: int
    columns: int
    has_bias: bool = False

    def list_tensors(self) -> Iterator[tuple[str, Shape]]:
        yield f"{self.key}.weight", (self.rows, self.columns)
        if self.has_bias:
            yield f"{self.key}.bias", (self.rows,)

    def list_roles(self) -> Iterator[tuple[str, Role]]:
        yield self.key, self.role

    def count_tensors(self) -> int:
        return 2 if self.has_bias else 1


class Experts(NamedTuple):
    """Gated MLPs under `key.0`, `key.1` and so on, of which a router picks a few for each token."""

    key: str
    number: int
    hidden: int
    width: int
    projections: Mapping[str, str]  # from the checkpoint's name for each matrix to its stack's

    def list_tensors(self) -> Iterator[tuple[str, Shape]]:
        shapes = {name: self.get_shape(stack) for name, stack in self.projections.items()}
        for expert in range(self.number):
            for name, shape in shapes.items():
                yield f"{self.key}.{expert}.{name}.weight", shape

    def list_roles(self) -> Iterator[tuple[str, Role]]:
        """Give the roles under the keys of the stacks, which stand for all the experts."""
        return ((f"{self.key}.{stack}", role) for stack, role in PROJECTION_ROLES.items())

    def count_tensors(self) -> int:
        return self.number * len(self.projections)

    def get_shape(self, stack: str) -> Shape:
        """Return the shape of one expert's matrix in the stack of this name."""
        return (self.hidden, self.width) if stack == "down_proj" else (self.width, self.hidden)


class FusedExperts(NamedTuple):
    """The same in two tensors, `key.gate_up_proj` and `key.down_proj`."""

    key: str
    number: int
    hidden: int
    width: int
    is_transposed: bool = False

    def list_tensors(self) -> Iterator[tuple[str, Shape]]:
        shapes = {
            "gate_up_proj": (2 * self.width, self.hidden),
            "down_proj": (self.hidden, self.width),
        }
        for name, shape in shapes.items():
            yield (
                f"{self.key}.{name}",
                (self.number, *(shape[::-1] if self.is_transposed else shape)),
            )

    def list_roles(self) -> Iterator[tuple[str, Role]]:
        yield f"{self.key}.gate_up_proj", Role.EXPERT_GATE_UP
        yield from ((f"{self.key}.{stack}", role) for stack, role in PROJECTION_ROLES.items())

    def count_tensors(self) -> int:
        return 2


class Spare(NamedTuple):
    """A weight that the model does not use. Some checkpoints hold it all the same."""

    key: str
    role: Role

    def list_tensors(self) -> Iterator[tuple[str, Shape]]:
        return iter(())

    def list_roles(self) -> Iterator[tuple[str, Role]]:
        yield self.key, self.role

    def count_tensors(self) -> int:
        return 0


ModulePart: TypeAlias = Parameter | Linear | Experts | FusedExperts | Spare

Module: TypeAlias = Callable[[Settings, int], Iterator[ModulePart]]
"""Lists the parts of one half of a block, given the config and the block's number."""


def strip_leaf(name: str) -> str:
    """Return the key of a tensor's name."""
    key, _, leaf = name.rpartition(".")
    return key if key and leaf in ("weight", "bias") else name


def list_norm(key: str, role: Role, width: int, has_bias: bool = False) -> Iterator[Parameter]:
    """List the tensors of an RMS norm, or with `has_bias` of a layer norm."""
    yield Parameter(f"{key}.weight", role, (width,))
    if has_bias:
        yield Parameter(f"{key}.bias", role, (width,))
