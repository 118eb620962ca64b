"""Matching up the tensors of two models, for `diff` and `verify --original`."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from uqff.architectures.description import Architecture
from uqff.architectures.experts import find_expert_form, restack_foreign_experts, stack_experts
from uqff.architectures.registry import find_architecture
from uqff.architectures.simplifying import simplify_for_gguf
from uqff.architectures.tying import find_head_and_embedding, is_tied
from uqff.core.model import Layout, Model
from uqff.core.view import View
from uqff.errors import UqffError
from uqff.quant.codec import Codec
from uqff.sources.wrappers import add_body_prefix


def get_stored_codec(view: View) -> Codec:
    """Return the type that the values have in their file, even if a layout had to decode them."""
    return next(view.origins()).codec


def find_spare_head(stored: Model, checkpoint: Model) -> dict[str, View]:
    """Return the head that a tied export from before UQFF 1.2 holds beside its embedding, if any.

    A checkpoint has no place for it, but mistral.rs runs it, so it is worth comparing.
    """
    head, embedding = find_head_and_embedding(stored.views, stored.config)
    if stored.layout != Layout.UQFF or head is None or embedding is None:
        return {}
    return {} if head in checkpoint.views else {head: stored.views[head]}


def add_views(model: Model, more: Mapping[str, View]) -> Model:
    """Return a model that has these tensors too."""
    return replace(model, views={**model.views, **more})


def _find_whole_architecture(whole: Model, part: Model) -> Architecture | None:
    """Return the description of `whole`, if `part` is its text model alone."""
    outer, inner = find_architecture(whole.config), find_architecture(part.config)
    return outer if outer is not None and outer.towers and inner and not inner.towers else None


def list_lacking_towers(whole: Model, part: Model) -> tuple[str, ...]:
    """Return the prefixes of the other towers of `whole`, if `part` is its text model alone."""
    outer = _find_whole_architecture(whole, part)
    return () if outer is None else tuple(outer.towers)


def pair_tensors(first: Model, second: Model) -> tuple[dict[str, View], dict[str, View]]:
    """Return two checkpoints' tensors under the same names, where a checkpoint allows two forms."""
    if first.views.keys() != second.views.keys():
        first, second = add_body_prefix(first), add_body_prefix(second)
        first, second = _simplify_like(first, second), _simplify_like(second, first)
    left, right = _name_like(first, second), _name_like(second, first)
    if find_expert_form(first.config).is_fused:
        # The halves of a fused tensor may be stored in different types, and it may be transposed.
        left, right = stack_experts(left), stack_experts(right)
    elif left.keys() != right.keys():
        left = dict(restack_foreign_experts(left, first.config))
        right = dict(restack_foreign_experts(right, second.config))
    _add_tied_head(first, left, right)
    _add_tied_head(second, right, left)
    return left, right


def _simplify_like(model: Model, other: Model) -> Model:
    """Return a model as the simpler architecture that its GGUF holds, if the other one is that."""
    with contextlib.suppress(UqffError):  # It has no such form, and so is compared as it is.
        simple = simplify_for_gguf(model)
        if find_architecture(simple.config) is find_architecture(other.config):
            return simple
    return model


def _name_like(model: Model, other: Model) -> dict[str, View]:
    outer = _find_whole_architecture(other, model)
    return {
        name if outer is None else outer.name_text_tensor(name): view
        for name, view in model.views.items()
    }


def _add_tied_head(model: Model, own: dict[str, View], other: Mapping[str, View]) -> None:
    """Let a tied model's embedding stand for its head, if the other side has a head."""
    head, embedding = find_head_and_embedding(own, model.config)
    their_head, _ = find_head_and_embedding(other, model.config)
    if head is None and embedding and their_head and is_tied(model.config or {}):
        own[their_head] = own[embedding]
