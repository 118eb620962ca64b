"""The tensors against what config.json calls for, where the architecture is known."""

import re
from collections.abc import Mapping

from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import Finding, UnsupportedError, UqffError, locate_errors
from uqff.formats.assets import CONFIG
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.jobs.compare import with_separate_experts
from uqff.jobs.verify.subject import Subject
from uqff.models.architectures import adds_one, class_name
from uqff.models.blueprint import blueprint
from uqff.models.experts import PROJECTION_OF
from uqff.models.gguf.layout import misfit_tensors
from uqff.quant.codec import Shape

_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(\w+)\.(weight|bias)", re.S)
_BLOCK = re.compile(r"(?<=layers\.)\d+")


def stored_name(model: Model, name: str) -> str:
    """What the files call a tensor of the Hugging Face layout. UQFF 1.x has one for all experts."""
    if (
        (match := _EXPERT.fullmatch(name))
        and model.format == "uqff"
        and model.version
        and model.version[0]
    ):
        return (
            name
            if name in model.views
            else f"{match[1]}.{PROJECTION_OF.get(match[2], match[2])}.{match[3]}"
        )
    return name


def _plain_model(subject: Subject) -> Model | None:
    """The Hugging Face layout, or None where there is none: without names, or quantized by another tool."""
    try:
        return subject.plain()
    except UnsupportedError as error:
        if error.rule == "rope-layout":
            raise
        return None


def _wanted(model: Model, views: Mapping[str, View]) -> dict[str, Shape]:
    config = model.config or {}
    with locate_errors(model.folder.path(CONFIG)):
        plans = [
            plan.tensors
            for headless in (False, True)
            if (plan := blueprint(config, views, headless=headless))
        ]
    wanted = max(plans, key=lambda tensors: len(tensors.keys() & views.keys()), default={})
    if model.format == "uqff":  # the engine has its own form for GPT-OSS's fused experts
        return {
            name: shape for name, shape in wanted.items() if not re.search(r"\.experts\.\D", name)
        }
    # An adapter or a residual is a file of its own beside the config, and makes no claim to be the model.
    if wanted.keys().isdisjoint(views) or model.files[0].name == RESIDUAL:
        return {}
    has_head = re.search(r"^$|CausalLM$|Generation$", class_name(config))
    return {name: shape for name, shape in wanted.items() if has_head or "lm_head." not in name}


def absent(subject: Subject, rule: str, names: list[str], whose: str) -> None:
    """Report the tensors that are missing and not known to be."""
    model, faulty = subject.model, subject.faulty
    found = []
    for name in (
        dict.fromkeys(stored_name(model, name) for name in names) if subject.is_whole else ()
    ):
        if name.endswith("lm_head.bias") and model.format == "uqff":
            message = f"it is missing, though {whose}; mistral.rs leaves it out of its exports, and runs without it"
            subject.findings.warn(rule, message, file=model.name, tensor=name)
        elif not {name, name.removesuffix(".bias") + ".weight"} & faulty:
            found.append(Finding(rule, "error", model.name, name, f"it is missing, though {whose}"))
    subject.report(found)


def misshapen(
    subject: Subject, rule: str, views: Mapping[str, View], wanted: Mapping[str, Shape], whose: str
) -> None:
    found, faulty = {}, subject.faulty
    for name, shape in wanted.items():
        if (
            name in views
            and views[name].shape != shape
            and (stored := stored_name(subject.model, name)) not in faulty
        ):
            message = f"its shape is {list(views[name].shape)}, and {whose} {list(shape)}"
            found[stored] = Finding(rule, "error", views[name].file, stored, message)
    subject.report(list(found.values()))


def _unused(
    subject: Subject, views: Mapping[str, View], wanted: Mapping[str, Shape], origin: str
) -> None:
    """A later block is ignored, and a bias is added or ignored by the runtime's whim. Other extras are harmless."""
    kinds = {_BLOCK.sub("", name) for name in wanted} | {
        name.removesuffix("weight") + "bias" for name in wanted
    }
    extra = [
        name
        for name in views
        if name not in wanted and (name in kinds or _BLOCK.sub("", name) in kinds)
    ]
    message = f"{origin} has no place for it"
    subject.report(
        [Finding("config-tensors", "warning", views[name].file, name, message) for name in extra], 1
    )


def _misnamed(subject: Subject, views: Mapping[str, View]) -> None:
    """The layout mends the name that the engine gives phi's final norm, but the engine cannot load the folder."""
    for name, view in views.items():
        if (
            subject.model.format == "uqff"
            and ".final_layernorm." in name
            and name not in subject.model.views
        ):
            message = f"it is stored as {view.name}, where mistral.rs does not look; uqff convert --to uqff renames it"
            subject.findings.found.append(
                Finding("config-tensors", "error", view.file, name, message)
            )


def _misfits_gguf(subject: Subject) -> bool:
    """The layout stops at the first tensor that does not fit a GGUF's keys, so here they are all listed."""
    if subject.model.format != "gguf" or not subject.is_whole:
        return False
    try:
        faults = misfit_tensors(subject.model)
    except UqffError:  # the layout's to judge
        return False
    subject.report(
        [
            Finding(f.rule, "error", f.file or subject.model.name, f.tensor, f.message)
            for f in faults
        ]
    )
    return bool(faults)


def check_config(subject: Subject) -> None:
    if _misfits_gguf(subject):
        return
    model = _plain_model(subject)
    if model is None or model.config is None:
        return
    views = with_separate_experts(model.views)
    wanted = _wanted(model, views)
    subject.expected = frozenset(views[name].name or name for name in wanted if name in views)
    if model.format == "gguf" or not adds_one(model.config):  # GGUF stores the sum
        subject.gains = frozenset(name for name in subject.expected if name.endswith("norm.weight"))
    origin = "the metadata" if model.format == "gguf" else CONFIG
    absent(
        subject,
        "config-tensors",
        [name for name in wanted if name not in views],
        f"{origin} calls for it",
    )
    misshapen(subject, "config-tensors", views, wanted, f"{origin} calls for")
    _misnamed(subject, views)
    _unused(subject, views, wanted, origin)
