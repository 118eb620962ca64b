"""The one way from an open model to the files of an output.

`quantize`, `convert` and the model generator differ only in the assignments that they pass:

1. The source is made plain and the target arranges it. A source that is in the target's layout
   already is repacked instead, as it is.
2. Each assignment gives every layer a type, which makes one variant. A budget reads a few rows of
   each layer for that.
3. The tensors become views that encode as they are read. Nothing is encoded yet.
4. The target lays out the files, and says what will keep its runtime from running them.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from uqff.core.model import Layout, Model, Repair
from uqff.core.plan import Dropped, OutputFile, Outputs
from uqff.core.recode import Finite
from uqff.core.tensor import encode_view
from uqff.core.view import View
from uqff.errors import ArgumentError, InvalidError, collect_faults, quote, warn_of_fault
from uqff.execution.source_digests import watch_sources
from uqff.jobs.assignment import Assignment, LayerType, Planning
from uqff.jobs.summary import VariantSummary, summarize_variant
from uqff.jobs.underflow import Encoding, describe_wiped
from uqff.quant.codec import Codec, Importance
from uqff.sources.adapters import explain_ignored_adapter, refuse_adapter
from uqff.sources.completing import complete_source
from uqff.sources.earlier_types import read_earlier_types
from uqff.sources.fingerprint import Fingerprint, find_fingerprint
from uqff.sources.plain import decode_checkpoint, make_plain, mend_as_saved
from uqff.sources.samples import Sampler
from uqff.targets.target import Arrangement, Obstacle, Target, TypeChoice, Variant
from uqff.targets.types import list_quantized_types

_StoredViews: TypeAlias = dict[tuple[View, Codec, int], View]
"""The view that stores a tensor, by the tensor, the type and the identity of the importance.

Variants that store a tensor alike get the very same view, which the job then encodes only once.
"""


@dataclass(frozen=True, slots=True)
class Recoded:
    """A tensor whose stored type had to change.

    Attributes:
        name: The tensor's name.
        source_type: The type that it had. Several, joined by `+`, if its pieces differed.
        type: The type that it has in the output.
        reason: Why it could not keep its type.
    """

    name: str
    source_type: str
    type: str
    reason: str


class PlannedVariant(NamedTuple):
    """One variant, with what the job's result tells of it."""

    variant: Variant
    types: dict[str, LayerType]
    recoded: list[Recoded]
    encodings: list[Encoding]


class PlannedJob(NamedTuple):
    outputs: Outputs
    variants: list[PlannedVariant]
    dropped: tuple[Dropped, ...]
    restored: tuple[str, ...]
    repairs: tuple[Repair, ...]
    commands: tuple[str, ...]


def plan_job(stored: Model, target: Target[Any], assignments: Sequence[Assignment]) -> PlannedJob:
    """Plan the output of a model as it was opened, with one variant for each assignment."""
    target.check_request()
    if target.request.card and target.card_facts is None:
        raise ArgumentError("--card (card=True) applies to UQFF 1.2 and GGUF only")
    if target.takes_plain_model:
        refuse_adapter(stored)
    for message in explain_ignored_adapter(stored):
        warn_of_fault(f"{stored.name}: {message}")
    arrangement, plain = _arrange(mend_as_saved(stored), target)
    arrangement = replace(arrangement, model=target.repair(arrangement.model))
    if not arrangement.layers and target.needs_layers:
        purpose = "make a layer of" if target.request.keeps_types else "quantize"
        message = f"it has no matrix of floats named *.weight, so there is nothing to {purpose}"
        raise InvalidError("source-has-layers", message, file=stored.name)

    sampler = Sampler()
    fingerprint = find_fingerprint(stored, plain, sampler)
    stored_views: _StoredViews = {}

    def plan_variant(assignment: Assignment) -> PlannedVariant:
        def store(types: dict[str, LayerType]) -> PlannedVariant:
            entry = _store_types(arrangement, target, assignment, types, fingerprint, stored_views)
            return _note_earlier_types(entry, stored)

        def summarize(types: dict[str, LayerType]) -> VariantSummary:
            variant = store(types).variant
            with collect_faults():  # Planning the real files will tell of them.
                files = target.plan_weight_files(arrangement, variant)
            return summarize_planned_variant(variant, files)

        return store(assignment.assign(arrangement, target, Planning(stored, plain, summarize)))

    planned = list(map(plan_variant, assignments))
    variants = [entry.variant for entry in planned]
    outputs = _plan_files(target, arrangement, variants)
    _warn_of(found for variant in variants for found in target.find_obstacles(arrangement, variant))
    check_remote_digests = watch_sources(outputs.files, stored, target.request.original)
    if fingerprint is not None:
        for file in outputs.files:
            file.complete_header = fingerprint.complete_header

    def replan() -> Outputs:
        target.check_request()
        return _plan_files(target, arrangement, variants)

    def find_faults(strict: bool) -> list[str]:
        encodings = [encoding for entry in planned for encoding in entry.encodings]
        return [*describe_wiped(encodings, sampler), *(check_remote_digests() if strict else [])]

    outputs = replace(outputs, replan=replan, find_faults=find_faults)

    model = arrangement.model
    dropped = tuple(Dropped(name, reason) for name, reason in sorted(model.dropped.items()))
    commands = target.list_commands(arrangement, outputs)
    return PlannedJob(outputs, planned, dropped, model.restored, model.repairs, commands)


