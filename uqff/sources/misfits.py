"""Holding a checkpoint's tensors against its config, before a job spends any time on them."""

import re
from collections.abc import Iterator, Mapping, Sequence

from uqff.architectures.blueprint import draw_blueprint_of
from uqff.architectures.experts import restack_experts
from uqff.architectures.registry import read_settings
from uqff.architectures.tying import find_head_and_embedding
from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import InvalidError, quote, warn_of_fault
from uqff.quant.codec import Shape
from uqff.sources.adapters import has_adapter_weights

_BLOCK_NUMBER = re.compile(r"\.(\d{1,9})\.")


def warn_of_misfits(model: Model) -> None:
    """Warn where a decoded checkpoint differs from what its config calls for, if that is known."""
    for message in _explain_misfits(model):
        warn_of_fault(f"{model.name}: {message}")


def _explain_misfits(model: Model) -> Iterator[str]:
    try:
        blueprint = draw_blueprint_of(model)
        if blueprint is not None:  # this raises if the list has another length than the model
            read_settings(model.config or {}).get_block_entry("layer_types", 0)
    except InvalidError as error:
        yield f"its config.json cannot be followed, so the output will not run: {error.message}"
        return
    if blueprint is None:
        return
    views, wanted = restack_experts(model.views, model.config), blueprint.list_shapes()

    if missing := _list_missing(model, views, wanted):
        cause = "; an adapter in it is not merged" if has_adapter_weights(views) else ""
        yield (
            f"it lacks {len(missing):,} of the weights that config.json calls for, "
            f"such as {quote(missing[0])}, so the output will not run{cause}"
        )
    if wrong := [name for name in wanted if name in views and views[name].shape != wanted[name]]:
        yield _explain_shape(wrong, views[wrong[0]], wanted[wrong[0]])
    if surplus := _list_surplus(model, views, wanted):
        yield (
            f"config.json has no place for {_name_some(surplus)}, "
            "so a runtime may leave out a part of the model"
        )


def _list_missing(
    model: Model, views: Mapping[str, View], wanted: Mapping[str, Shape]
) -> list[str]:
    """Either of the head and the embedding may stand for both, which `tying` deals with."""
    missing = [name for name in wanted if name not in views]
    if any(find_head_and_embedding(views, model.config)):
        spare = find_head_and_embedding(missing, model.config)
        return [name for name in missing if name not in spare]
    return missing


def _explain_shape(names: Sequence[str], view: View, wanted: Shape) -> str:
    message = (
        f"config.json calls for another shape of {_name_some(names)} "
        f"({list(wanted)}, not {list(view.shape)}), so the output may not run"
    )
    if not view.size or len(view.shape) < len(wanted):
        message += "; a sharded trainer saves such tensors unless it gathers them first"
    return message


def _list_surplus(
    model: Model, views: Mapping[str, View], wanted: Mapping[str, Shape]
) -> list[str]:
    """List biases and whole blocks. Those that predict further tokens are meant to be unused."""
    settings = read_settings(model.config or {})
    extra_blocks = settings.get("num_nextn_predict_layers")
    block_count = settings.blocks + (extra_blocks if type(extra_blocks) is int else 0)
    surplus = []
    for name in views.keys() - wanted.keys():
        number = _BLOCK_NUMBER.search(name)
        is_bias = name.endswith(".bias") and f"{name.removesuffix('.bias')}.weight" in wanted
        is_past_the_end = (
            number is not None
            and int(number[1]) >= block_count
            and _BLOCK_NUMBER.sub(".0.", name, count=1) in wanted
        )
        if is_bias or is_past_the_end:
            surplus.append(name)
    return sorted(surplus)


def _name_some(names: Sequence[str]) -> str:
    return quote(names[0]) + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
