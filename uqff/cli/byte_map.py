"""Printing the map of `uqff inspect --bytes`, and the explanation of one offset."""

import json
from typing import TYPE_CHECKING, Any

import click

from uqff.cli.output import format_count, format_finding, print_json, print_table, say

if TYPE_CHECKING:
    from uqff.jobs.bytemap.result import ByteDetail, ByteMap, ByteSpan, ElementRun, FileMap

_SHOWN_HEX_LENGTH = len("00 11 22 33 44 55 66 77")
_MAX_SHOWN_RUNS = 8


class OffsetType(click.ParamType):  # type: ignore[type-arg]
    """An offset as people copy it: 1024, 1,024 as our messages have it, or 0x400."""

    name = "offset"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        text = str(value).replace(",", "").strip().lower()
        try:
            return int(text, 16 if text.startswith("0x") else 10)
        except ValueError:
            self.fail(f"{value!r} is no offset such as 1024 or 0x400", param, ctx)


def _format_value(value: Any) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _describe_span(span: "ByteSpan") -> str:
    if span.value is None or span.holds is None:
        return _format_value(span.value) or span.holds or ""
    return f"{_format_value(span.value)} ({span.holds})"


def _format_row(span: "ByteSpan") -> list[str]:
    shown_hex = span.hex[:_SHOWN_HEX_LENGTH]
    if span.hex != shown_hex:
        shown_hex += " .."
    mark = f"  <-- {', '.join(span.faults)}" if span.faults else ""
    return [str(span.offset), str(span.nbytes), shown_hex, span.path, _describe_span(span) + mark]


def _print_findings(file: "FileMap") -> None:
    if file.findings:
        say()
    for finding in file.findings:
        say(format_finding(finding))


def _print_file(file: "FileMap") -> None:
    say(f"{file.name}: {format_count(file.nbytes, 'byte')}, read as {file.format}")
    print_table(["Offset", "Bytes", "Hex", "Field", "Value"], map(_format_row, file.spans), ">><<<")
    _print_findings(file)


def _format_run(run: "ElementRun") -> str:
    first, last = list(run.first), list(run.last)
    return str(first) if first == last else f"{first} to {last}"


def _describe_elements(detail: "ByteDetail") -> str:
    if detail.element_count is None:
        return "unknown, since this type cannot be decoded here"
    if not detail.element_count:
        return "no element"
    runs = list(map(_format_run, detail.elements[:_MAX_SHOWN_RUNS]))
    if len(detail.elements) > _MAX_SHOWN_RUNS:
        runs.append("...")
    return f"{format_count(detail.element_count, 'element')}: {', '.join(runs)}"


def _describe_place(name: str, offset: int, nbytes: int) -> str:
    return f"{name}, {format_count(nbytes, 'byte')} from {offset}"


def _print_one_byte(result: "ByteMap") -> None:
    [file] = result.files
    [span] = file.spans
    facts = {
        "Offset": f"{result.at} ({result.at:#x}) of {file.name}",
        "Span": _describe_place(span.path, span.offset, span.nbytes),
        "Holds": _describe_span(span),
        "Faults": ", ".join(span.faults),
    }
    if (detail := result.detail) is not None:
        facts["Tensor"] = detail.tensor or ""
        facts["Block"] = "" if detail.block is None else str(detail.block)
        facts["Field"] = _describe_place(detail.field, detail.offset, detail.nbytes)
        facts["Value"] = _format_value(detail.value)
        facts["Affects"] = "" if detail.tensor is None else _describe_elements(detail)
    for name, text in facts.items():
        if text:
            say(f"{name:<9}{text}")
    _print_findings(file)


def show_byte_map(source: str, reading: dict[str, Any], at: int | None, as_json: bool) -> int:
    """Print the map of a source, and return the exit status: 1 if a mapped file has an error."""
    from uqff.jobs.bytemap import map_bytes
    from uqff.opening.models import Reading

    result = map_bytes(source, Reading(**reading), at)
    if as_json:
        print_json(result)
    elif at is not None:
        _print_one_byte(result)
    else:
        for number, file in enumerate(result.files):
            if number:
                say()
            _print_file(file)
    findings = [finding for file in result.files for finding in file.findings]
    return int(any(finding.severity == "error" for finding in findings))
