"""`uqff conformance`, which scores an implementation of the formats on the conformance cases."""

import contextlib
import dataclasses
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from uqff.cli.options import LocalPath, add_json_option
from uqff.cli.output import format_count, print_json, print_table, say

if TYPE_CHECKING:
    from uqff.conformance.results import Report

_LONGEST_TIMEOUT = 86_400


def _split_command(text: str) -> list[str]:
    """Split the value of --command into words, with a shell's rules for quotes."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if os.name == "nt":  # there a backslash belongs to a path, which rules out `shlex.split`
        lexer.escape = ""
    try:
        words = list(lexer)
    except ValueError as error:  # an open quote, or a backslash at the end
        raise click.BadParameter(str(error).lower(), param_hint="--command") from None
    if not words:
        raise click.BadParameter("it is empty", param_hint="--command")
    return words


def _check_timeout(context: click.Context, parameter: click.Parameter, seconds: float) -> float:
    if not 0 < seconds <= _LONGEST_TIMEOUT:  # click's own range would let NaN through
        raise click.BadParameter(f"it must be above 0 and at most {_LONGEST_TIMEOUT:,} seconds")
    return seconds


def _read_patterns(path: Path) -> list[str]:
    """Read a file with a pattern on each line. A comment runs from a # to the end of its line."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"{path} is not UTF-8: {error.reason}"
        raise click.BadParameter(message, param_hint="--expect-failures") from None
    patterns = [line.partition("#")[0].strip() for line in text.splitlines()]
    return [pattern for pattern in patterns if pattern]


@contextlib.contextmanager
def _make_keep_folder(chosen: Path | None) -> Iterator[Path]:
    """Make the folder for failed cases. A temporary one stays only if something was put in it."""
    if chosen is not None:
        chosen.mkdir(parents=True, exist_ok=True)
        yield chosen
        return
    folder = Path(tempfile.mkdtemp(prefix="uqff-failures-"))
    try:
        yield folder
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()


def _print_surprises(report: "Report") -> None:
    for result in report.results:
        if result.case in report.unexpected_passes:
            say(f"{result.case}: passed, but is listed as an expected failure")
        elif result.is_surprise(report.strict):
            say(f"{result.case}: {result.reason}")
            for line in result.explain():
                say(f"    {line}")


def _summarize(report: "Report") -> str:
    run_count = report.total.cases - report.total.skipped
    if not report.total.cases:
        return "No case ran: --only names none."
    if not run_count:
        return "No case ran: each was skipped, or needs a feature that is not declared."
    failures = [result for result in report.results if result.falls_short(report.strict)]
    level = "strict" if report.strict else "base"
    passed_count = run_count - len(failures)
    summary = f"{passed_count} of {format_count(run_count, 'case')} passed at the {level} level."
    if expected_count := sum(failure.expected_failure for failure in failures):
        summary += f" {expected_count} failed as expected."
    if report.unexpected_passes:
        summary += f" {len(report.unexpected_passes)} passed unexpectedly."
    return summary


def _print_report(report: "Report") -> None:
    header = ["Feature", "Cases", "Passed", "Strictly", "Failed", "Skipped"]
    rows = [dataclasses.astuple(score) for score in (*report.features, report.total)]
    print_table(header, rows, "<>>>>>")
    say()
    _print_surprises(report)
    say(_summarize(report))


@click.command("conformance", short_help="Run an implementation through the conformance cases.")
@click.option(
    "--command",
    "command_line",
    metavar="CMD",
    help="The implementation's command.  [default: this library's]",
)
@click.option(
    "--only",
    multiple=True,
    metavar="GLOB",
    help="Run only the cases whose path, or a folder above it, matches. May be repeated.",
)
@click.option("--skip", multiple=True, metavar="GLOB", help="Skip such cases. May be repeated.")
@click.option(
    "--expect-failures",
    metavar="FILE",
    type=LocalPath(dir_okay=False, path_type=Path),
    help="A file with a GLOB on each line. Those cases must fail, and no others.",
)
@click.option(
    "--junit",
    metavar="FILE",
    type=LocalPath(dir_okay=False, path_type=Path),
    help="Also write the results as JUnit XML.",
)
@click.option(
    "--timeout",
    metavar="S",
    default=30.0,
    show_default=True,
    callback=_check_timeout,
    help="The seconds that one call may take.",
)
@click.option(
    "--keep",
    metavar="FOLDER",
    type=LocalPath(file_okay=False, path_type=Path),
    help="Where to keep the files of the cases that fail.  [default: a new temporary folder]",
)
@add_json_option
def command(
    command_line: str | None,
    only: tuple[str, ...],
    skip: tuple[str, ...],
    expect_failures: Path | None,
    junit: Path | None,
    timeout: float,
    keep: Path | None,
    as_json: bool,
) -> int:
    """Run the conformance cases, and print a score for each feature.

    CMD is called as `CMD features`, `CMD decode FOLDER` and `CMD encode REQUEST FOLDER`, without a
    shell. A case has a path such as gguf/valid/split. The exit status is 1 if a case fails
    unexpectedly, if an expected failure passes, or if no case runs.
    """
    from uqff.conformance import adapter
    from uqff.conformance.calling import Program, ProtocolError
    from uqff.conformance.cases import generate_all_cases
    from uqff.conformance.results import dump_junit
    from uqff.conformance.runner import Selection, run_suite
    from uqff.execution.workers import choose_thread_count

    words = adapter.COMMAND if command_line is None else _split_command(command_line)
    selection = Selection(only, skip, _read_patterns(expect_failures) if expect_failures else ())
    threads = choose_thread_count(None)
    try:
        with Program(words, timeout) as program, _make_keep_folder(keep) as folder:
            cases = generate_all_cases()
            report = run_suite(program, cases, selection, threads=threads, keep=folder)
    except ProtocolError as error:
        probe = f"{shlex.join(words)} features"
        say(f"error: `{probe}` must print its features as JSON: {error}", err=True)
        for line in error.stderr.splitlines():
            say(f"    stderr: {line}", err=True)
        return 1

    for warning in report.warnings:
        say(f"warning: {warning}", err=True)
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    if junit is not None:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(dump_junit(report))
    return 0 if report.ok else 1
