"""Completing the source of a conversion.

Old releases of mistral.rs left tensors and side files out of their exports. What a source lacks is
taken from the original checkpoint if that is given, and is named otherwise.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from uqff.architectures.blueprint import draw_blueprint_of
from uqff.architectures.classifier import Classifier
from uqff.architectures.experts import restack_experts
from uqff.architectures.registry import find_architecture
from uqff.architectures.roles import Role
from uqff.architectures.tying import TIE_KEY, find_head_and_embedding, is_tied, set_tied
from uqff.core.model import Layout, Model
from uqff.core.recode import decode_view
from uqff.core.view import ArrayView, View
from uqff.errors import Findings, InvalidError, warn_of_fault
from uqff.formats.assets import CONFIG, TOKENIZER_CONFIG
from uqff.opening.record_names import is_unnamed, name_records, require_names
from uqff.quant.codec import Shape
from uqff.quant.dtypes import F32
from uqff.sources.editing import apply_edits
from uqff.sources.packed_experts import unpack_experts
from uqff.sources.plain import decode_checkpoint
from uqff.sources.prequantized import drop_quantization_config
from uqff.sources.side_files import SideFiles
from uqff.sources.tying import find_trained_head
from uqff.sources.uqff_export import join_gate_and_up, repair_export, restore_rope_order

_SAMPLE_TENSORS, _SAMPLE_VALUES = 16, 1 << 14
# How far a source may lie from its original, relative to its values. Unrelated ones lie 1.4 away.
_ROUNDING_ERROR, _QUANTIZATION_ERROR = 0.02, 0.8
# Old releases added 1 to Gemma's norms in 16 bits, and took it off again when they saved them.
_ERROR_OF_ADDING_ONE = 2**-8
_MOST_NAMES_SHOWN = 8


def complete_source(model: Model, original: Model | None, *, zero_biases: bool) -> Model:
    """Return the model with all that can be had of it, and list what was taken in `restored`.

    Args:
        model: The source as it was opened. A UQFF export stays in its own layout.
        original: The checkpoint that it was made from, if the caller gave one.
        zero_biases: Put zeros in the place of layers' biases that an export has lost. mistral.rs
            runs without them, and other runtimes do not.
    """
    is_export = model.layout == Layout.UQFF
    if original is None and not is_export:
        return model
    if original is not None:
        model = _add_side_files(model, original)
    require_names(model)
    model = repair_export(model) if is_export else decode_checkpoint(model)
    missing = _list_missing(model)
    if original is not None and model.config is not None:
        model = _restore_tensors(model, original, missing)
        missing = {name: shape for name, shape in missing.items() if name not in model.views}
    return _report_missing(model, missing, original, zero_biases)


def _add_side_files(model: Model, original: Model) -> Model:
    """Exports of mistral.rs 0.3.1 came with neither config nor tokenizer."""
    list_own_assets = model.assets
    model = replace(model, assets=lambda: {**original.assets(), **list_own_assets()})
    model = _restore_chat_template(model, original)
    if model.config is not None or original.config is None:
        return model
    model = replace(model, config=original.config)
    if is_unnamed(model):
        findings = Findings(collect=True)
        model = name_records(model, findings)
        if findings.errors:
            raise findings.errors[0]
    return model


def _restore_chat_template(model: Model, original: Model) -> Model:
    """The original may keep its template in a file that the source has without one."""
    files = SideFiles(model)
    lost = SideFiles(original).list_templates()
    if lost and not files.list_templates():
        named = [{"name": name, "template": text} for name, text in lost.items()]
        template = lost["default"] if lost.keys() == {"default"} else named
        files.update(
            TOKENIZER_CONFIG, {"chat_template": template}, "put in the original's template"
        )
    return files.finish()


def _name_like_blueprint(model: Model) -> dict[str, View]:
    return restack_experts(apply_edits(unpack_experts(model), join_gate_and_up).views, model.config)


def _list_missing(model: Model) -> dict[str, Shape]:
    if model.config is None:
        return {}
    present = _name_like_blueprint(model)
    blueprint = draw_blueprint_of(
        replace(model, views=present, config=drop_quantization_config(model.config))
    )
    shapes = {} if blueprint is None else blueprint.list_shapes()
    return {name: shape for name, shape in shapes.items() if name not in present}


def _restore_tensors(model: Model, original: Model, missing: Mapping[str, Shape]) -> Model:
    original = decode_checkpoint(original)
    theirs = _name_like_blueprint(original)
    taken = {name: decode_view(theirs[name]) for name in missing if name in theirs}
    for name, view in taken.items():
        if view.shape != missing[name]:
            wanted = f"the config of {model.name} calls for {list(missing[name])}"
            message = f"its shape is {list(view.shape)}, and {wanted}"
            raise InvalidError("original-matches", message, file=original.name, tensor=name)
    taken |= _take_lost_towers(model, theirs)
    # mistral.rs believes a config that ties them, and so leaves a trained head out of its export.
    if head := _find_lost_head(model, original):
        taken[head], config = decode_view(theirs[head]), dict(model.config or {})
        set_tied(config, False)
        change = f"set {TIE_KEY} to false, as the original's head differs from its embedding"
        model = replace(model, config=config).note_repair(CONFIG, change)
    if not taken:
        return model

    reordered = restore_rope_order(model)
    _check_same_model(_name_like_blueprint(reordered), theirs, original.name)
    classifier = Classifier(model)
    if any(classifier.find_place(name).role in (Role.QUERY, Role.KEY) for name in taken):
        model = reordered  # all of Q and K must be in one order
    return replace(model, views={**model.views, **taken}, restored=tuple(sorted(taken)))


def _find_lost_head(model: Model, original: Model) -> str | None:
    own_head, embedding = find_head_and_embedding(model.views, model.config)
    if own_head is not None or embedding not in original.views:
        return None
    return find_trained_head(original)


def _take_lost_towers(model: Model, theirs: Mapping[str, View]) -> dict[str, View]:
    """Return the original's other towers, if the model holds nothing but its text model."""
    architecture = find_architecture(model.config)
    prefixes = () if architecture is None else tuple(architecture.towers)
    if any(name.startswith(prefixes) for name in model.views):
        return {}
    return {name: decode_view(view) for name, view in theirs.items() if name.startswith(prefixes)}


