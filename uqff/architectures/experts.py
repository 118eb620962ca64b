"""The two forms of a mixture's experts: a tensor for each, or one stack for all.

Checkpoints mostly hold `<module>.experts.<number>.<matrix>.weight`. UQFF and GGUF hold three stacks
of the shape [experts, rows, columns], named `<module>.experts.gate_proj.weight` and so on. Both
forms are views, so no stack is ever in memory.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from uqff import limits
from uqff.architectures.parts import NAMED_PROJECTIONS, NUMBERED_PROJECTIONS, PROJECTION_ROLES
from uqff.core.arrange import Transposed, stack_views, take_half, take_item
from uqff.core.view import View
from uqff.errors import InvalidError

_STACK_OF_MATRIX = NAMED_PROJECTIONS | NUMBERED_PROJECTIONS
_NUMBERED_MATRIX_OF_STACK = {stack: matrix for matrix, stack in NUMBERED_PROJECTIONS.items()}

_GROUP, _LEAF = r"(?P<group>.+\.experts)", r"(?P<leaf>weight|bias)"
_NUMBER = r"(?P<number>0|[1-9][0-9]{0,8})"
_SEPARATE = re.compile(
    rf"{_GROUP}\.{_NUMBER}\.(?P<matrix>{'|'.join(_STACK_OF_MATRIX)})\.{_LEAF}", re.S
)
_STACKED = re.compile(rf"{_GROUP}\.(?P<stack>{'|'.join(PROJECTION_ROLES)})\.{_LEAF}", re.S)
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


def stack_experts(views: Mapping[str, View]) -> dict[str, View]:
    """Bring experts from any form, separate or fused, into three stacks for each block."""
    result: dict[str, View] = {}
    members: dict[tuple[str, str], dict[int, View]] = defaultdict(dict)
    expert_counts: dict[str, int] = defaultdict(int)
    for name, view in views.items():
        match = _SEPARATE.fullmatch(name)
        if match is None:
            result[name] = view
            continue
        group, number = match["group"], int(match["number"])
        members[group, name_stack(name)][number] = view
        expert_counts[group] = max(expert_counts[group], number + 1)
    for (group, name), experts in members.items():
        result[name] = _stack(name, experts, expert_counts[group])
    for name in [name for name in result if name.endswith(_FUSED_SUFFIX)]:
        _unfuse(result, name.removesuffix(".gate_up_proj"))
    return result


def unstack_experts(views: Mapping[str, View]) -> dict[str, View]:
    """Take each stack apart into a tensor for each expert, under the checkpoint's names."""
    result = {}
    for name, view in views.items():
        match = _STACKED.fullmatch(name)
        stack_rank = 3 if name.endswith(".weight") else 2
        if match is None or not view.size or len(view.shape) != stack_rank:
            result[name] = view
            continue
        limits.TENSOR_COUNT.check(len(result) + view.shape[0], file=view.file, tensor=name)
        group, matrix = match["group"], match["stack"]
        if group.endswith("block_sparse_moe.experts"):
            matrix = _NUMBERED_MATRIX_OF_STACK[matrix]
        for number in range(view.shape[0]):
            result[f"{group}.{number}.{matrix}.{match['leaf']}"] = take_item(view, number)
    return result


def separate_experts(views: Mapping[str, View]) -> dict[str, View]:
    """Give each expert its own tensors, from any form. Stacking first takes fused ones apart."""
    return unstack_experts(stack_experts(views))


def separate_fused_experts(views: Mapping[str, View]) -> Mapping[str, View]:
    """Like `separate_experts`, but leave a model without fused experts exactly as it is."""
    has_fused = any(name.endswith(_FUSED_SUFFIX) for name in views)
    return separate_experts(views) if has_fused else views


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
    """Replace transformers 5's two fused tensors of a block with three stacks, if they fit."""
    gate_up_name, down_name = f"{group}.gate_up_proj", f"{group}.down_proj"
    # With a bias it is GPT-OSS's form, in which the gate's and the up projection's rows alternate.
    if down_name not in views or f"{gate_up_name}_bias" in views:
        return
    gate_up, down = views[gate_up_name], views[down_name]
    if len(gate_up.shape) != 3 or len(down.shape) != 3 or not gate_up.size:
        return
    experts, rows, columns = down.shape
    if gate_up.shape == (experts, columns, 2 * rows):  # each matrix is stored transposed
        gate_up, down = Transposed(gate_up), Transposed(down)
    elif gate_up.shape != (experts, 2 * columns, rows):
        return
    del views[gate_up_name], views[down_name]
    views[f"{group}.gate_proj.weight"] = take_half(gate_up, 0)
    views[f"{group}.up_proj.weight"] = take_half(gate_up, 1)
    views[f"{group}.down_proj.weight"] = down