def _plan_files(
    target: Target[Any], arrangement: Arrangement, variants: Sequence[Variant]
) -> Outputs:
    outputs = target.plan_files(arrangement, variants)
    if not target.request.card or target.card_facts is None:
        return outputs
    from uqff.jobs.card import add_card  # it brings YAML along

    summaries = list(map(summarize_planned_variant, variants, outputs.variants))
    return add_card(outputs, arrangement.model, summaries, target.request, target.card_facts)


def summarize_planned_variant(variant: Variant, files: Sequence[OutputFile]) -> VariantSummary:
    """Return the size and the types of a variant that is to have these files."""
    views = list(variant.residual.values())
    for weight, bias, _ in variant.layers.values():
        views += [weight] if bias is None else [weight, bias]
    name = variant.mix or variant.name or ""
    return summarize_variant(name, {file.name: file.nbytes for file in files}, views)


def _arrange(stored: Model, target: Target[Any]) -> tuple[Arrangement, Model | None]:
    """Return the target's arrangement, and the plain model if it was made from one."""
    if target.can_repack(stored):
        return target.repack(stored), None
    model = stored
    if target.request.keeps_types:
        model = complete_source(model, target.request.original, zero_biases=True)
    model = make_plain(model) if target.takes_plain_model else decode_checkpoint(model)
    return target.arrange(model), model if target.takes_plain_model else None


def _store_types(
    arrangement: Arrangement,
    target: Target[Any],
    assignment: Assignment,
    types: dict[str, LayerType],
    fingerprint: Fingerprint | None,
    stored_views: _StoredViews,
) -> PlannedVariant:
    recoded: list[Recoded] = []
    encodings: list[Encoding] = []

    def store(
        name: str, view: View, choice: TypeChoice, importance: Importance | None = None
    ) -> View:
        source_type = "+".join(list_quantized_types(view)) or view.codec.name
        if choice.reason is not None and source_type != choice.codec.name:
            recoded.append(Recoded(name, source_type, choice.codec.name, choice.reason))
        encodings.append(Encoding(name, view, choice.codec))
        key = view, choice.codec, id(importance)
        if key not in stored_views:
            view = encode_view(view, choice.codec, importance)
            is_checked = assignment.checks_values and _is_dense_parameter(name, view)
            stored_views[key] = Finite(view) if is_checked else view
        return stored_views[key]

    layers, requested = {}, {}
    for key, layer in arrangement.layers.items():
        codec, wanted, reason, importance, _ = types[key]
        if importance is None:
            importance = arrangement.usual_importances.get(key)
        weight = store(f"{key}.weight", layer.weight, TypeChoice(codec, reason), importance)
        bias = layer.bias
        if bias is not None:
            bias = store(f"{key}.bias", bias, target.choose_bias_type(arrangement, bias, weight))
        layers[key] = layer._replace(weight=weight, bias=bias)
        requested[key] = TypeChoice(wanted, reason)
    residual = {
        name: store(name, view, target.choose_residual_type(arrangement, view))
        for name, view in arrangement.residual.items()
    }
    is_retyped = any(
        types[key].codec != old.weight.codec for key, old in arrangement.layers.items()
    )
    variant = Variant(
        assignment.name, layers, residual, requested, assignment.mix, fingerprint, is_retyped
    )
    return PlannedVariant(variant, types, recoded, encodings)


def _note_earlier_types(planned: PlannedVariant, stored: Model) -> PlannedVariant:
    if stored.layout == Layout.CHECKPOINT:  # It is the original, even if it is quantized.
        return planned
    names = read_earlier_types(stored)
    for _, view, codec in planned.encodings:
        names |= set(list_quantized_types(view)) - {codec.name}
    return planned._replace(variant=replace(planned.variant, earlier_types=frozenset(names)))


def _is_dense_parameter(name: str, view: View) -> bool:
    """Other buffers, such as attention masks, may hold infinities by design."""
    return view.is_dense and view.dtype.is_float and name.endswith((".weight", ".bias"))


def _warn_of(obstacles: Iterable[Obstacle]) -> None:
    """Tell of each obstacle once, although several variants may have it."""
    for cause, tensors, is_intended in dict.fromkeys(obstacles):
        message = cause
        if tensors:
            others = f" and {len(tensors) - 1:,} more" if len(tensors) > 1 else ""
            message += f" (in {quote(tensors[0])}{others})"
        if is_intended:
            logging.getLogger("uqff").info("note: %s", message)
        else:
            warn_of_fault(message)
