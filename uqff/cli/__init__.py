"""The command line: the only code that prints. A command imports the library when it runs, so that help is quick."""

import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import click

from uqff._version import __version__
from uqff.cli.output import say
from uqff.errors import ArgumentError, UqffError, UqffWarning

# Each is a module here with a `command`, in the order of the help.
COMMANDS = (
    "inspect",
    "verify",
    "quantize",
    "convert",
    "edit",
    "diff",
    "conformance",
    "fixtures",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return (
            importlib.import_module(f"uqff.cli.{cmd_name}").command
            if cmd_name in COMMANDS
            else None
        )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:  # click would drop its notes
            _report("interrupted", interrupt)
            ctx.exit(130)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="uqff", message="%(prog)s %(version)s")
def cli() -> None:
    """Read, write, quantize and check UQFF, safetensors and GGUF models."""


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), err=True)


@contextlib.contextmanager
def _library_messages() -> Iterator[None]:
    log, handler = logging.getLogger("uqff"), _Notices()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    with warnings.catch_warnings():
        warnings.simplefilter("default", UqffWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", err=True)
        try:
            yield
        finally:
            log.removeHandler(handler)


def _report(line: str, error: BaseException) -> None:
    for text in (line, *getattr(error, "__notes__", ())):
        say(text, err=True)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    return "out of memory" if isinstance(error, MemoryError) else str(error)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        with _library_messages():
            status = cli.main(arguments, prog_name="uqff", standalone_mode=False)
        return status if isinstance(status, int) else 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        where = "uqff" if error.ctx is None else error.ctx.command_path
        say(f"error: {' '.join(error.format_message().split())} (see {where} --help)", err=True)
        return 2
    except click.Abort:
        return 130
    except (UqffError, OSError, ModuleNotFoundError, MemoryError) as error:
        _report(f"error: {_explain(error)}", error)
        return 1
    except ArgumentError as error:
        _report(f"error: {error}", error)
        return 2


def _allow_many_files() -> None:
    """A checkpoint may have more shards than the usual soft limit of 1024 open files."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, hard if hard > 0 else 10_240), hard))


def main() -> NoReturn:
    os.environ.setdefault(
        "OPENBLAS_NUM_THREADS", "1"
    )  # no job multiplies matrices, and idle BLAS threads spin
    _allow_many_files()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(run())
