"""The source of a conversion made whole: what its files lack is named, or taken from the original checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from uqff.core.model import Model
from uqff.core.recode import decode_view
from uqff.core.view import ArrayView, View
from uqff.errors import Findings, InvalidError, locate_errors, warn
from uqff.jobs.convert import Conversion
from uqff.jobs.keeping import quantized_types
from uqff.jobs.sources import plain
from uqff.models.architectures import architecture, is_tied
from uqff.models.blueprint import Blueprint, blueprint
from uqff.models.experts import separate_experts
from uqff.models.layout import (
    fuse_glm4,
    head_and_embedding,
    hf_layout,
    mended,
    split_rope_halves,
    stepped,
)
from uqff.models.naming import is_unnamed, name_records, require_names
from uqff.quant.codec import Shape
from uqff.quant.dtypes import F32

_SAMPLE_TENSORS, _SAMPLE_VALUES = 16, 1 << 14
# How far a source may lie from its original, relative to the values. An unrelated tensor lies 1.4 away.
_ROUNDED, _QUANTIZED = 0.02, 0.8
_ADDED_ONE = 2**-8  # old engines added 1 to Gemma's norms in 16 bits, and took it off again


def whole_source(work: Conversion, *, zero_biases: bool = False) -> Model:
    """A UQFF source in its stored layout, and any other in Hugging Face's.

    Old engines lost some layers' biases and ran without them. `zero_biases` puts zeros in their place.
    """
    model, original = work.model, work.original
    if original is not None:
        model = _with_side_files(model, original)
    require_names(model)
    if model.format == "uqff":
        model = mended(model)
    else:
        model, dropped = plain(model)
        work.dropped |= dropped
    if model.config is None or (model.format != "uqff" and original is None):
        return model
    missing = _missing(model)
    if original is not None:
        model = _restored(work, model, original, missing)
        missing = {name: shape for name, shape in missing.items() if name not in model.views}
    return _without(model, missing, original, zero_biases)


def whole_checkpoint(work: Conversion) -> Model:
    """Any source in Hugging Face's layout, for a target that needs every bias."""
    model = whole_source(work, zero_biases=True)
    return hf_layout(model) if model.format == "uqff" else model


def _with_side_files(model: Model, original: Model) -> Model:
    """Files from mistral.rs 0.3.1 came with neither config nor tokenizer."""
    own = model.assets
    model = replace(model, assets=lambda: {**original.assets(), **own()})
    if model.config is not None or original.config is None:
        return model
    model = replace(model, config=original.config)
    if not is_unnamed(model):
        return model
    findings = Findings(collect=True)
    model = name_records(model, findings)
    if findings.errors:
        raise findings.errors[0]
    return model


def _by_checkpoint_name(model: Model) -> dict[str, View]:
    return separate_experts(stepped(model, fuse_glm4).views)


def blueprint_of(model: Model, views: Mapping[str, View]) -> Blueprint | None:
    """What the model's config calls for. The names of `views` tell whether it is an embedding model."""
    with locate_errors(model.folder.path("config.json")):
        return blueprint(
            model.config or {}, views, headless=any(name.startswith("layers.") for name in views)
        )


def _missing(model: Model) -> dict[str, Shape]:
    present = _by_checkpoint_name(model)
    plan = blueprint_of(model, present)
    return (
        {}
        if plan is None
        else {name: shape for name, shape in plan.tensors.items() if name not in present}
    )


def _restored(work: Conversion, model: Model, original: Model, missing: dict[str, Shape]) -> Model:
    # GPT-OSS's experts are published in MXFP4, which the engine reads as it is.
    packed = any(name.endswith("_proj_blocks") for name in missing)
    theirs = _by_checkpoint_name(original if packed else plain(original)[0])
    taken = {name: decode_view(theirs[name]) for name in missing if name in theirs}
    for name, view in taken.items():
        if view.shape != missing[name]:
            message = f"its shape is {list(view.shape)}, and the config of {model.name} calls for {list(missing[name])}"
            raise InvalidError("original-matches", message, file=original.name, tensor=name)
    row = architecture(model.config or {})
    if row is not None and all(
        name.startswith(row.prefix) for name in model.views
    ):  # the vision tower is lost too
        taken |= {
            name: decode_view(view)
            for name, view in theirs.items()
            if not name.startswith(row.prefix)
        }
    if not taken:
        return model
    comparable = stepped(model, split_rope_halves)
    _check_same_model(_by_checkpoint_name(comparable), theirs, original.name)
    if any(".q_proj." in name or ".k_proj." in name for name in taken):
        model = comparable
    work.restored += sorted(taken)
    return replace(model, views={**model.views, **taken})


def _check_same_model(ours: dict[str, View], theirs: dict[str, View], file: str) -> None:
    """Compare a sample of the tensors that both hold. This tells another model, though not a light fine-tune."""
    shared = [
        name for name, view in ours.items() if name in theirs and view.dtype.is_float and view.size
    ]
    for name in shared[:: -(-len(shared) // _SAMPLE_TENSORS) or 1]:
        pair = ours[name], theirs[name]
        if pair[0].shape == pair[1].shape:
            a, b = (
                view.read_values(0, min(view.size, _SAMPLE_VALUES), F32).view("<f4").astype(float)
                for view in pair
            )
            exact = all(view.dtype.bits > 8 and not quantized_types(view) for view in pair)
            allowed = (_ROUNDED if exact else _QUANTIZED) * np.linalg.norm(
                b
            ) + _ADDED_ONE * np.sqrt(b.size)
            if np.linalg.norm(a - b) <= allowed:
                continue
        message = "it differs from the source's, so this is another model; name the checkpoint that was quantized"
        raise InvalidError("original-matches", message, file=file, tensor=name)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")


def _without(
    model: Model, missing: dict[str, Shape], original: Model | None, zero_biases: bool
) -> Model:
    remedy = (
        "--original CHECKPOINT supplies what is missing"
        if original is None
        else f"so does {original.name}"
    )
    biases = [
        name
        for name in missing
        if name.endswith(".bias") and name.removesuffix(".bias") in model.layers
    ]
    head, _ = head_and_embedding(dict(model.views))
    head_serves = head is not None and is_tied(model.config or {})
    needed = [
        name
        for name in missing
        if name not in biases and not (head_serves and "embed_tokens" in name)
    ]
    if needed and model.has_records:
        raise InvalidError(
            "config-tensors", f"it lacks {_listed(needed)}; {remedy}", file=model.name
        )
    if (
        needed
    ):  # named layers can be in forms that no blueprint has, so nothing is refused on its word
        warn(f"{model.name} lacks {_listed(needed)}; {remedy}")
    if biases:
        effect = "zeros are written instead" if zero_biases else "the output lacks the same"
        warn(
            f"{model.name} lacks {_listed(biases)}, which the engine ran without, so {effect}; {remedy}"
        )
    if not zero_biases:
        return model
    zeros = {name: ArrayView(np.zeros(missing[name], np.float32), name) for name in biases}
    return replace(model, views={**model.views, **zeros})
