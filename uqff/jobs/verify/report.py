"""Comparing an export's uqff_report.json with the shards that it lists.

A report has one *output* for each shard set in the folder.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from uqff.errors import Finding, quote
from uqff.formats.containers import make_missing_shard_error
from uqff.formats.uqff1.report import REPORT, name_stored_type, read_report
from uqff.jobs.verify.lost import list_layer_details, note_reported_bytes
from uqff.jobs.verify.subject import Subject


class _Mismatch(NamedTuple):
    """One way in which the report differs from the shards."""

    message: str
    tensor: str | None = None


def check_report(subject: Subject) -> None:
    """Check the report beside a UQFF 1.x model, if there is one that could be read."""
    folder = subject.model.folder
    file = folder.path(REPORT)
    if any(error.file == file for error in subject.findings.errors):
        return
    report = read_report(folder)
    if report is None:
        return
    _check_shards_exist(subject, report["outputs"])
    if not subject.is_whole:
        return
    faulty = subject.faulty
    found = [
        Finding("report-matches", "error", file, mismatch.tensor, mismatch.message)
        for mismatch in _list_mismatches(subject, report["outputs"])
        if mismatch.tensor not in faulty
    ]
    subject.report(found)


def _check_shards_exist(subject: Subject, outputs: Sequence[Mapping[str, Any]]) -> None:
    """Look for the shards of all outputs, as mistral.rs loads no set while any lacks a shard."""
    folder, findings = subject.model.folder, subject.findings
    reported = {error.file for error in findings.errors}
    for output in outputs:
        absent = [name for name in output["shards"] if not folder.has(name)]
        for name in absent:
            if folder.path(name) not in reported:
                findings.fail(make_missing_shard_error(folder, name, len(output["shards"])))
        if absent:
            note_reported_bytes(findings, folder, output)


def _list_mismatches(subject: Subject, outputs: Sequence[Mapping[str, Any]]) -> Iterator[_Mismatch]:
    """Find the output that describes the subject, and list where it differs from the shards."""
    shards = [shard.name for shard in subject.shards]
    own_outputs = (output for output in outputs if not set(shards).isdisjoint(output["shards"]))
    output = next(own_outputs, None)
    if output is None:
        yield _Mismatch(f"it does not list {quote(min(shards))}")
        return
    if shards != output["shards"]:
        listed, variant = quote(output["shards"]), quote(output["quant"])
        yield _Mismatch(f"it lists {listed} for {variant}, whose shards are {quote(shards)}")
    yield from _compare_layers(subject, output)


def _compare_layers(subject: Subject, output: Mapping[str, Any]) -> Iterator[_Mismatch]:
    """Compare the layers' keys, their count and their types, and stop at the first that differs."""
    model, variant = subject.model, quote(output["quant"])
    listed_keys = [layer.get("module") for layer in list_layer_details(output)]
    absent_keys = [key for key in listed_keys if isinstance(key, str) and key not in model.layers]
    if absent_keys:
        message = f"it is listed as a layer of {variant}, and no shard holds it"
        for key in absent_keys:
            yield _Mismatch(message, f"{key}.weight")
        return

    layer_count = len(model.layers)
    if output.get("layers", layer_count) != layer_count:
        stated = quote(output["layers"])
        yield _Mismatch(f"it counts {stated} layers for {variant}, whose shards hold {layer_count}")
        return

    names = [f"{key}.weight" for key in model.layers]
    if any(name not in model.views for name in names):
        return  # A layer could not be read, so its type is unknown.
    types = Counter(name_stored_type(model.views[name]) for name in names)
    counts = dict(sorted(types.items()))
    if output.get("actual_counts", counts) != counts:
        stated = quote(output["actual_counts"])
        yield _Mismatch(f"it counts the types {stated} for {variant}, whose shards hold {counts}")
