"""The forms of a mixture's experts.

A checkpoint holds them in one of the forms of `ExpertForm`, and MLX stacks them under a name of its
own. UQFF and GGUF hold three stacks of the shape [experts, rows, columns], which are named
`<module>.experts.gate_proj.weight` and so on. Interleaved experts make two stacks with biases,
`gate_up_proj` and `down_proj`, as mistral.rs runs them so. All forms are views, so no stack is ever
in memory.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from uqff import limits
from uqff.architectures.parts import (
    NAMED_PROJECTIONS,
    NUMBERED_PROJECTIONS,
    PROJECTION_ROLES,
    ExpertForm,
)
from uqff.architectures.registry import find_architecture
from uqff.core.arrange import Fused, stack_views, take_half, take_item, transpose
from uqff.core.view import View
from uqff.errors import InvalidError

_STACK_OF_MATRIX = NAMED_PROJECTIONS | NUMBERED_PROJECTIONS
_NUMBERED_MATRIX_OF_STACK = {stack: matrix for matrix, stack in NUMBERED_PROJECTIONS.items()}

_GROUP, _LEAF = r"(?P<group>.+\.experts)", r"(?P<leaf>weight|bias)"
_NUMBER = r"(?P<number>0|[1-9][0-9]{0,8})"
_SEPARATE = re.compile(
    rf"{_GROUP}\.{_NUMBER}\.(?P<matrix>{'|'.join(_STACK_OF_MATRIX)})\.{_LEAF}", re.S
)
_STACKS = "|".join([*PROJECTION_ROLES, "gate_up_proj"])
_STACKED = re.compile(rf"{_GROUP}\.(?P<stack>{_STACKS})\.{_LEAF}", re.S)
_STACK_RANKS = {"weight": 3, "bias": 2}
_MLX_GROUP = re.compile(r"\.(switch_mlp|experts\.switch_glu)\.")
_FUSED_SUFFIX = ".experts.gate_up_proj"


def is_stack_name(name: str) -> bool:
    """Tell whether a name is that of a stack's weight or bias."""
    return _STACKED.fullmatch(name) is not None


def is_within_experts(name: str) -> bool:
    """Tell whether a name lies within a block's `experts` module, in whichever form."""
    return ".experts." in name


def is_single_expert(name: str) -> bool:
    """Tell whether a name or a key lies within one numbered expert."""
    return name.partition(".experts.")[2][:1].isdigit()


def name_stack(name: str) -> str:
    """Return the name of the stack that one expert's tensor goes into. Other names stay."""
    match = _SEPARATE.fullmatch(name) if ".experts." in name else None
    if match is None:
        return name
    return f"{match['group']}.{_STACK_OF_MATRIX[match['matrix']]}.{match['leaf']}"


def find_expert_form(config: Mapping[str, Any] | None) -> ExpertForm:
    """Return the form in which the checkpoints of a config's architecture hold their experts."""
    architecture = find_architecture(config)
    return ExpertForm.SEPARATE if architecture is None else architecture.expert_form


def stack_experts(views: Mapping[str, View]) -> dict[str, View]:
    """Bring the experts of each block from any form into stacks."""
    result: dict[str, View] = {}
    members: dict[tuple[str, str], dict[int, View]] = defaultdict(dict)
    expert_counts: dict[str, int] = defaultdict(int)
    for name, view in views.items():
        match = _SEPARATE.fullmatch(name)
        if match is None:
            result[_MLX_GROUP.sub(".experts.", name)] = view
            continue
        group, number = match["group"], int(match["number"])
        members[group, name_stack(name)][number] = view
        expert_counts[group] = max(expert_counts[group], number + 1)
    for (group, name), experts in members.items():
        result[name] = _stack(name, experts, expert_counts[group])
    for name in [name for name in result if name.endswith(_FUSED_SUFFIX)]:
        _unfuse(result, name.removesuffix(".gate_up_proj"))
    return result


