"""An export's uqff_report.json against the shards that it lists."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.errors import Finding, quote
from uqff.formats.containers import make_missing_shard_error
from uqff.formats.uqff1.report import REPORT, name_stored_type, read_report
from uqff.jobs.verify.lost import note_reported_bytes
from uqff.jobs.verify.subject import Subject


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


def check_report(subject: Subject) -> None:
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
