"""A model's tensors against those that its config calls for, where the architecture is known."""

import re
from collections.abc import Mapping
from dataclasses import replace

from uqff.architectures.blueprint import Blueprint, draw_blueprint
from uqff.architectures.classifier import Classifier
from uqff.architectures.experts import name_stack, restack_foreign_experts
from uqff.architectures.registry import get_class_name
from uqff.architectures.roles import NORMS, Role
from uqff.core.model import Layout, Model
from uqff.core.view import View
from uqff.errors import Finding, UnsupportedError, UqffError, locate_errors
from uqff.formats.assets import CONFIG
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.jobs.verify.subject import Subject
from uqff.quant.codec import Shape
from uqff.sources.gguf import list_misfit_tensors
from uqff.sources.stand_ins import REPLACED

_NUMBER = re.compile(r"\.\d+\.")


def check_config(subject: Subject) -> None:
    """Report tensors that are missing, misshapen or surplus, and note which ones are expected."""
    if _report_gguf_misfits(subject):
        return
    checkpoint = _decode_if_possible(subject)
    if checkpoint is None:
        return
    checkpoint = replace(
        checkpoint, views=restack_foreign_experts(checkpoint.views, checkpoint.config)
    )
    blueprint = _choose_blueprint(checkpoint)
    if blueprint is None:
        return
    views, classifier = checkpoint.views, Classifier(checkpoint)
    wanted = _list_wanted(subject.model, checkpoint, blueprint, classifier)
    roles = {name: classifier.find_place(name).role for name in wanted if name in views}
    _note_expected(subject, views, roles, blueprint)

    origin = "the metadata" if subject.model.layout == Layout.GGUF else CONFIG
    missing = [name for name in wanted if name not in views]
    report_absent(subject, "config-tensors", missing, f"{origin} calls for it")
    report_misshapen(subject, "config-tensors", views, wanted, f"{origin} calls for")
    _report_misnamed(subject, views, roles)
    spare = {f"{key}.weight" for key in blueprint.list_places()} - wanted.keys()
    _report_surplus(
        subject, {name: views[name] for name in views if name not in spare}, wanted, origin
    )


def name_as_stored(model: Model, name: str) -> str:
    """Return what the files call a checkpoint's tensor. UQFF 1.x has one for all the experts."""
    has_stacks = model.layout == Layout.UQFF and model.version is not None and not model.has_records
    return name_stack(name) if has_stacks and name not in model.views else name


def report_absent(subject: Subject, rule: str, names: list[str], evidence: str) -> None:
    """Report missing tensors, unless a lost file or another finding explains their absence."""
    if not subject.is_whole:
        return
    model, faulty, found = subject.model, subject.faulty, []
    message = f"it is missing, though {evidence}"
    for name in dict.fromkeys(name_as_stored(model, name) for name in names):
        is_head_bias = (
            name.endswith(".bias") and subject.classifier.find_place(name).role == Role.HEAD
        )
        if is_head_bias and model.layout == Layout.UQFF:
            excuse = "mistral.rs leaves it out of its exports, and runs without it"
            subject.findings.warn(rule, f"{message}; {excuse}", file=model.name, tensor=name)
        elif faulty.isdisjoint((name, name.removesuffix(".bias") + ".weight")):
            found.append(Finding(rule, "error", model.name, name, message))
    subject.report(found)


def report_misshapen(
    subject: Subject, rule: str, views: Mapping[str, View], wanted: Mapping[str, Shape], whose: str
) -> None:
    """Report the tensors that are there with another shape than the wanted one."""
    found, faulty = {}, subject.faulty
    for name, shape in wanted.items():
        if name not in views or views[name].shape == shape:
            continue
        stored_name = name_as_stored(subject.model, name)
        if stored_name not in faulty:
            message = f"its shape is {list(views[name].shape)}, and {whose} {list(shape)}"
            found[stored_name] = Finding(rule, "error", views[name].file, stored_name, message)
    subject.report(list(found.values()))


