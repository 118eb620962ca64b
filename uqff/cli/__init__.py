"""The command line, which is the only code that prints.

Each command is a module in this package that defines a click command named `command`. It imports
the library only when it runs, so that `--help` is quick. This module finds the commands, and turns
whatever they raise into a message and an exit status.
"""

import contextlib
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import click

from uqff._version import __version__
from uqff.cli.output import say
from uqff.errors import ArgumentError, UqffError, UqffWarning

COMMANDS = (
    "inspect",
    "verify",
    "calibrate",
    "quantize",
    "evaluate",
    "convert",
    "edit",
    "diff",
    "conformance",
    "fixtures",
)
"""The modules of the commands, in the order in which the help lists them."""

# The exit statuses besides 0.
_FAILED = 1  # bad input, a fault of the machine, a failed check or a difference
_WRONG_CALL = 2
_BUG = 70  # EX_SOFTWARE in sysexits.h
_INTERRUPTED = 130  # what shells report after Ctrl-C

_OPEN_FILES_IF_UNLIMITED = 10_240  # the most that macOS takes as a soft limit


def _report(line: str, error: BaseException) -> None:
    """Print a line about an error, and then the notes that were added to the error."""
    for text in (line, *getattr(error, "__notes__", ())):
        say(text, err=True)


def _is_system_string(argument: str) -> bool:
    """Tell whether the operating system can take an argument as a file name or pass it on."""
    try:
        return b"\0" not in os.fsencode(argument)
    except UnicodeEncodeError:
        return False


class _LazyGroup(click.Group):
    """The group of all commands. It imports a command's module only when that is needed."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"uqff.cli.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for argument in args:
            if not _is_system_string(argument):
                ctx.fail(f"{argument!r} holds a character that no argument can have")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            # It is caught here because click would drop its notes, which say how to resume.
            _report("interrupted", interrupt)
            ctx.exit(_INTERRUPTED)


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="uqff", message="%(prog)s %(version)s")
def cli() -> None:
    """Read, write, quantize and check UQFF, safetensors and GGUF models."""


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), err=True)


@contextlib.contextmanager
def _print_library_messages() -> Iterator[None]:
    """Print the library's log messages and warnings as plain lines on stderr."""
    logger = logging.getLogger("uqff")
    handler = _StderrHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    with warnings.catch_warnings():
        warnings.simplefilter("default", UqffWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", err=True)
        try:
            yield
        finally:
            logger.removeHandler(handler)


def _describe_failure(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    return str(error)


def _report_usage_error(error: click.UsageError) -> None:
    command = "uqff" if error.ctx is None else error.ctx.command_path
    on_one_line = " ".join(error.format_message().split())
    say(f"error: {on_one_line} (see {command} --help)", err=True)


def _report_bug(error: Exception) -> None:
    # The message may quote a file, so the traceback too goes through `say`, line by line.
    for line in "".join(traceback.format_exception(error)).splitlines():
        say(line, err=True)
    say(
        f"error: this is a bug in uqff {__version__}, not a mistake of yours; "
        "please report it, with the command and the traceback above",
        err=True,
    )


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command.

    Args:
        arguments: The words after `uqff`. The default is those of this process.

    Returns:
        The exit status: 0 on success, 1 for bad input or a failed check, 2 for a wrong call, 70
        for a bug of ours, and 130 after an interruption.
    """
    try:
        with _print_library_messages():
            status = cli.main(arguments, prog_name="uqff", standalone_mode=False)
        return status if isinstance(status, int) else 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return _WRONG_CALL
    except click.UsageError as error:
        _report_usage_error(error)
        return _WRONG_CALL
    except click.Abort:
        return _INTERRUPTED
    except (UqffError, OSError, ModuleNotFoundError, MemoryError) as error:
        _report(f"error: {_describe_failure(error)}", error)
        return _FAILED
    except ArgumentError as error:
        _report(f"error: {error}", error)
        return _WRONG_CALL
    except Exception as error:
        _report_bug(error)
        return _BUG


def _raise_open_file_limit() -> None:
    """Allow as many open files as we may, since a model can have more than the usual 1024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = hard if hard > 0 else _OPEN_FILES_IF_UNLIMITED
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _replace_closed_streams() -> None:
    """Let the null device stand in for each standard stream that was closed, as by `2>&-`.

    It takes the stream's descriptor too, which would otherwise go to one of the model's files.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


def _end_by_interrupt() -> None:
    """Die of the signal itself. A shell goes on with its loop or script after any mere exit."""
    if os.name == "posix":
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def main() -> NoReturn:
    """Run the program `uqff`: set up the process, run the command in its arguments, and exit."""
    # No job multiplies matrices, and idle BLAS threads would spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # So would torch's, which makes a model run several times as slowly if the cores are shared.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    _replace_closed_streams()
    _raise_open_file_limit()
    # A name that the terminal's encoding lacks is then spelled out, and does not stop the command.
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Imports and headers make many objects and hardly a cycle. At its usual pace, and once more at
    # the exit, the garbage collector would spend a good part of a short command looking at them.
    gc.set_threshold(100_000)
    status = run()
    if status == _INTERRUPTED:
        _end_by_interrupt()
    gc.freeze()
    sys.exit(status)
