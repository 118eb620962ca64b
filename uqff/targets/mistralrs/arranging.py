"""Dividing a model into the layers and the residual of a UQFF 1.x export."""

import re
from dataclasses import replace

from uqff.architectures.classifier import Classifier
from uqff.architectures.description import MistralRsLoader
from uqff.architectures.experts import is_stack_name, stack_experts
from uqff.architectures.registry import find_architecture, find_mistralrs_loader
from uqff.architectures.roles import ROUTED_EXPERTS, ROUTERS, Place, Role
from uqff.architectures.tying import find_head_and_embedding, is_tied, set_tied
from uqff.core.model import Config, Model
from uqff.core.recode import recode
from uqff.core.view import View
from uqff.errors import quote
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F32
from uqff.sources.editing import apply_edits
from uqff.sources.uqff_export import UNTIED, join_gate_and_up
from uqff.targets.target import Arrangement, Layer
from uqff.targets.types import list_quantized_types


def arrange_plain_model(model: Model) -> Arrangement:
    """Make a layer of each matrix that mistral.rs would quantize itself."""
    classifier, residual, layers = Classifier(model), dict(model.views), {}
    loader = find_mistralrs_loader(model.config)
    for name, view in model.views.items():
        key, place = name.removesuffix(".weight"), classifier.find_place(name)
        if _is_layer(name, view, place) and not is_read_from_residual(loader, key, place):
            layer = _take_layer(residual, key, place)
            # As F32 a bias runs beside every type.
            layers[key] = layer._replace(bias=layer.bias and recode(layer.bias, Dense(F32)))
    return Arrangement(model, layers, residual)


def is_read_from_residual(loader: MistralRsLoader, key: str, place: Place) -> bool:
    """Tell whether mistral.rs reads a matrix as a plain tensor, which a shard cannot hold."""
    if place.role in ROUTERS and not loader.quantizes_routers:
        return True
    is_listed = loader.plain_keys is not None and re.search(loader.plain_keys, key) is not None
    return is_listed or place.role == Role.POSITION_TABLE


def is_misplaced(config: Config | None, key: str, place: Place) -> bool:
    """Tell whether a layer is sure to be missed in a shard. No unknown loader is sure to."""
    architecture = find_architecture(config)
    loader = None if architecture is None else architecture.mistralrs
    return loader is not None and is_read_from_residual(loader, key, place)


def _is_layer(name: str, view: View, place: Place) -> bool:
    key = name.removesuffix(".weight")
    # The entries of a layer `K.weight` would be read as those of the layer `K`.
    if key in (name, "") or key.endswith(".weight"):
        return False
    if not view.dtype.is_float or not view.size:
        return False
    return len(view.shape) == (3 if place.role in ROUTED_EXPERTS else 2)


def _take_layer(views: dict[str, View], key: str, place: Place) -> Layer:
    """Remove a weight from `views` with its bias, which mistral.rs would ignore in the residual."""
    weight, bias = views.pop(f"{key}.weight"), views.get(f"{key}.bias")
    if bias is None or not is_bias_of(bias, weight):
        return Layer(weight, None, place)
    return Layer(weight, views.pop(f"{key}.bias"), place)


def is_bias_of(bias: View, weight: View) -> bool:
    """Tell whether a shard can hold a bias. GPT-2's matrices are transposed, so theirs misfit."""
    return bias.shape == weight.shape[:-1]


def move_f32_layers_to_residual(arrangement: Arrangement) -> Arrangement:
    """Keep a quantized model running in any dtype, although some of its matrices are F32.

    mistral.rs refuses an F32 layer when it runs in 16 bits, but casts whatever the residual holds.
    """
    if all(layer.weight.is_dense for layer in arrangement.layers.values()):
        return arrangement
    layers, residual = dict(arrangement.layers), dict(arrangement.residual)
    for key, (weight, bias, _) in arrangement.layers.items():
        if (
            weight.codec.name == "f32"
            and len(weight.shape) == 2
            and not list_quantized_types(weight)
        ):
            del layers[key]
            residual[f"{key}.weight"] = weight
            if bias is not None:
                residual[f"{key}.bias"] = bias
    return replace(arrangement, layers=layers, residual=residual)


def arrange_export(model: Model) -> Arrangement:
    """Keep an export's own division, as far as mistral.rs can load it.

    What UQFF 0.x held apart is joined and stacked. A layer that it would not find leaves its shard.
    """
    residual = stack_experts(apply_edits(model, join_gate_and_up).views)
    misplaced = []
    joined = {key.replace(".mlp.gate_proj", ".mlp.gate_up_proj") for key in model.layers}
    classifier, layers = Classifier(model), {}
    for name in [name for name in residual if name.endswith(".weight")]:
        key, place = name.removesuffix(".weight"), classifier.find_place(name)
        if key in model.layers and is_misplaced(model.config, key, place):
            misplaced.append(name)
        elif key in model.layers or key in joined or is_stack_name(name):
            layers[key] = _take_layer(residual, key, place)
    if misplaced:
        moved = f"moved {len(misplaced):,}, such as {quote(misplaced[0])}, to the residual"
        model = model.note_repair("tensors", f"{moved}, where mistral.rs looks for them")
    config = None if model.config is None else _state_tying(model, model.config, residual)
    return Arrangement(replace(model, config=config), layers, residual)


def _state_tying(model: Model, config: Config, residual: dict[str, View]) -> Config:
    """Before UQFF 1.2 a tied model ran a dense embedding and a quantized head.

    Today's mistral.rs would drop one of the two, so such an export is declared untied.
    """
    if not is_tied(config):
        return config
    config = dict(config)
    head, embedding = find_head_and_embedding(model.views, config)
    has_both = head is not None and head not in residual and embedding in residual
    set_tied(config, not has_both)
    if has_both:
        config[UNTIED] = True
    return config
