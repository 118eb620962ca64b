"""A UQFF folder as mistral.rs will see it: its residual, its report, and what the engine cannot run."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import Finding, InvalidError, quote
from uqff.formats.assets import CONFIG
from uqff.formats.containers import make_missing_shard_error
from uqff.formats.uqff1.folder import DISPLACING
from uqff.formats.uqff1.report import REPORT, name_stored_type, read_report
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.jobs.verify.lost import note_reported_bytes
from uqff.jobs.verify.subject import Subject
from uqff.models.architectures import architecture, text_config
from uqff.models.layout import head_and_embedding
from uqff.quant.codec import Family
from uqff.quant.dtypes import F32
from uqff.quant.hqq import Hqq
from uqff.quant.names import UNLOADABLE
from uqff.storage.folder import LoneFolder

_UNSTACKABLE = (Family.HQQ, Family.FP8, Family.F8Q8)
_TIED_BY_ENGINE = ("smollm3", "gemma3", "gemma3_text")  # where the config does not say


def _is_stranded(model: Model, key: str) -> bool:
    """A bias without a value for each row cannot be in a shard. GPT-2's matrices are transposed, and have such."""
    weight, bias = model.views.get(f"{key}.weight"), model.views.get(f"{key}.bias")
    if bias is None or bias.file != model.folder.path(RESIDUAL):
        return False
    return weight is None or bias.shape == weight.shape[:-1]


def _check_residual(subject: Subject) -> None:
    model, folder = subject.model, subject.model.folder
    if not folder.has(RESIDUAL):
        return
    strays = list(filter(DISPLACING.fullmatch, folder.names()))
    if strays:
        others = f" and {len(strays) - 1} more such files" * (len(strays) > 1)
        message = (
            f"mistral.rs would load it{others} instead of {RESIDUAL}; move it out of the folder"
        )
        subject.findings.fail(InvalidError("residual-alone", message, file=folder.path(strays[0])))
    message = "its layer is in a shard, so mistral.rs drops this bias without a word; uqff convert --to uqff moves it"
    stranded = [f"{key}.bias" for key in sorted(model.layers) if _is_stranded(model, key)]
    subject.report(
        [
            Finding("bias-with-layer", "error", folder.path(RESIDUAL), name, message)
            for name in stranded
        ]
    )


def _report_faults(subject: Subject, output: Mapping[str, Any]) -> Iterator[tuple[str | None, str]]:
    """Where one output of the report differs from its shards: the tensor, if it is about one, and how."""
    model, name = subject.model, quote(output["quant"])
    if (shards := [shard.name for shard in subject.shards]) != output["shards"]:
        yield (
            None,
            f"it lists {quote(output['shards'])} for {name}, whose shards are {quote(shards)}",
        )
    weights = {key: model.views.get(f"{key}.weight") for key in model.layers}
    details = output.get("layer_details")
    listed = (
        [row.get("module") for row in details if isinstance(row, dict)]
        if isinstance(details, list)
        else []
    )
    if gone := [key for key in listed if isinstance(key, str) and key not in weights]:
        yield from (
            (f"{key}.weight", f"it is listed as a layer of {name}, and no shard holds it")
            for key in gone
        )
    elif output.get("layers", len(weights)) != len(weights):
        yield (
            None,
            f"it counts {quote(output['layers'])} layers for {name}, whose shards hold {len(weights)}",
        )
    elif all(weights.values()):
        counts = dict(
            sorted(Counter(map(name_stored_type, filter(None, weights.values()))).items())
        )
        if output.get("actual_counts", counts) != counts:
            yield (
                None,
                f"it counts the types {quote(output['actual_counts'])} for {name}, whose shards hold {counts}",
            )


