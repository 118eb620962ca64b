"""`convert --to uqff`: any model as a 1.2 export, with its quantized bytes as they are."""

from dataclasses import replace
from functools import partial

from uqff.core.model import Model
from uqff.core.plan import Outputs
from uqff.core.recode import recode
from uqff.core.view import View
from uqff.errors import InvalidError, warn
from uqff.formats.uqff1.report import RequestedType
from uqff.formats.uqff1.writing import LayerViews
from uqff.jobs import keeping
from uqff.jobs.convert import Conversion
from uqff.jobs.export import Variant, check_export_folder, plan_export, side_files
from uqff.jobs.quantize import warn_if_unloadable
from uqff.jobs.restoring import whole_source
from uqff.jobs.sources import carried_metadata
from uqff.models.architectures import is_tied
from uqff.models.experts import STACKED, stack_experts
from uqff.models.layout import UNTIED, fuse_glm4, head_and_embedding, set_tied, stepped
from uqff.models.policy import Arrangement, arrange, fitted, is_sliced, portable_dense
from uqff.quant.codec import Family
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F32
from uqff.quant.types import TYPES

_UNSTACKABLE = (
    Family.HQQ,
    Family.FP8,
    Family.F8Q8,
    Family.MXFP4,
)  # only GPT-OSS runs experts in the last


def _as_stored(model: Model) -> Arrangement:
    """Keep a UQFF model's own division into layers and residual."""
    views = stack_experts(stepped(model, fuse_glm4).views)
    keys = model.layers | {
        key.replace(".mlp.gate_proj", ".mlp.gate_up_proj") for key in model.layers
    }
    layers = {}
    for name in [name for name in views if name.endswith(".weight")]:
        if (key := name.removesuffix(".weight")) in keys or STACKED.fullmatch(name):
            weight, bias = views.pop(name), views.get(f"{key}.bias")
            fits = (
                bias is not None and bias.shape == weight.shape[:-1]
            )  # GPT-2's do not, and stay in the residual
            layers[key] = LayerViews(weight, views.pop(f"{key}.bias") if fits else None)
    config = keeping.export_config(model)
    if config is not None and is_tied(config):
        head, embedding = head_and_embedding(dict(model.views))
        # Before 1.2 a tied model ran a dense embedding and a quantized head. Tied, the engine now drops one of them.
        both = head is not None and head not in views and embedding in views
        set_tied(config, not both)
        config |= {UNTIED: True} if both else {}
    return Arrangement(layers, views, {}, config)


def _by_policy(work: Conversion, model: Model) -> Arrangement:
    arranged = arrange(model)
    layers, residual = dict(arranged.layers), dict(arranged.residual)
    # The engine refuses an F32 layer when it runs in 16 bits, but casts whatever lies in the residual.
    if work.recipe.dtype in (None, F32) and not all(
        layer.weight.is_dense for layer in layers.values()
    ):
        for key, (weight, bias) in arranged.layers.items():
            if (
                weight.codec.name == "f32"
                and len(weight.shape) == 2
                and not keeping.quantized_types(weight)
            ):
                residual |= {f"{key}.weight": weight} | (
                    {} if bias is None else {f"{key}.bias": bias}
                )
                del layers[key]
    return replace(arranged, layers=layers, residual=residual)


def _weight(work: Conversion, name: str, weight: View) -> View:
    cause = keeping.obstacle(weight)
    if cause is None and len(weight.shape) == 3:
        native = (
            weight.codec.family == Family.MXFP4
            and (work.model.config or {}).get("model_type") == "gpt_oss"
        )
        if weight.codec.family in _UNSTACKABLE and not native:
            cause = f"the engine cannot run {weight.codec.name} experts"
        elif weight.codec.family == Family.AFQ and work.recipe.fallback is not None:
            cause = f"the engine cannot run {weight.codec.name} experts on a CPU"
    fit = partial(fitted, sliced=is_sliced(name.removesuffix(".weight"), work.model.config))
    if cause is None and len(weight.shape) == 2:
        cause = fit(weight, weight.codec)[1]
    if cause is not None:
        return keeping.fall_back(work, name, weight, cause, fit)
    if not weight.is_dense or not weight.dtype.is_float:
        return weight
    if work.recipe.dtype is not None:
        return recode(weight, Dense(work.recipe.dtype, Family.GGML))
    return keeping.changed(
        work, name, weight, portable_dense(weight), "a dense layer is f32, f16 or bf16"
    )


def _bias(work: Conversion, name: str, bias: View | None) -> View | None:
    """The engine does not cast a bias, and runs in F32 on a CPU unless it is told otherwise."""
    if bias is None or not bias.dtype.is_float:
        return bias
    if work.recipe.dtype is not None:
        return recode(bias, Dense(work.recipe.dtype))
    return keeping.changed(
        work, name, bias, Dense(F32), "a bias must have the dtype that the engine runs in"
    )


def plan(work: Conversion) -> Outputs:
    recipe = work.recipe
    check_export_folder(recipe.output)
    keeping.check_options(work)
    model = whole_source(work)
    arranged = _as_stored(model) if model.format == "uqff" else _by_policy(work, model)
    if not arranged.layers:
        message = (
            "it has no matrix of floats named *.weight, so there is nothing to make a layer of"
        )
        raise InvalidError("source-has-layers", message, file=model.name)
    work.dropped |= arranged.dropped
    layers = {
        key: LayerViews(_weight(work, f"{key}.weight", weight), _bias(work, f"{key}.bias", bias))
        for key, (weight, bias) in arranged.layers.items()
    }
    residual = {
        name: keeping.residual_tensor(work, name, view) for name, view in arranged.residual.items()
    }
    weights = {key: layer.weight for key, layer in layers.items()}
    if any(
        len(weight.shape) == 3 and weight.codec.family == Family.AFQ for weight in weights.values()
    ):
        warn(
            "mistral.rs runs AFQ experts on Metal but not on a CPU; --fallback q4k re-encodes them for one"
        )
    if model.format != "uqff":
        warn_if_unloadable(model, ())
    name = keeping.set_name(model, weights.values())
    default = name if name in TYPES else None
    targets = {
        key: RequestedType(default or w.codec.name, w.codec.name)
        for key, w in weights.items()
        if not w.is_dense
    }
    sides = side_files(arranged.config, model.assets())
    variant = Variant(name, layers, targets)
    return plan_export(
        recipe.output, [variant], residual, sides, carried_metadata(model), recipe.max_shard_size
    )
