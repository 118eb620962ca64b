"""Matrices that a GGUF may hold either joined or apart."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from uqff.architectures.settings import Settings
from uqff.core.arrange import Concat, Rows, stack_views
from uqff.core.view import View

OLD_EXPERT = re.compile(r"(?P<key>blk\.\d+\.ffn_(gate|up|down))\.(?P<number>[0-9]{1,4})\.weight")
"""The name of one expert's matrix in the first GGUFs of Mixtral. llama.cpp now needs stacks."""

_QUERY_OR_FUSED = re.compile(r"(?P<prefix>blk\.\d+\.attn_)(q|qkv)\.(?P<leaf>weight|bias)")


def stack_old_experts(views: Mapping[str, View]) -> dict[str, View]:
    """Return the tensors with a stack in the place of each whole set of single experts."""
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for name in views:
        if match := OLD_EXPERT.fullmatch(name):
            groups[f"{match['key']}_exps.weight"][int(match["number"])] = name

    stacks: dict[str, tuple[str, View]] = {}  # each with its name, by that of its first expert
    stacked: set[str] = set()
    for stack_name, names in groups.items():
        experts = [views[names[number]] for number in range(len(names)) if number in names]
        are_alike = len({expert.shape for expert in experts}) == 1 and all(map(_is_matrix, experts))
        if are_alike and len(experts) == len(names) and stack_name not in views:
            stacks[names[0]] = stack_name, stack_views(experts)
            stacked.update(names.values())
    kept = [name for name in views if name in stacks or name not in stacked]
    return dict(stacks.get(name, (name, views[name])) for name in kept)


def regroup_attention(
    views: Mapping[str, View], wanted_keys: Collection[str], settings: Settings
) -> dict[str, View]:
    """Split or join Q, K and V, of which llama.cpp takes either form, as a checkpoint has them."""
    heights = [heads * settings.head_dim for heads in (settings.heads, *[settings.kv_heads] * 2)]
    regrouped = dict(views)
    for match in filter(None, map(_QUERY_OR_FUSED.fullmatch, views)):
        prefix, leaf = match["prefix"], match["leaf"]
        fused, apart = f"{prefix}qkv.{leaf}", [f"{prefix}{letter}.{leaf}" for letter in "qkv"]
        present = [views[name] for name in apart if name in views]
        row = (settings.hidden,) if leaf == "weight" else ()
        if f"{prefix}qkv" in wanted_keys:
            shapes = [(height, *row) for height in heights]
            if fused not in views and [view.shape for view in present] == shapes:
                regrouped[fused] = Concat([*map(regrouped.pop, apart)], (sum(heights), *row))
        elif not present and views[fused].shape == (sum(heights), *row):
            whole = regrouped.pop(fused)
            for index, name in enumerate(apart):
                regrouped[name] = _take_rows(whole, sum(heights[:index]), heights[index])
    return regrouped


def _is_matrix(view: View) -> bool:
    return len(view.shape) == 2 and view.size > 0 and view.dtype.is_float


def _take_rows(view: View, start: int, count: int) -> View:
    width = view.size // view.shape[0]
    return Rows(view, (count, *view.shape[1:]), width, lambda rows: rows + start)