def unstack_experts(views: Mapping[str, View], config: Mapping[str, Any] | None) -> dict[str, View]:
    """Turn stacks into the tensors that the checkpoints of a config's architecture hold."""
    form, result = find_expert_form(config), {}
    if form.is_fused:
        result = dict(views)
        for group in {match["group"]: None for match in map(_STACKED.fullmatch, views) if match}:
            _fuse(result, group, form)
        return result
    for name, view in views.items():
        match = _STACKED.fullmatch(name)
        is_stack = match and view.size and len(view.shape) == _STACK_RANKS[match["leaf"]]
        if match is None or not is_stack or match["stack"] not in PROJECTION_ROLES:
            result[name] = view
            continue
        limits.TENSOR_COUNT.check(len(result) + view.shape[0], file=view.file, tensor=name)
        group, matrix = match["group"], match["stack"]
        if form == ExpertForm.NUMBERED or group.endswith("block_sparse_moe.experts"):
            matrix = _NUMBERED_MATRIX_OF_STACK[matrix]
        for number in range(view.shape[0]):
            result[f"{group}.{number}.{matrix}.{match['leaf']}"] = take_item(view, number)
    return result


def restack_experts(views: Mapping[str, View], config: Mapping[str, Any] | None) -> dict[str, View]:
    """Bring experts from any form into the one that a config's blueprint lists."""
    return unstack_experts(stack_experts(views), config)


def restack_foreign_experts(
    views: Mapping[str, View], config: Mapping[str, Any] | None
) -> Mapping[str, View]:
    """Like `restack_experts`, but leave separate experts, complete or not, where they are usual."""
    is_foreign = find_expert_form(config).is_fused or any(
        name.endswith(_FUSED_SUFFIX) or _MLX_GROUP.search(name) or is_stack_name(name)
        for name in views
        if "experts" in name or "switch" in name
    )
    return restack_experts(views, config) if is_foreign else views


def _stack(name: str, experts: Mapping[int, View], count: int) -> View:
    first = next(iter(experts.values()))
    if len(experts) < count:
        absent = next(number for number in range(count) if number not in experts)
        message = f"expert {absent} of {count} is missing"
        raise InvalidError("experts-complete", message, file=first.file, tensor=name)
    for view in experts.values():
        if view.shape != first.shape:
            message = (
                f"its shape is {list(view.shape)}, and another expert's is {list(first.shape)}"
            )
            raise InvalidError("experts-complete", message, file=view.file, tensor=view.name)
    return stack_views([experts[number] for number in range(count)])


def _unfuse(views: dict[str, View], group: str) -> None:
    """Replace the two fused tensors of a block with stacks, if their shapes fit each other."""
    gate_up_name, down_name = f"{group}.gate_up_proj", f"{group}.down_proj"
    gate_up, down = views[gate_up_name], views.get(down_name)
    if down is None or len(down.shape) != 3 or not down.size:
        return
    experts, rows, columns = down.shape
    if gate_up.shape == (experts, columns, 2 * rows):  # each matrix is stored transposed
        gate_up, down = transpose(gate_up), transpose(down)
    elif gate_up.shape != (experts, 2 * columns, rows):
        return
    del views[gate_up_name], views[down_name]
    views[f"{down_name}.weight"] = down
    if f"{gate_up_name}_bias" in views:  # only the interleaved form has biases
        views[f"{gate_up_name}.weight"] = gate_up
        for name in (gate_up_name, down_name):
            _move(views, f"{name}_bias", f"{name}.bias")
    elif isinstance(gate_up, Fused):
        views[f"{group}.gate_proj.weight"], views[f"{group}.up_proj.weight"] = gate_up.halves
    else:
        views[f"{group}.gate_proj.weight"] = take_half(gate_up, 0)
        views[f"{group}.up_proj.weight"] = take_half(gate_up, 1)


def _fuse(views: dict[str, View], group: str, form: ExpertForm) -> None:
    """Replace the stacks of a block with the tensors of a fused form. What does not fit stays."""
    for leaf, rank in _STACK_RANKS.items():
        gate_name, up_name = f"{group}.gate_proj.{leaf}", f"{group}.up_proj.{leaf}"
        gate, up = views.get(gate_name), views.get(up_name)
        if gate and up and gate.size and gate.shape == up.shape and len(gate.shape) == rank:
            fused = Fused(gate, up, interleave=form == ExpertForm.INTERLEAVED)
            views[f"{group}.gate_up_proj.{leaf}"] = fused
            del views[gate_name], views[up_name]
    for name in (f"{group}.gate_up_proj", f"{group}.down_proj"):
        stack = views.get(f"{name}.weight")
        if stack is not None and len(stack.shape) == 3:
            del views[f"{name}.weight"]
            views[name] = stack if form == ExpertForm.FUSED else transpose(stack)
            _move(views, f"{name}.bias", f"{name}_bias")


def _move(views: dict[str, View], name: str, new_name: str) -> None:
    if name in views:
        views[new_name] = views.pop(name)
