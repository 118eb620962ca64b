"""Dividing a model into GGUF's keys, its matrices and its other tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from uqff.architectures.blueprint import Blueprint, draw_blueprint, is_headless_class
from uqff.architectures.classifier import Classifier
from uqff.architectures.experts import name_stack, unstack_experts
from uqff.architectures.gguf_form import GgufForm, make_setting_error
from uqff.architectures.guessing import guess_place
from uqff.architectures.parts import strip_leaf
from uqff.architectures.registry import get_class_name, read_settings
from uqff.architectures.roles import Place, Role, Tower
from uqff.architectures.simplifying import simplify_for_gguf
from uqff.core.model import Config, Model
from uqff.core.recode import recode
from uqff.core.view import ArrayView, View
from uqff.errors import UnsupportedError, locate_errors, quote, warn_of_fault
from uqff.formats.gguf.schemas import Metadata
from uqff.formats.gguf.writing import find_type_obstacle
from uqff.formats.shard_sizes import make_natural_key
from uqff.gguf_mapping.forms import find_form_of_config
from uqff.gguf_mapping.names import guess_checkpoint_key, map_gguf_keys, name_gguf_key
from uqff.gguf_mapping.regrouping import stack_old_experts
from uqff.gguf_mapping.rope_keys import translate_rope
from uqff.gguf_mapping.settings import draw_gguf_blueprint, write_model_keys
from uqff.gguf_mapping.tensors import find_misfits, translate_values
from uqff.gguf_mapping.tokenizer_keys import put_templates, put_tokenizer
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F32
from uqff.sources.side_files import SideFiles
from uqff.targets.target import Arrangement, Layer, Variant

TEXT_MODEL_ALONE = "the GGUF holds the text model alone, and so takes no images or sound"

_OTHER_TASK = re.compile(r"Classifi|QuestionAnswering|Regression|Reward|Rank|Embedding")
_OTHER_HEAD = re.compile(r"(score|classifier|qa_outputs|(v|value|reward)_head)\.")


class _FileTensor(NamedTuple):
    """Where a tensor of the file comes from."""

    layer: str | None  # the key of a layer, or None for the residual's tensor of the same name
    translate: Callable[[View], View] = lambda view: view


@dataclass(frozen=True, slots=True)
class GgufArrangement(Arrangement):
    """Its residual has GGUF's names. Its layers keep a checkpoint's, as pins and results use those.

    A layer's rows are reordered only after it has its type. So a type whose blocks cannot be moved
    is refused by name, and not silently decoded.
    """

    metadata: Metadata
    tensors: Mapping[str, _FileTensor]  # by GGUF's names, in the order of the file

    def list_views(self, variant: Variant) -> dict[str, View]:
        """Return a variant's tensors as the file holds them."""
        views = {}
        for name, (layer, translate) in self.tensors.items():
            view = variant.residual[name] if layer is None else variant.layers[layer].weight
            views[name] = translate(view)
        return views


def arrange_plain_model(model: Model) -> GgufArrangement:
    """Arrange the text model of a plain model, or refuse one that llama.cpp would get wrong."""
    with locate_errors(model.name):
        model = simplify_for_gguf(model)
        known, config = find_form_of_config(model.config), model.config or {}
        _check_generates_text(config)
        settings, blueprint = read_settings(config), draw_blueprint(config, model.views)
        assert blueprint is not None  # the architecture has a form, so it is known
        names, extras = _check_tensors(model, blueprint)
        rope = translate_rope(known.form, settings)
        metadata = write_model_keys(known.form, settings, rope)
        put_tokenizer(metadata, model.assets(), settings, model.folder.path)
        put_templates(metadata, SideFiles(model).list_templates())

        layers = {}
        residual: dict[str, View] = {
            name: ArrayView(values.astype(np.float32), name)
            for name, values in rope.tensors.items()
        }
        tensors = dict.fromkeys(residual, _FileTensor(None))
        places = blueprint.list_places()
        for name in sorted(names, key=make_natural_key):
            key, _, leaf = name.rpartition(".")
            view, place = model.views[name], places[strip_leaf(name)]
            gguf_name = _name_tensor(known.form, name, place)
            is_layer = _is_layer(leaf, view, place)
            if is_layer:
                layers[key] = Layer(view, None, place)
            else:
                residual[gguf_name] = _widen(view, place)
            # The cache lets variants that share a view share its translation too.
            translate = partial(translate_values, known, settings, place.role, to_gguf=True)
            tensors[gguf_name] = _FileTensor(key if is_layer else None, cache(translate))

    dropped = _explain_dropping(model, known.form, extras)
    model = replace(model, dropped={**model.dropped, **dropped})
    return GgufArrangement(model, layers, residual, metadata, tensors)


