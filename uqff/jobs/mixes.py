"""The named mixes of llama.cpp, such as Q4_K_M, as its build 9222 makes them.

A mix gives most layers one type, and more bits to those that suffer most from rounding. Each layer
gets its type in three steps:

1. The first of the mix's rules that applies to the layer names a type, or else the default holds.
2. A few exceptions hold in every mix that quantizes: for the head, and for two kinds of model.
3. A layer whose rows do not fit that type takes one with shorter blocks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from uqff.architectures.roles import ROUTED_EXPERTS, ROUTERS, Role, Tower
from uqff.errors import ArgumentError, quote
from uqff.jobs.assignment import (
    Assignment,
    LayerType,
    Planning,
    add_even_importance,
    add_importance,
)
from uqff.jobs.importance import ImportanceMatrix
from uqff.jobs.pins import Pin, apply_pins, find_layer_codec
from uqff.quant.codec import Codec
from uqff.quant.dtypes import BF16
from uqff.quant.names import normalize_type_name
from uqff.quant.types import TYPES
from uqff.targets.target import Arrangement, Layer, Target, TypeChoice

_VALUE = frozenset({Role.VALUE, Role.QUERY_KEY_VALUE, Role.LATENT_KEY_VALUE_UP})
_DOWN = frozenset({Role.DOWN, Role.EXPERT_DOWN, Role.SHARED_DOWN})
_OUTPUT = frozenset({Role.ATTENTION_OUTPUT})


class _Traits(NamedTuple):
    """What the rules need to know of the whole job."""

    block_count: int
    value_blocks: list[int]  # the blocks that have a value projection, which hybrids' do not all
    group_size: int  # how many query heads share one head of keys and values
    expert_count: int
    has_head: bool  # if not, the embedding serves as the head
    has_importance: bool


class _Depth(NamedTuple):
    """A layer's number among those of its kind, counted from the input, and how many there are."""

    number: int
    total: int


_Condition: TypeAlias = Callable[[_Depth, _Traits], bool]


def _always(depth: _Depth, traits: _Traits) -> bool:
    return True


def _in_first(count: int) -> _Condition:
    return lambda depth, _: depth.number < count


def _in_first_sixteenth(depth: _Depth, traits: _Traits) -> bool:
    return depth.number < depth.total // 16


def _in_first_eighth(depth: _Depth, traits: _Traits) -> bool:
    return depth.number < depth.total // 8


def _in_first_eighth_with_importance(depth: _Depth, traits: _Traits) -> bool:
    return traits.has_importance and _in_first_eighth(depth, traits)


def _in_first_eighth_without_importance(depth: _Depth, traits: _Traits) -> bool:
    return not traits.has_importance and _in_first_eighth(depth, traits)