def _check_same_model(ours: Mapping[str, View], theirs: Mapping[str, View], file: str) -> None:
    """Compare a sample of the tensors that both hold. A light fine-tune passes for the same."""
    shared = [
        name for name, view in ours.items() if name in theirs and view.dtype.is_float and view.size
    ]
    stride = max(1, -(-len(shared) // _SAMPLE_TENSORS))
    for name in shared[::stride]:
        if not _start_alike(ours[name], theirs[name]):
            message = (
                "it differs from the source's, so this is another model; "
                "name the checkpoint that was quantized"
            )
            raise InvalidError("original-matches", message, file=file, tensor=name)


def _start_alike(ours: View, theirs: View) -> bool:
    if ours.shape != theirs.shape:
        return False
    count = min(ours.size, _SAMPLE_VALUES)
    found, wanted = (
        view.read_values(0, count, F32).view("<f4").astype(float) for view in (ours, theirs)
    )
    is_only_rounded = all(
        view.dtype.bits > 8 and all(origin.is_dense for origin in view.origins())
        for view in (ours, theirs)
    )
    relative_error = _ROUNDING_ERROR if is_only_rounded else _QUANTIZATION_ERROR
    allowed = relative_error * np.linalg.norm(wanted) + _ERROR_OF_ADDING_ONE * np.sqrt(count)
    return bool(np.linalg.norm(found - wanted) <= allowed)


def _report_missing(
    model: Model, missing: Mapping[str, Shape], original: Model | None, zero_biases: bool
) -> Model:
    if original is None:
        remedy = "--original CHECKPOINT supplies what is missing"
    else:
        remedy = f"so does {original.name}"
    biases = [
        name
        for name in missing
        if name.endswith(".bias") and name.removesuffix(".bias") in model.layers
    ]
    harmless = {*biases, _find_spare_embedding(model, missing)}
    if needed := [name for name in missing if name not in harmless]:
        lack = f"lacks {_join_names(needed)}; {remedy}"
        if model.has_records:
            raise InvalidError("config-tensors", f"it {lack}", file=model.name)
        warn_of_fault(
            f"{model.name} {lack}"
        )  # named layers may be in a form that no blueprint lists
    if biases:
        effect = "zeros are written instead" if zero_biases else "the output lacks the same"
        lack = f"lacks {_join_names(biases)}, which mistral.rs ran without"
        warn_of_fault(f"{model.name} {lack}, so {effect}; {remedy}")
    if not zero_biases:
        return model
    zeros = {name: ArrayView(np.zeros(missing[name], np.float32), name) for name in biases}
    return replace(model, views={**model.views, **zeros})


def _find_spare_embedding(model: Model, missing: Mapping[str, Shape]) -> str | None:
    """Return the name of a missing embedding for which a tied model's head can stand in."""
    head, _ = find_head_and_embedding(model.views, model.config)
    _, embedding = find_head_and_embedding(missing, model.config)
    return embedding if head is not None and is_tied(model.config or {}) else None


def _join_names(names: Sequence[str]) -> str:
    shown, rest = names[:_MOST_NAMES_SHOWN], len(names) - _MOST_NAMES_SHOWN
    return ", ".join(shown) + (f" and {rest:,} more" if rest > 0 else "")