def _check_generates_text(config: Config) -> None:
    class_name = get_class_name(config)
    if is_headless_class(config):
        instead = "would run it as a model that has a head"
        raise make_setting_error("architectures", class_name, instead)
    if _OTHER_TASK.search(class_name):
        instead = "would run it as a text generator, without its own head"
        raise make_setting_error("architectures", class_name, instead)


def _explain_dropping(model: Model, form: GgufForm, names: set[str]) -> dict[str, str]:
    """Return why each tensor is left out, and warn if one is the head for another task."""
    classifier, reasons, heads = Classifier(model), {}, []
    for name in sorted(names):
        if classifier.find_place(name).tower != Tower.TEXT:
            reasons[name] = TEXT_MODEL_ALONE
        else:
            reasons[name] = f"no part of a {form.name} in GGUF"
            heads += [name] if _OTHER_HEAD.match(name) else []
    if heads:
        warn_of_fault(
            f"{model.name}: GGUF has no place for {quote(heads)}, "
            "so the file is a text generator, and gives no scores"
        )
    return reasons


def _check_tensors(model: Model, blueprint: Blueprint) -> tuple[set[str], set[str]]:
    """Return the names of the tensors that the config calls for, all sound, and of the others."""
    shapes, separate = blueprint.list_shapes(), unstack_experts(model.views, model.config)
    for error in find_misfits(separate, shapes, "tensors-complete", "config.json calls"):
        raise error
    wanted = set(map(name_stack, shapes))
    extras = separate.keys() - shapes.keys()
    for name in sorted(extras):
        if name_stack(name) in wanted:
            message = "it is one expert more than config.json calls for"
            raise UnsupportedError("gguf-setting", message, tensor=name)
    return wanted, extras


def _name_tensor(form: GgufForm, name: str, place: Place) -> str:
    """Return a tensor's name in the file, or refuse one that llama.cpp has no use for."""
    key, leaf = name_gguf_key(place), name.rpartition(".")[2]
    if key is None or (leaf == "bias" and place.role not in form.biased_roles):
        what = "tensor" if key is None else "bias"
        message = (
            f"llama.cpp has no such {what} in a {form.name}, and refuses a file that holds one"
        )
        raise UnsupportedError("gguf-setting", message, tensor=name)
    if place.role == Role.HEAD and form.is_always_tied:
        instead = f"always ties the head of a {form.name}"
        raise make_setting_error("tie_word_embeddings", False, instead)
    return f"{key}.{leaf}"


def _is_layer(leaf: str, view: View, place: Place) -> bool:
    return leaf == "weight" and len(view.shape) > 1 and place.role != Role.ROUTER


def _widen(view: View, place: Place) -> View:
    """llama.cpp aborts on a norm or a bias that is not F32. A router may keep its blocks."""
    if place.role == Role.ROUTER and not view.is_dense and not find_type_obstacle(view.codec):
        return view
    return recode(view, Dense(F32))


def arrange_stored_gguf(model: Model) -> GgufArrangement:
    """Arrange a GGUF of any architecture as it is. The matrices that we know by name are layers."""
    metadata = Metadata()
    for file in reversed(model.files):
        if isinstance(file.metadata, Metadata):
            for key, value in file.metadata.items():
                metadata.put(key, file.metadata.types[key], value)

    views = stack_old_experts(model.views)
    if len(views) < len(model.views):
        change = "stacked the experts, as llama.cpp no longer loads a tensor for each"
        model = replace(model, views=views).note_repair("tensors", change)
    checkpoint_keys = map_gguf_keys(draw_gguf_blueprint(metadata, views))
    layers, residual, tensors = {}, {}, {}
    for name, view in model.views.items():
        gguf_key, _, leaf = name.rpartition(".")
        key = checkpoint_keys.get(gguf_key) or guess_checkpoint_key(gguf_key) or ""
        place = guess_place(key or gguf_key)
        if key and _is_layer(leaf, view, place) and view.dtype.is_float and view.size:
            layers[key], tensors[name] = Layer(view, None, place), _FileTensor(key)
        else:
            residual[name], tensors[name] = view, _FileTensor(None)
    return GgufArrangement(model, layers, residual, metadata, tensors)