def _at_ends_and_every_third(depth: _Depth, traits: _Traits) -> bool:
    """Pick the first eighth, the last eighth, and every third layer between them."""
    middle = range(depth.total // 8, 7 * depth.total // 8)
    return depth.number not in middle or depth.number in middle[2::3]


def _with_large_groups(depth: _Depth, traits: _Traits) -> bool:
    """A value projection that four or more heads share is small, so more bits cost little."""
    return traits.group_size >= 4


def _with_eight_experts(depth: _Depth, traits: _Traits) -> bool:
    return traits.expert_count == 8


def _without_eight_experts(depth: _Depth, traits: _Traits) -> bool:
    return traits.expert_count != 8


class _Rule(NamedTuple):
    roles: frozenset[Role]
    type: str
    applies: _Condition = _always


class _Mix(NamedTuple):
    default: str
    rules: Sequence[_Rule] = ()


_MIXTRAL_OUTPUT = _Rule(_OUTPUT, "q5k", _with_eight_experts)
_IQ4_RULES = (
    _Rule(_VALUE, "q5k", _with_large_groups),
    _Rule(_DOWN, "q5k", _in_first_eighth_without_importance),
    _MIXTRAL_OUTPUT,
)

MIXES = {
    "Q2_K": _Mix(
        "q2k",
        [
            _Rule(_VALUE, "q4k", _with_large_groups),
            _MIXTRAL_OUTPUT,
            _Rule(_VALUE | _DOWN | _OUTPUT, "q3k"),
        ],
    ),
    "Q3_K_S": _Mix("q3k", [_MIXTRAL_OUTPUT]),
    "Q3_K_M": _Mix(
        "q3k",
        [
            _Rule(_VALUE, "q5k", _in_first(2)),
            _Rule(_DOWN, "q5k", _in_first_sixteenth),
            _MIXTRAL_OUTPUT,
            _Rule(_VALUE | _DOWN | _OUTPUT, "q4k"),
        ],
    ),
    "Q3_K_L": _Mix(
        "q3k", [_Rule(_VALUE | _DOWN, "q5k"), _Rule(_OUTPUT, "q5k", _without_eight_experts)]
    ),
    "Q4_K_S": _Mix(
        "q4k",
        [
            _Rule(_VALUE, "q5k", _in_first(4)),
            _Rule(_DOWN, "q5k", _in_first_eighth),
            _MIXTRAL_OUTPUT,
        ],
    ),
    "Q4_K_M": _Mix(
        "q4k", [_Rule(_VALUE | _DOWN, "q6k", _at_ends_and_every_third), _MIXTRAL_OUTPUT]
    ),
    "Q5_K_S": _Mix("q5k"),
    "Q5_K_M": _Mix("q5k", [_Rule(_VALUE | _DOWN, "q6k", _at_ends_and_every_third)]),
    "Q6_K": _Mix("q6k"),
    "Q4_0": _Mix("q4_0", [_Rule(_DOWN, "q4_1", _in_first_eighth_with_importance)]),
    "Q4_1": _Mix("q4_1"),
    "Q5_0": _Mix("q5_0", [_Rule(_DOWN, "q5_1", _in_first_eighth_with_importance)]),
    "Q5_1": _Mix("q5_1"),
    "Q8_0": _Mix("q8_0"),
    "IQ4_NL": _Mix("iq4_nl", _IQ4_RULES),
    "IQ4_XS": _Mix("iq4_xs", _IQ4_RULES),
    "F16": _Mix("f16"),
    "BF16": _Mix("bf16"),
}
"""The mixes, by their names."""

_ALIASES = {"q3k": "Q3_K_M", "q4k": "Q4_K_M", "q5k": "Q5_K_M"}  # as in llama-quantize
_BY_SPELLING = {normalize_type_name(name): name for name in MIXES} | _ALIASES
_DENSE_TYPES = ("f16", "bf16")

# Each of these has blocks of 32 values, and at least the bits of the type that it stands in for.
_SHORTER_BLOCKS = {
    "q2k": "q4_0",
    "q3k": "q4_0",
    "q4k": "q5_0",
    "q5k": "q5_1",
    "q6k": "q8_0",
    "iq4_xs": "iq4_nl",
}


def find_mix(name: object) -> str:
    """Return the name in `MIXES` for a name in any letter case.

    Raises:
        ArgumentError: There is no such mix.
    """
    mix = _BY_SPELLING.get(normalize_type_name(name))
    if mix is None:
        raise ArgumentError(f"unknown mix {quote(name)}; choose from {', '.join(MIXES)}")
    return mix


def suggest_mix(type: str) -> tuple[str, str] | None:
    """Return the usual mix around a K type, and what that gives to rows that the type misfits."""
    if type not in _SHORTER_BLOCKS or type not in TYPES:
        return None
    return _BY_SPELLING[type], _SHORTER_BLOCKS[type]


@dataclass(frozen=True)
class NamedMix(Assignment):
    """Every layer gets the type of its pin, or else the one that `llama-quantize` gives it."""

    checks_values = True

    label: str  # a key of `MIXES`
    pins: Sequence[Pin] = ()
    importances: ImportanceMatrix | None = None

    @property
    def name(self) -> str:
        return self.label.lower()

    @property
    def mix(self) -> str:
        return self.label

    def assign(
        self, arrangement: Arrangement, target: Target[Any], planning: Planning
    ) -> dict[str, LayerType]:
        traits = _find_traits(arrangement, has_importance=self.importances is not None)
        pinned, types = apply_pins(self.pins, arrangement.layers), {}
        for key, layer in arrangement.layers.items():
            pin = pinned.get(key)
            requested = pin or find_layer_codec(_choose_type(MIXES[self.label], layer, traits))
            fitting, misfit = _fit_rows(layer, requested)
            codec, obstacle = target.find_nearest_type(
                arrangement, layer, fitting, is_pinned=pin is not None
            )
            reason = ", and ".join(filter(None, (misfit, obstacle))) or None
            choice = LayerType(codec, requested, reason)
            choice = add_importance(choice, key, layer, self.importances)
            types[key] = add_even_importance(choice, layer)
        return types


def _find_traits(arrangement: Arrangement, *, has_importance: bool) -> _Traits:
    """Read the traits from the layers' shapes, which a model without a config has too."""
    layers = [layer for layer in arrangement.layers.values() if layer.place.tower == Tower.TEXT]
    in_blocks = [(layer.place.block, layer) for layer in layers if layer.place.block is not None]
    stacks = [layer.weight for layer in layers if layer.place.role in ROUTED_EXPERTS]
    return _Traits(
        block_count=max((block + 1 for block, _ in in_blocks), default=0),
        value_blocks=sorted(block for block, layer in in_blocks if layer.place.role in _VALUE),
        group_size=_measure_group_size([layer for _, layer in in_blocks]),
        expert_count=stacks[0].shape[0] if stacks else 0,
        has_head=any(layer.place.role == Role.HEAD for layer in layers),
        has_importance=has_importance,
    )


def _measure_group_size(layers: Sequence[Layer]) -> int:
    """Divide the width of all query heads, which the output projection takes in, by the values'."""
    deepest_first = sorted(layers, key=lambda layer: layer.place.block or 0, reverse=True)
    shapes = {layer.place.role: layer.weight.shape for layer in deepest_first}
    if Role.ATTENTION_OUTPUT not in shapes:
        return 1
    query_width = shapes[Role.ATTENTION_OUTPUT][-1]
    if Role.VALUE in shapes:
        value_width = shapes[Role.VALUE][0]
    elif Role.QUERY_KEY_VALUE in shapes:
        value_width = (shapes[Role.QUERY_KEY_VALUE][0] - query_width) // 2
    else:
        return 1
    return query_width // value_width if value_width > 0 else 1


def _choose_type(mix: _Mix, layer: Layer, traits: _Traits) -> str:
    """Return the name of the type that the mix wants for a layer, whether or not its rows fit."""
    role, block, tower = layer.place
    if role in ROUTERS:  # llama.cpp never quantizes one, but mistral.rs may need it as a layer
        return "bf16" if layer.weight.dtype == BF16 else "f16"
    if mix.default in _DENSE_TYPES or tower != Tower.TEXT:
        return mix.default
    if role == Role.HEAD or (role == Role.EMBEDDING and not traits.has_head):
        return "q8_0" if mix.default == "q8_0" else "q6k"
    if block is None:
        return mix.default
    if traits.expert_count == 8 and (role in _VALUE or role == Role.KEY):
        return "q8_0"  # beside the experts they take little room

    if role in _VALUE:
        depth = _Depth(traits.value_blocks.index(block), len(traits.value_blocks))
    else:
        depth = _Depth(block, traits.block_count)
    ruled = (rule.type for rule in mix.rules if role in rule.roles and rule.applies(depth, traits))
    type = next(ruled, mix.default)

    is_like_llama_70b = traits.block_count == 80 and traits.group_size > 1
    return "q5k" if is_like_llama_70b and role in _VALUE and type in ("q3k", "q4k") else type


def _fit_rows(layer: Layer, codec: Codec) -> TypeChoice:
    """Return the type that `llama-quantize` falls back to if the rows do not fit `codec`."""
    reason = None
    while misfit := codec.find_misfit(layer.weight.shape):
        reason, codec = misfit, find_layer_codec(_SHORTER_BLOCKS.get(codec.name, "f16"))
    return TypeChoice(codec, reason)
