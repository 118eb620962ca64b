"""Experts: one tensor each, as checkpoints have them, or stacked, as UQFF and GGUF do. No stack is ever in memory."""

import re
from collections import defaultdict
from collections.abc import Mapping

from uqff import limits
from uqff.core.arrange import Transposed, stack_views, take_half, take_item
from uqff.core.view import View
from uqff.errors import InvalidError
from uqff.models.modules import PROJECTIONS

_NUMBERED = dict(
    zip(PROJECTIONS, ("w1", "w3", "w2"), strict=True)
)  # Mixtral's names: w3 is up, and w2 is down
PROJECTION_OF = {
    name: projection for projection, number in _NUMBERED.items() for name in (projection, number)
}

_SEPARATE = re.compile(
    rf"(.+\.experts)\.(0|[1-9][0-9]{{0,8}})\.({'|'.join(PROJECTION_OF)})\.(weight|bias)", re.S
)
STACKED = re.compile(rf"(.+\.experts)\.({'|'.join(PROJECTIONS)})\.(weight|bias)", re.S)


def _stack(name: str, experts: Mapping[int, View], count: int) -> View:
    first = next(iter(experts.values()))
    if len(experts) < count:
        absent = next(number for number in range(count) if number not in experts)
        raise InvalidError(
            "experts-complete",
            f"expert {absent} of {count} is missing",
            file=first.file,
            tensor=name,
        )
    for view in experts.values():
        if view.shape != first.shape:
            message = (
                f"its shape is {list(view.shape)}, and another expert's is {list(first.shape)}"
            )
            raise InvalidError("experts-complete", message, file=view.file, tensor=view.name)
    return stack_views([experts[number] for number in range(count)])


def _unfuse(gate_up: View, down: View) -> list[View] | None:
    if len(gate_up.shape) != 3 or len(down.shape) != 3 or not gate_up.size:
        return None
    experts, hidden, inner = down.shape
    if gate_up.shape == (
        experts,
        inner,
        2 * hidden,
    ):  # the transposed form, whose down is [E, M, H]
        gate_up, down = Transposed(gate_up), Transposed(down)
    elif gate_up.shape != (experts, 2 * inner, hidden):
        return None
    return [take_half(gate_up, 0), take_half(gate_up, 1), down]


def stack_experts(views: Mapping[str, View]) -> dict[str, View]:
    """Bring experts from any source form to `<block>.experts.gate_proj.weight` and so on, each `[E, out, in]`."""
    result: dict[str, View] = {}
    groups: dict[tuple[str, str], dict[int, View]] = defaultdict(dict)
    counts: dict[str, int] = defaultdict(int)
    for name, view in views.items():
        if match := _SEPARATE.fullmatch(name):
            block, number, projection, role = match.groups()
            groups[block, f"{PROJECTION_OF[projection]}.{role}"][int(number)] = view
            counts[block] = max(counts[block], int(number) + 1)
        else:
            result[name] = view
    for (block, leaf), experts in groups.items():
        result[f"{block}.{leaf}"] = _stack(f"{block}.{leaf}", experts, counts[block])
    for block in [
        name.removesuffix(".gate_up_proj")
        for name in result
        if name.endswith(".experts.gate_up_proj")
    ]:
        fused = [f"{block}.gate_up_proj", f"{block}.down_proj"]
        # With a bias it is GPT-OSS's form, whose gate and up rows alternate.
        if (
            fused[1] in result
            and f"{fused[0]}_bias" not in result
            and (three := _unfuse(*map(views.__getitem__, fused)))
        ):
            result |= {
                f"{block}.{projection}.weight": view
                for projection, view in zip(PROJECTIONS, three, strict=True)
            }
            del result[fused[0]], result[fused[1]]
    return result


def unstack_experts(views: Mapping[str, View]) -> dict[str, View]:
    """The inverse, to one tensor for each expert under its checkpoint name."""
    result = {}
    for name, view in views.items():
        match = STACKED.fullmatch(name)
        if match is None or not view.size or len(view.shape) != (3 if match[3] == "weight" else 2):
            result[name] = view
            continue
        block, projection, role = match.groups()
        limits.TENSOR_COUNT.check(len(result) + view.shape[0], file=view.file, tensor=name)
        leaf = _NUMBERED[projection] if block.endswith("block_sparse_moe.experts") else projection
        result |= {
            f"{block}.{number}.{leaf}.{role}": take_item(view, number)
            for number in range(view.shape[0])
        }
    return result


def separate_experts(views: Mapping[str, View]) -> dict[str, View]:
    """One tensor for each expert, from any form. Stacking them first takes fused ones apart."""
    return unstack_experts(stack_experts(views))
