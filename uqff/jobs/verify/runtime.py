"""A model as the runtime of its format will see it. The rules are those of `uqff.targets`."""

from collections.abc import Callable, Iterable

from uqff.core.model import Layout, Model, Repair
from uqff.errors import Finding, InvalidError
from uqff.formats.assets import CONFIG
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.jobs.verify.report import check_report
from uqff.jobs.verify.subject import Subject
from uqff.sources.adapters import explain_ignored_adapter
from uqff.sources.methods import is_mlx
from uqff.sources.plain import mend_as_saved
from uqff.sources.wrappers import add_body_prefix
from uqff.storage.folder import LoneFolder
from uqff.targets.llama_cpp.obstacles import find_gguf_obstacles
from uqff.targets.mistralrs.arranging import is_bias_of
from uqff.targets.mistralrs.config import repair_config
from uqff.targets.mistralrs.obstacles import (
    find_export_obstacles,
    find_record_obstacles,
    list_displacing_files,
)
from uqff.targets.mistralrs.side_files import review_side_files
from uqff.targets.target import Layer, Obstacle


def check_runtime(subject: Subject) -> None:
    """Report what would keep mistral.rs from running a UQFF export, and so for each runtime."""
    model = subject.model
    for repair in mend_as_saved(model).repairs:
        _report_repair(subject, "config-tensors", repair)
    for message in explain_ignored_adapter(model):
        subject.findings.warn("config-tensors", message, file=model.name)
    if check := _CHECKS.get(subject.model.layout):
        check(subject)
    elif is_mlx(model) and subject.is_whole and not isinstance(model.folder, LoneFolder):
        _check_mlx(subject)


def check_runtime_side_files(subject: Subject) -> None:
    """Report what mistral.rs would refuse or misread in the side files of an export."""
    model = subject.model
    if model.layout != Layout.UQFF or model.has_records:
        return
    repaired, faults = review_side_files(model)
    for repair in repaired.repairs:
        _report_repair(subject, "engine-runs", repair)
    _report_obstacles(subject, "engine-runs", map(Obstacle, faults), model.folder.name)


def _report_repair(subject: Subject, rule: str, repair: Repair) -> None:
    """Report something that a job would repair, and so is wrong as it stands."""
    model = subject.model
    file = model.name if repair.subject == "tensors" else model.folder.path(repair.subject)
    message = f"its {repair.subject} need" if repair.subject == "tensors" else "it needs"
    message += f" a repair, which uqff convert makes: {repair.change}"
    subject.findings.warn(rule, message, file=file)


def _check_gguf(subject: Subject) -> None:
    model = subject.model
    if subject.is_whole:
        obstacles = find_gguf_obstacles(model.files[0].metadata, model.views)
        _report_obstacles(subject, "gguf-portable", obstacles, model.name)


def _check_mlx(subject: Subject) -> None:
    from uqff.targets.mlx import config, obstacles  # few models need their tables

    model, folder = subject.model, subject.model.folder
    shards = [file.name for file in model.files]
    names = {*folder.names(), *shards, *filter(folder.has, obstacles.TOKENIZER_FILES)}
    found = obstacles.find_mlx_obstacles(model.config, shards, names)
    _report_obstacles(subject, "engine-runs", found, folder.name)
    for repair in config.repair_config(model).repairs:
        _report_repair(subject, "engine-runs", repair)


def _check_export(subject: Subject) -> None:
    model, folder = subject.model, subject.model.folder
    if model.version is None:  # no shard that states it can be read
        check_report(subject)
        return
    if folder.has(RESIDUAL):
        _check_residual(subject)
    layers = _collect_layers(subject)
    if model.has_records:
        _report_obstacles(
            subject, "engine-runs", find_record_obstacles(layers), model.files[0].path
        )
        return
    check_report(subject)
    if subject.is_whole and not model.layers:
        subject.findings.warn("engine-runs", "the shards hold no layer", file=model.name)
    # A folder on the web cannot always be listed, so the files that matter are asked for by name.
    names = set(filter(folder.has, (CONFIG, RESIDUAL, "tokenizer.json", "tekken.json")))
    obstacles = find_export_obstacles(
        model, layers, None if isinstance(folder, LoneFolder) else names
    )
    _report_obstacles(subject, "engine-runs", obstacles, folder.name)
    for repair in repair_config(add_body_prefix(model)).repairs:
        _report_repair(subject, "engine-runs", repair)


_CHECKS: dict[Layout, Callable[[Subject], None]] = {
    Layout.UQFF: _check_export,
    Layout.GGUF: _check_gguf,
}


def _collect_layers(subject: Subject) -> dict[str, Layer]:
    """Return the layers that could be read, each with its bias if a shard holds that."""
    model, layers = subject.model, {}
    for key in model.layers:
        weight, bias = model.views.get(f"{key}.weight"), model.views.get(f"{key}.bias")
        if weight is not None:
            is_in_shard = bias is not None and bias.file != model.folder.path(RESIDUAL)
            place = subject.classifier.find_place(key)
            layers[key] = Layer(weight, bias if is_in_shard else None, place)
    return layers


def _report_obstacles(
    subject: Subject, rule: str, obstacles: Iterable[Obstacle], file: str
) -> None:
    views = subject.model.views
    for cause, tensors, _ in obstacles:
        alike = [Finding(rule, "warning", views[name].file, name, cause) for name in tensors]
        subject.report(alike or [Finding(rule, "warning", file, None, cause)], 1)


def _check_residual(subject: Subject) -> None:
    model, folder = subject.model, subject.model.folder
    if strays := list_displacing_files(folder.names()):
        others = f" and {len(strays) - 1} more such files" if len(strays) > 1 else ""
        message = (
            f"mistral.rs would load it{others} instead of {RESIDUAL}; move it out of the folder"
        )
        subject.findings.fail(InvalidError("residual-alone", message, file=folder.path(strays[0])))
    message = (
        "its layer is in a shard, so mistral.rs drops this bias without a word; "
        "uqff convert --to uqff moves it"
    )
    subject.report(
        [
            Finding("bias-with-layer", "error", folder.path(RESIDUAL), f"{key}.bias", message)
            for key in sorted(model.layers)
            if _is_bias_stranded(model, key)
        ]
    )


def _is_bias_stranded(model: Model, key: str) -> bool:
    """Tell whether a layer's bias is in the residual although its shard could hold it."""
    weight, bias = model.views.get(f"{key}.weight"), model.views.get(f"{key}.bias")
    if bias is None or bias.file != model.folder.path(RESIDUAL):
        return False
    return weight is None or is_bias_of(bias, weight)
