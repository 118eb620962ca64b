"""A GGUF as a checkpoint, with a config and tokenizer files rebuilt from its keys."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from uqff.architectures.blueprint import draw_blueprint
from uqff.architectures.classifier import Classifier
from uqff.architectures.experts import unstack_experts
from uqff.architectures.gguf_keys import GgufKeys
from uqff.architectures.parts import Experts
from uqff.architectures.settings import Settings
from uqff.core.model import Config, Model
from uqff.core.view import ArrayView, View
from uqff.errors import InvalidError, UnsupportedError, locate_errors, quote
from uqff.gguf_mapping.forms import (
    ARCHITECTURE_KEY,
    GGUF_ARCHITECTURES,
    GgufArchitecture,
    find_form_of_gguf,
    holds_model,
)
from uqff.gguf_mapping.names import map_gguf_keys
from uqff.gguf_mapping.regrouping import regroup_attention, stack_old_experts
from uqff.gguf_mapping.rope import ROPE_TENSORS
from uqff.gguf_mapping.rope_config import recover_rope_config
from uqff.gguf_mapping.settings import read_model_keys
from uqff.gguf_mapping.tensors import find_misfits, translate_values
from uqff.gguf_mapping.tokenizer_files import read_token_ids, rebuild_tokenizer_files
from uqff.quant.codec import Shape


class _Renamed(NamedTuple):
    """A GGUF's tensors under the checkpoint's names, with their values still as stored."""

    known: GgufArchitecture
    config: Config
    views: dict[str, View]
    rope_tensors: dict[str, View]  # under GGUF's names, as a checkpoint has settings for them
    shapes: Mapping[str, Shape]  # what the keys call for

    def list_misfits(self) -> list[InvalidError]:
        return list(find_misfits(self.views, self.shapes, "gguf-model", "the file's keys call"))


def list_misfit_tensors(model: Model) -> list[InvalidError]:
    """Return an error for every tensor that the keys call for and that is missing or misshapen."""
    return _rename_tensors(model).list_misfits()


def show_gguf_as_checkpoint(model: Model) -> Model:
    """Return the checkpoint that computes what llama.cpp computes from the file."""
    metadata = model.metadata
    with locate_errors(model.name):
        renamed = _rename_tensors(model)
        known, config, views, rope_tensors, shapes = renamed
        if misfits := renamed.list_misfits():
            raise misfits[0]
        for name, view in views.items():
            if name not in shapes:
                message = f"transformers' {known.architecture.name} has no place for it"
                raise UnsupportedError("gguf-architecture", message, tensor=view.name)
        keys, settings = GgufKeys(metadata, known.form.name), Settings(config, {})
        config |= recover_rope_config(known.form, keys, settings, rope_tensors)
        config |= read_token_ids(metadata, config["vocab_size"])

    classifier = Classifier(replace(model, views=views, config=config))
    translated = {}
    for name in sorted(views):
        role = classifier.find_place(name).role
        translated[name] = translate_values(known, settings, role, views[name], to_gguf=False)
    assets = functools.cache(functools.partial(rebuild_tokenizer_files, metadata, model.name))
    return replace(model, views=translated, config=config, assets=assets)


def _require_form(metadata: Mapping[str, object]) -> GgufArchitecture:
    known = find_form_of_gguf(metadata)
    if known is not None:
        return known
    found = quote(metadata.get(ARCHITECTURE_KEY))
    names = ", ".join(dict.fromkeys(form.name for _, form in GGUF_ARCHITECTURES.values()))
    message = f"its architecture is {found}, and only {names} map to a checkpoint's layout"
    raise UnsupportedError("gguf-architecture", message)


def _rename_tensors(model: Model) -> _Renamed:
    metadata = model.metadata
    known = _require_form(metadata)
    if not holds_model(metadata, model.views):
        held = quote(metadata.get("general.type")) if model.views else "no tensors"
        raise UnsupportedError("gguf-architecture", f"it is no whole model, as it holds {held}")
    stored = stack_old_experts(model.views)
    config = read_model_keys(known, GgufKeys(metadata, known.form.name), stored)
    blueprint = draw_blueprint(config, stored)
    assert blueprint is not None  # the config names the architecture that it was made from
    checkpoint_keys = map_gguf_keys(blueprint)
    expert_counts = {part.number for _, _, part in blueprint.body if isinstance(part, Experts)}

    views, stacks, rope_tensors = {}, {}, {}
    for name, view in regroup_attention(stored, checkpoint_keys, Settings(config, {})).items():
        key, _, leaf = name.rpartition(".")
        new_name = f"{checkpoint_keys.get(key, f'gguf.{key}')}.{leaf}"
        if name in ROPE_TENSORS:
            rope_tensors[name] = view
        # A stack of another height is wrong. It stays whole, so that its height sizes no loop.
        elif len(view.shape) == 3 and view.shape[0] in expert_counts:
            stacks[new_name] = view
        else:
            views[new_name] = view
    views |= unstack_experts(stacks, config)
    shapes = blueprint.list_shapes()
    return _Renamed(known, config, views | _make_absent_biases(views, shapes), rope_tensors, shapes)


def _make_absent_biases(views: Mapping[str, View], shapes: Mapping[str, Shape]) -> dict[str, View]:
    """llama.cpp uses each bias that is there, while transformers has one switch for several."""
    zeros: dict[str, View] = {}
    for name, shape in shapes.items():
        if name.endswith(".bias") and name not in views:
            weight = name.removesuffix("bias") + "weight"
            if weight in views and views[weight].shape == shapes[weight]:  # so the size is real
                zeros[name] = ArrayView(np.zeros(shape, np.float32), name)
    return zeros
