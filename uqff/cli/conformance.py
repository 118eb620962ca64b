"""`uqff conformance`, which scores an implementation of the formats on the conformance cases."""

import dataclasses
import os
import shlex
from typing import TYPE_CHECKING

import click

from uqff.cli.options import (
    add_json_option,
)
from uqff.cli.output import format_count, print_json, print_table, say

if TYPE_CHECKING:
    from uqff.conformance.runner import Report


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


def _print_report(report: "Report") -> None:
    header = ["Feature", "Cases", "Passed", "Strictly", "Failed", "Skipped"]
    rows = [dataclasses.astuple(score) for score in (*report.features, report.total)]
    print_table(header, rows, "<>>>>>")
    say()

    # A case with the status "base" passed only at the base level.
    failing_statuses = ("failed", "base") if report.strict else ("failed",)
    failures = [result for result in report.results if result.status in failing_statuses]
    for failure in failures:
        say(f"{failure.case}: {failure.reason}")

    run_count = report.total.cases - report.total.skipped
    if not run_count:
        say("No case ran: the features that it declares cover none.")
        return
    passed_count = run_count - len(failures)
    level = "strict" if report.strict else "base"
    say(f"{passed_count} of {format_count(run_count, 'case')} passed at the {level} level.")


@click.command("conformance", short_help="Run an implementation through the conformance cases.")
@click.option(
    "--command",
    "program",
    metavar="CMD",
    help="The implementation's command.  [default: this library's]",
)
@add_json_option
def command(program: str | None, as_json: bool) -> int:
    """Run the conformance cases and print a score for each feature. The exit status is 1 if any
    fails.

    CMD is called as `CMD features`, `CMD decode FOLDER` and `CMD encode REQUEST FOLDER`,
    without a shell.
    """
    from uqff.conformance.cases import generate_all_cases
    from uqff.conformance.runner import OURS, ProtocolError, process_door, run_suite
    from uqff.execution.workers import choose_thread_count

    words = OURS if program is None else _split_command(program)
    try:
        report = run_suite(process_door(words), generate_all_cases(), choose_thread_count(None))
    except ProtocolError as error:
        probe = f"{shlex.join(words)} features"
        say(f"error: `{probe}` must print its features as JSON: {error}", err=True)
        return 1
    if as_json:
        print_json(report)
    else:
        _print_report(report)
    return 0 if report.ok else 1