def _report_gguf_misfits(subject: Subject) -> bool:
    """Reading a GGUF as a checkpoint stops at the first misfit, so here they are all listed."""
    model = subject.model
    if model.layout != Layout.GGUF or not subject.is_whole:
        return False
    try:
        errors = list_misfit_tensors(model)
    except UqffError:  # decoding will raise it again
        return False
    subject.report(
        [
            Finding(error.rule, "error", error.file or model.name, error.tensor, error.message)
            for error in errors
        ]
    )
    return bool(errors)


def _decode_if_possible(subject: Subject) -> Model | None:
    """A model without names, or one that another tool has quantized, may be sound all the same."""
    try:
        return subject.decode()
    except UnsupportedError as error:
        if error.rule == "rope-layout":
            raise
        return None


def _choose_blueprint(checkpoint: Model) -> Blueprint | None:
    """Take the model for one with a head or for an embedding model, whichever its names fit."""
    config, views = checkpoint.config, checkpoint.views
    with locate_errors(checkpoint.folder.path(CONFIG)):
        options = [draw_blueprint(config, views, headless=headless) for headless in (False, True)]
    return max(
        filter(None, options),
        key=lambda blueprint: len(blueprint.list_shapes().keys() & views.keys()),
        default=None,
    )


def _list_wanted(
    stored: Model, checkpoint: Model, blueprint: Blueprint, classifier: Classifier
) -> dict[str, Shape]:
    shapes = blueprint.list_shapes()
    if stored.layout == Layout.UQFF:
        return shapes
    if shapes.keys().isdisjoint(checkpoint.views) or stored.files[0].name == RESIDUAL:
        return {}  # an adapter or a residual lies beside the config, and does not claim to be it
    if re.search(r"^$|CausalLM$|Generation$", get_class_name(checkpoint.config or {})):
        return shapes
    # A classifier, say, has another head.
    return {
        name: shape
        for name, shape in shapes.items()
        if classifier.find_place(name).role != Role.HEAD
    }


def _note_expected(
    subject: Subject, views: Mapping[str, View], roles: Mapping[str, Role], blueprint: Blueprint
) -> None:
    """Tell the check of values which stored tensors cannot be blank."""
    stored_roles = {views[name].name or name: role for name, role in roles.items()}
    subject.expected = frozenset(stored_roles)
    # Zeros are a sound weight for a norm that adds 1 to it. GGUF stores the sum.
    if subject.model.layout == Layout.GGUF or not blueprint.architecture.norms_add_one:
        subject.gains = frozenset(
            name
            for name, role in stored_roles.items()
            if role in NORMS and name.endswith(".weight")
        )


def _report_misnamed(
    subject: Subject, views: Mapping[str, View], roles: Mapping[str, Role]
) -> None:
    """We repair the name that mistral.rs gives Phi's final norm, but it cannot load that itself."""
    if subject.model.layout != Layout.UQFF or REPLACED in (subject.model.config or {}):
        return
    for name in views:
        if roles.get(name) == Role.FINAL_NORM and name not in subject.model.views:
            message = (
                f"it is stored as {views[name].name}, where mistral.rs does not look; "
                "uqff convert --to uqff renames it"
            )
            subject.findings.found.append(
                Finding("config-tensors", "error", views[name].file, name, message)
            )


def _report_surplus(
    subject: Subject, views: Mapping[str, View], wanted: Mapping[str, Shape], origin: str
) -> None:
    """A further block is ignored, and a further bias may be. Other extra tensors are harmless."""
    in_any_block = {_NUMBER.sub("..", name, count=1) for name in wanted}
    biases = {name.removesuffix("weight") + "bias" for name in wanted}
    surplus = [
        Finding("config-tensors", "warning", view.file, name, f"{origin} has no place for it")
        for name, view in views.items()
        if name not in wanted
        and (name in biases or _NUMBER.sub("..", name, count=1) in in_any_block)
    ]
    subject.report(surplus, 1)
