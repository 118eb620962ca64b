"""The attention and MLP modules that several families share.

Each is a `Module`: called with a config and a block's number, it lists its parts. A *switch* is
either the key of a flag in the config, or True or False where the architecture leaves no choice.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from uqff.architectures.parts import (
    NAMED_PROJECTIONS,
    NUMBERED_PROJECTIONS,
    Experts,
    Linear,
    ModulePart,
    Parameter,
    list_norm,
)
from uqff.architectures.roles import Role
from uqff.architectures.settings import Settings
from uqff.limits import MAX_BLOCKS_OR_EXPERTS

Switch: TypeAlias = str | bool

_DENSE_ROLES = (Role.GATE, Role.UP, Role.DOWN)
_SHARED_ROLES = (Role.SHARED_GATE, Role.SHARED_UP, Role.SHARED_DOWN)


@dataclass(frozen=True)
class Attention:
    """Grouped-query attention, with a matrix each for queries, keys and values."""

    bias: Switch = False
    output_bias: Switch | None = None  # None: the same as `bias`
    output_name: str = "o_proj"
    head_norms: Switch = False  # RMS norms of the queries and the keys, each `head_dim` wide
    head_norm_names: tuple[str, str] = ("q_norm", "k_norm")
    head_layer_norms: Switch = False  # the same with a bias, under other names
    is_gated: bool = False  # the query matrix has as many rows again, for a gate on the output
    has_sinks: bool = False  # each head has a learned logit that draws attention to nothing

    def __call__(self, settings: Settings, block: int) -> Iterator[ModulePart]:
        hidden, head_dim = settings.hidden, settings.head_dim
        query_width, key_width = settings.heads * head_dim, settings.kv_heads * head_dim
        query_rows = 2 * query_width if self.is_gated else query_width
        bias = settings.get_flag(self.bias)
        output_bias = bias if self.output_bias is None else settings.get_flag(self.output_bias)
        yield Linear("self_attn.q_proj", Role.QUERY, query_rows, hidden, bias)
        yield Linear("self_attn.k_proj", Role.KEY, key_width, hidden, bias)
        yield Linear("self_attn.v_proj", Role.VALUE, key_width, hidden, bias)
        output = f"self_attn.{self.output_name}"
        yield Linear(output, Role.ATTENTION_OUTPUT, hidden, query_width, output_bias)
        sides = zip("qk", self.head_norm_names, (Role.QUERY_NORM, Role.KEY_NORM), strict=True)
        for side, norm_name, role in sides:
            if settings.get_flag(self.head_norms):
                yield from list_norm(f"self_attn.{norm_name}", role, head_dim)
            if settings.get_flag(self.head_layer_norms):
                width = hidden // settings.heads
                yield from list_norm(f"self_attn.{side}_layernorm", role, width, has_bias=True)
        if self.has_sinks:
            yield Parameter("self_attn.sinks", Role.OTHER_ATTENTION, (settings.heads,))


@dataclass(frozen=True)
class GatedMlp:
    """The usual MLP of three matrices: gate, up and down."""

    bias: Switch = False

    def __call__(self, settings: Settings, block: int) -> Iterator[ModulePart]:
        width, bias = settings.get_size("intermediate_size"), settings.get_flag(self.bias)
        return list_dense_mlp("mlp", settings, width, bias)


@dataclass(frozen=True)
class UngatedMlp:
    """An MLP of two matrices, whose names differ from family to family."""

    up_name: str
    down_name: str
    bias: Switch

    def __call__(self, settings: Settings, block: int) -> Iterator[ModulePart]:
        width, bias = settings.get_size("intermediate_size"), settings.get_flag(self.bias)
        yield Linear(f"mlp.{self.up_name}", Role.UP, width, settings.hidden, bias)
        yield Linear(f"mlp.{self.down_name}", Role.DOWN, settings.hidden, width, bias)


def list_fused_mlp(settings: Settings, block: int) -> Iterator[ModulePart]:
    """List a gated MLP whose gate and up projections are one matrix."""
    width = settings.get_size("intermediate_size")
    yield Linear("mlp.gate_up_proj", Role.GATE_UP, 2 * width, settings.hidden)
    yield Linear("mlp.down_proj", Role.DOWN, settings.hidden, width)


def list_numbered_experts(settings: Settings, block: int) -> Iterator[ModulePart]:
    """List a mixture of experts as Mixtral names it, with the matrices w1, w2 and w3."""
    number = settings.get_size("num_local_experts", most=MAX_BLOCKS_OR_EXPERTS)
    hidden, width = settings.hidden, settings.get_size("intermediate_size")
    yield Linear("block_sparse_moe.gate", Role.ROUTER, number, hidden)
    yield Experts("block_sparse_moe.experts", number, hidden, width, NUMBERED_PROJECTIONS)


def list_routed_experts(settings: Settings, number: int) -> Iterator[ModulePart]:
    """List a router and its experts as Qwen and DeepSeek name them."""
    width = settings.get_size("moe_intermediate_size")
    yield Linear("mlp.gate", Role.ROUTER, number, settings.hidden)
    yield Experts("mlp.experts", number, settings.hidden, width, NAMED_PROJECTIONS)


def list_dense_mlp(
    key: str, settings: Settings, width: int, has_bias: bool = False
) -> Iterator[ModulePart]:
    """List a gated MLP under any key and of any width."""
    return _list_gated_mlp(key, _DENSE_ROLES, settings.hidden, width, has_bias)


def list_shared_expert(
    key: str, settings: Settings, width: int, has_bias: bool = False
) -> Iterator[ModulePart]:
    """List the gated MLP that every token passes through, beside the routed experts."""
    return _list_gated_mlp(key, _SHARED_ROLES, settings.hidden, width, has_bias)


def _list_gated_mlp(
    key: str, roles: tuple[Role, Role, Role], hidden: int, width: int, has_bias: bool
) -> Iterator[ModulePart]:
    gate, up, down = roles
    yield Linear(f"{key}.gate_proj", gate, width, hidden, has_bias)
    yield Linear(f"{key}.up_proj", up, width, hidden, has_bias)
    yield Linear(f"{key}.down_proj", down, hidden, width, has_bias)
