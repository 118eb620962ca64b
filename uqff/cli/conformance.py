"""uqff conformance"""

import dataclasses
import os
import shlex
from typing import TYPE_CHECKING

import click

from uqff.cli import options
from uqff.cli.output import count, print_json, say, table

if TYPE_CHECKING:
    from uqff.conformance.runner import Report


def _words(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if os.name == "nt":  # where a backslash belongs to a path
        lexer.escape = ""
    if not (words := list(lexer)):
        raise click.BadParameter("it is empty", param_hint="--command")
    return words


def _show(report: "Report") -> None:
    rows = [dataclasses.astuple(score) for score in (*report.features, report.total)]
    table(["Feature", "Cases", "Passed", "Strictly", "Failed", "Skipped"], rows, "<>>>>>")
    faults = [
        r for r in report.results if r.status == "failed" or (report.strict and r.status == "base")
    ]
    say()
    for result in faults:
        say(f"{result.case}: {result.reason}")
    ran, level = report.total.cases - report.total.skipped, "strict" if report.strict else "base"
    if ran:
        say(f"{ran - len(faults)} of {count(ran, 'case')} passed at the {level} level.")
    else:
        say("No case ran: the features that it declares cover none.")


@click.command("conformance", short_help="Run an implementation through the conformance cases.")
@click.option(
    "--command",
    "program",
    metavar="CMD",
    help="The implementation's command.  [default: this library's]",
)
@options.as_json
def command(program: str | None, as_json: bool) -> int:
    """Run the conformance cases and print a score for each feature. The exit status is 1 if any fails.

    CMD is called as `CMD features`, `CMD decode FOLDER` and `CMD encode REQUEST FOLDER`, without a shell.
    """
    from uqff.conformance.cases import generate_all_cases
    from uqff.conformance.runner import OURS, ProtocolError, process_door, run_suite
    from uqff.execution.workers import choose_thread_count

    words = OURS if program is None else _words(program)
    try:
        report = run_suite(process_door(words), generate_all_cases(), choose_thread_count(None))
    except ProtocolError as error:
        say(
            f"error: `{shlex.join(words)} features` must print its features as JSON: {error}",
            err=True,
        )
        return 1
    if as_json:
        print_json(report)
    else:
        _show(report)
    return int(not report.ok)
