"""What a distributed checkpoint's config shows of lost files: absent tensors, and short ones."""

from collections.abc import Mapping
from typing import NamedTuple

from uqff.architectures.blueprint import Blueprint, draw_blueprint
from uqff.architectures.experts import is_within_experts
from uqff.architectures.settings import QUANTIZATION_KEY
from uqff.core.model import Config, Model
from uqff.core.view import View
from uqff.errors import Findings, InvalidError, UqffError
from uqff.formats.assets import CONFIG
from uqff.formats.safetensors.tiling import format_box
from uqff.opening.dcp_ranks import REMEDY
from uqff.quant.codec import Shape

_ANCHOR_COUNT = 16  # How many of the config's first tensors are looked for to find the prefix.


class _Expected(NamedTuple):
    """The shapes that a config calls for, under the names that the checkpoint uses."""

    required: dict[str, Shape]
    spare_heads: dict[str, Shape]  # A tied model may save its head, but it does not have to.


def check_against_config(model: Model, config: Config, findings: Findings) -> None:
    """Report the tensors that are smaller than the config says, or else those that are absent."""
    try:
        expected = _list_expected(config, model.views)
    except UqffError as error:
        message = f"the shapes cannot be checked: {error.message}"
        findings.warn("dcp-complete", message, file=model.folder.path(CONFIG))
        return

    for name, shape in (expected.required | expected.spare_heads).items():
        view = model.views.get(name)
        if view is None:
            continue
        may_be_packed = QUANTIZATION_KEY in config and not view.dtype.is_float
        if not may_be_packed and (fault := _explain_shortfall(view.shape, shape)):
            findings.fail(InvalidError("dcp-complete", fault, file=model.folder.name, tensor=name))
    if not findings.errors:
        _check_none_is_absent(model, expected, findings)


def _list_expected(config: Config, views: Mapping[str, View]) -> _Expected:
    """Match the config to the checkpoint, as a model with a head or else as one without."""
    for headless in (False, True):
        blueprint = draw_blueprint(config, views, headless=headless)
        if blueprint is None:
            break
        shapes = blueprint.list_shapes()
        prefix = _find_prefix(shapes, views)
        if prefix is not None:
            required = {prefix + name: shape for name, shape in shapes.items()}
            return _Expected(required, _list_spare_heads(blueprint, required, views))
    return _Expected({}, {})


def _find_prefix(shapes: Mapping[str, Shape], views: Mapping[str, View]) -> str | None:
    """Return what a nested state dict has put before the model's names, or None if none is held."""
    for anchor in list(shapes)[:_ANCHOR_COUNT]:
        holders = [name for name in views if name == anchor or name.endswith(f".{anchor}")]
        if holders:
            return min(holders, key=len).removesuffix(anchor)
    return None


def _list_spare_heads(
    blueprint: Blueprint, required: Mapping[str, Shape], views: Mapping[str, View]
) -> dict[str, Shape]:
    """Give each head that the config does not call for the shape of the embedding."""
    embedding_shape = next(iter(required.values()))  # A blueprint lists the embedding first.
    head_name = f"{blueprint.architecture.head}.weight"
    heads = [name for name in views if name.endswith(head_name) and name not in required]
    return dict.fromkeys(heads, embedding_shape)


def _explain_shortfall(held: Shape, wanted: Shape) -> str | None:
    """Name the region that is missing along the first axis that is too short, if there is one."""
    if len(held) != len(wanted):
        return None
    for axis, length in enumerate(wanted):
        if held[axis] < length:
            region = [(0, size) for size in wanted]
            region[axis] = (held[axis], length)
            return (
                f"no piece holds {format_box(tuple(region))} of the {list(wanted)} "
                f"that {CONFIG} calls for; {REMEDY}"
            )
    return None


def _check_none_is_absent(model: Model, expected: _Expected, findings: Findings) -> None:
    # Tensors that we do not expect may stand for those that we miss: stacked experts, say, or
    # another head.
    known_names = expected.required.keys() | expected.spare_heads.keys()
    has_unexpected = not model.views.keys() <= known_names
    absent = [name for name in expected.required if name not in model.views]
    if has_unexpected:
        absent = [name for name in absent if not is_within_experts(name)]
    if not absent:
        return
    message = (
        f"{CONFIG} calls for it, and no file holds it ({len(absent):,} missing in all); {REMEDY}"
    )
    error = InvalidError("dcp-complete", message, file=model.folder.name, tensor=absent[0])
    if has_unexpected:
        findings.tolerate(error)
    else:
        findings.fail(error)
