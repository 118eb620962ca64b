"""Dividing a model into the layers and the residual of a UQFF 1.x export."""

import contextlib
from dataclasses import replace

from uqff.architectures.blueprint import draw_blueprint
from uqff.architectures.classifier import Classifier
from uqff.architectures.experts import is_stack_name, stack_experts, unstack_experts
from uqff.architectures.registry import find_mistralrs_loader
from uqff.architectures.roles import ROUTED_EXPERTS, ROUTERS, Place, Role
from uqff.architectures.tying import find_head_and_embedding, is_tied, set_tied
from uqff.core.model import Config, Model
from uqff.core.recode import recode
from uqff.core.view import View
from uqff.errors import InvalidError, quote, warn_of_fault
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F32
from uqff.sources.editing import apply_edits
from uqff.sources.uqff_export import UNTIED, join_gate_and_up
from uqff.targets.target import Arrangement, Layer
from uqff.targets.types import list_quantized_types


def arrange_plain_model(model: Model) -> Arrangement:
    """Make a layer of each matrix that mistral.rs would quantize itself."""
    classifier, residual, layers = Classifier(model), dict(model.views), {}
    quantizes_routers = find_mistralrs_loader(model.config).quantizes_routers
    for name, view in model.views.items():
        place = classifier.find_place(name)
        if _is_layer(name, view, place) and (quantizes_routers or place.role not in ROUTERS):
            key = name.removesuffix(".weight")
            layer = _take_layer(residual, key, place)
            # As F32 a bias runs beside every type.
            layers[key] = layer._replace(bias=layer.bias and recode(layer.bias, Dense(F32)))
    return Arrangement(model, layers, residual)


def _is_layer(name: str, view: View, place: Place) -> bool:
    key = name.removesuffix(".weight")
    # The entries of a layer `K.weight` would be read as those of the layer `K`.
    if key in (name, "") or key.endswith(".weight"):
        return False
    # mistral.rs looks for position tables, as for most routers, in the residual only.
    if not view.dtype.is_float or not view.size or place.role == Role.POSITION_TABLE:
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
    """Keep an export's own division, but join and stack what UQFF 0.x held apart."""
    residual = stack_experts(apply_edits(model, join_gate_and_up).views)
    joined = {key.replace(".mlp.gate_proj", ".mlp.gate_up_proj") for key in model.layers}
    classifier, layers = Classifier(model), {}
    for name in [name for name in residual if name.endswith(".weight")]:
        key = name.removesuffix(".weight")
        if key in model.layers or key in joined or is_stack_name(name):
            layers[key] = _take_layer(residual, key, classifier.find_place(name))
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


def warn_if_incomplete(model: Model) -> None:
    """Warn of a source that lacks some of its blocks' weights. One that lacks most is meant so."""
    with contextlib.suppress(InvalidError):  # a config that cannot be followed tells nothing
        blueprint = draw_blueprint(model.config, model.views)
        wanted = [
            prefix + name
            for prefix, block, part in ([] if blueprint is None else blueprint.body)
            for name, _ in part.list_tensors()
            if block is not None and name.endswith(".weight")
        ]
        present = model.views.keys() | unstack_experts(model.views).keys()
        absent = [name for name in wanted if name not in present]
        if 0 < 2 * len(absent) < len(wanted):
            warn_of_fault(
                f"{model.name} lacks {len(absent):,} of the weights that config.json calls for, "
                f"such as {quote(absent[0])}; mistral.rs will not run the export"
            )