def _check_report(subject: Subject) -> None:
    folder, file = subject.model.folder, subject.model.folder.path(REPORT)
    if (
        any(error.file == file for error in subject.findings.errors)
        or (report := read_report(folder)) is None
    ):
        return
    ours = {shard.name for shard in subject.shards}
    reported = {error.file for error in subject.findings.errors}
    for output in report["outputs"]:  # the engine loads no set while any lacks a shard
        absent = [name for name in output["shards"] if not folder.has(name)]
        for name in absent:
            if folder.path(name) not in reported:
                subject.findings.fail(make_missing_shard_error(folder, name, len(output["shards"])))
        if absent:
            note_reported_bytes(subject.findings, folder, output)
    if not subject.is_whole:
        return
    output = next(
        (output for output in report["outputs"] if ours.intersection(output["shards"])), None
    )
    faults = (
        [(None, f"it does not list {quote(min(ours))}")]
        if output is None
        else _report_faults(subject, output)
    )
    faulty = subject.faulty
    subject.report(
        [
            Finding("report-matches", "error", file, *fault)
            for fault in faults
            if fault[0] not in faulty
        ]
    )


def _layer_obstacles(key: str, weight: View, bias: View | None) -> Iterator[str]:
    codec, rank = weight.codec, len(weight.shape)
    if codec.name in UNLOADABLE:
        yield f"mistral.rs cannot load {codec.name}; q8_0 is as close and loads"
    if isinstance(codec, Hqq) and (codec.axis or codec.bits == 3):
        yield "mistral.rs decodes HQQ only along axis 0, and with 3 bits only on CUDA"
    if rank not in (2, 3) or not weight.size:
        yield "mistral.rs takes only matrices and stacks of them from a shard, and no empty ones"
    if rank == 3 and codec.family in (*_UNSTACKABLE, Family.AFQ):
        yield f"mistral.rs cannot run {codec.name} experts" + " on a CPU" * (
            codec.family == Family.AFQ
        )
    if key.partition(".experts.")[2][:1].isdigit():
        yield "mistral.rs runs experts from a shard only as stacks; uqff convert --to uqff stacks them"
    if codec.family == Family.UNQUANT and weight.dtype != F32:
        yield f"mistral.rs runs this unquantized layer only with the dtype {codec.name}, and a CPU's default is f32"
    if bias is not None and bias.dtype != F32 and codec.family != Family.HQQ:
        yield f"mistral.rs does not cast its {bias.dtype.name} bias, and a CPU runs in f32 by default"


def _folder_obstacles(model: Model) -> Iterator[str]:
    needed = (
        (CONFIG, "tokenizer.json")
        if model.folder.has(CONFIG)
        else (CONFIG, RESIDUAL, "tokenizer.json")
    )
    if absent := [name for name in needed if not model.folder.has(name)]:
        yield f"mistral.rs needs {' and '.join(absent)} beside the shards"
    config, row = model.config or {}, architecture(model.config or {})
    head, embedding = head_and_embedding(dict(model.views))
    unsaid = "tie_word_embeddings" not in {*config, *text_config(config)}
    if row and row.tied and row.name not in _TIED_BY_ENGINE and unsaid and embedding and not head:
        yield f'mistral.rs will look for lm_head unless {CONFIG} says "tie_word_embeddings": true'


def _check_runs(subject: Subject) -> None:
    model = subject.model
    alike = defaultdict(list)
    for key in sorted(model.layers):
        if weight := model.views.get(name := f"{key}.weight"):
            bias = model.views.get(f"{key}.bias")
            in_shard = bias is not None and bias.file != model.folder.path(RESIDUAL)
            for cause in _layer_obstacles(key, weight, bias if in_shard else None):
                alike[cause].append(Finding("engine-runs", "warning", weight.file, name, cause))
    for found in alike.values():
        subject.report(found, 1)
    if subject.is_whole and not model.layers:
        subject.findings.warn("engine-runs", "the shards hold no layer", file=model.name)
    for cause in () if isinstance(model.folder, LoneFolder) else _folder_obstacles(model):
        subject.findings.warn("engine-runs", cause, file=model.folder.name)


def check_export(subject: Subject) -> None:
    model = subject.model
    if model.format != "uqff":
        return
    if model.version is None:  # no shard that has it can be read
        _check_report(subject)
        return
    _check_residual(subject)
    if model.has_records:
        message = "mistral.rs 0.8.4 and later refuse UQFF 0.x; uqff convert --to uqff upgrades it"
        subject.findings.warn("engine-runs", message, file=model.files[0].path)
    else:
        _check_report(subject)
        _check_runs(subject)
