"""What a tensor is for, in words that hold for every architecture and every format."""

from enum import Enum, auto
from typing import NamedTuple


class Tower(Enum):
    """The part of a model that a tensor belongs to."""

    TEXT = auto()
    VISION = auto()
    AUDIO = auto()
    PROJECTOR = auto()  # carries another tower's output into the text model


class Role(Enum):
    """What a tensor does. A weight and its bias have the same role."""

    EMBEDDING = auto()  # of tokens
    PER_BLOCK_EMBEDDING = auto()  # of tokens again, with a slice for each block
    POSITION_TABLE = auto()  # a learned embedding of positions or of token types
    OTHER_EMBEDDING = auto()
    HEAD = auto()

    QUERY = auto()
    KEY = auto()
    VALUE = auto()
    QUERY_KEY_VALUE = auto()
    ATTENTION_OUTPUT = auto()
    LATENT_QUERY_DOWN = auto()
    LATENT_QUERY_UP = auto()
    LATENT_KEY_VALUE_DOWN = auto()
    LATENT_KEY_VALUE_UP = auto()
    OTHER_ATTENTION = auto()
    RECURRENT = auto()  # a part of a Mamba, linear-attention or convolution module

    GATE = auto()
    UP = auto()
    GATE_UP = auto()  # the gate's rows, and then the up projection's
    DOWN = auto()
    OTHER_MLP = auto()

    ROUTER = auto()
    EXPERT_GATE = auto()
    EXPERT_UP = auto()
    EXPERT_GATE_UP = auto()
    EXPERT_DOWN = auto()
    SHARED_ROUTER = auto()  # weighs the shared expert, which every token passes through
    SHARED_GATE = auto()
    SHARED_UP = auto()
    SHARED_GATE_UP = auto()
    SHARED_DOWN = auto()
    OTHER_EXPERT = auto()

    ATTENTION_NORM = auto()  # before attention
    POST_ATTENTION_NORM = auto()  # of attention's output, before it joins the residual stream
    MLP_NORM = auto()  # before the MLP
    POST_MLP_NORM = auto()
    QUERY_NORM = auto()
    KEY_NORM = auto()
    FINAL_NORM = auto()
    OTHER_NORM = auto()

    OTHER = auto()


EMBEDDINGS = frozenset(
    {Role.EMBEDDING, Role.PER_BLOCK_EMBEDDING, Role.POSITION_TABLE, Role.OTHER_EMBEDDING}
)
ATTENTION = frozenset(
    {
        Role.QUERY,
        Role.KEY,
        Role.VALUE,
        Role.QUERY_KEY_VALUE,
        Role.ATTENTION_OUTPUT,
        Role.LATENT_QUERY_DOWN,
        Role.LATENT_QUERY_UP,
        Role.LATENT_KEY_VALUE_DOWN,
        Role.LATENT_KEY_VALUE_UP,
        Role.OTHER_ATTENTION,
    }
)
MLP = frozenset({Role.GATE, Role.UP, Role.GATE_UP, Role.DOWN, Role.OTHER_MLP})
ROUTERS = frozenset({Role.ROUTER, Role.SHARED_ROUTER})
ROUTED_EXPERTS = frozenset(
    {Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_GATE_UP, Role.EXPERT_DOWN}
)
SHARED_EXPERTS = frozenset(
    {Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_GATE_UP, Role.SHARED_DOWN}
)
EXPERTS = ROUTED_EXPERTS | SHARED_EXPERTS | {Role.OTHER_EXPERT}
NORMS = frozenset(role for role in Role if role.name.endswith("_NORM"))


class Place(NamedTuple):
    """Where a tensor stands in its model."""

    role: Role
    block: int | None = None  # the number of its block in the text model, if it is in one
    tower: Tower = Tower.TEXT
