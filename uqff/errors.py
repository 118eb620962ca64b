"""The error family, and the collector that lets opening and verifying share their checks.

A fault in a file is a `UqffError` that carries the ID of a rule in `spec/`. A caller's mistake stays a `TypeError` or
`ValueError`, and a fault of the machine stays an `OSError`.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal


def quote(value: object, limit: int = 120) -> str:
    """Show a value from a file inside a message: on one line, without control characters, and not endless."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text)} characters)"


def escape_unprintable(text: object) -> str:
    """Spell out control characters, direction marks and the like."""
    text = str(text)
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def _locate(message: str, file: str | None, tensor: str | None) -> str:
    where = [] if file is None else [file if file.isprintable() else quote(file, 400)]
    if tensor is not None:
        where.append(f"tensor {quote(tensor)}")
    return ": ".join([*where, message])


class UqffError(Exception):
    """A file, or data meant for one, breaks the rule `rule` of the specification."""

    def __init__(
        self, rule: str, message: str, *, file: str | None = None, tensor: str | None = None
    ) -> None:
        super().__init__(rule, message)
        self.rule = rule
        self.message = message
        self.file = file
        self.tensor = tensor

    def __str__(self) -> str:
        return _locate(self.message, self.file, self.tensor)


class MalformedError(UqffError):
    """The bytes cannot be decoded."""


class InvalidError(UqffError):
    """The bytes decode, but break a rule, within a file or across files."""


class UnsupportedError(UqffError):
    """A version, type or feature that this release does not handle."""


class LimitError(UqffError):
    """A size or count is above a limit of the format or of this library."""


class ArgumentError(ValueError):
    """The caller asked for something impossible. Any other `ValueError` is a bug of ours."""


class UqffWarning(UserWarning):
    """Something was read or written, but not everything is as the caller may expect."""


def warn(message: str) -> None:
    warnings.warn(message, UqffWarning, stacklevel=3)


@contextmanager
def locate_errors(file: str | None = None, tensor: str | None = None) -> Iterator[None]:
    """Name the file and tensor in errors from code that knows neither. The innermost name wins."""
    try:
        yield
    except UqffError as error:
        error.file = file if error.file is None else error.file
        error.tensor = tensor if error.tensor is None else error.tensor
        raise


@dataclass(frozen=True, slots=True)
class Finding:
    """One broken rule."""

    rule: str
    severity: Literal["error", "warning"]
    file: str | None
    tensor: str | None
    message: str

    def __str__(self) -> str:
        return _locate(self.message, self.file, self.tensor)


class Findings:
    """Where checks report to. By default the first error is raised; with `collect` all are kept and reading goes on."""

    def __init__(self, *, collect: bool = False) -> None:
        self.collect = collect
        self.found: list[Finding] = []
        self.errors: list[UqffError] = []

    def fail(self, error: UqffError) -> None:
        if not self.collect:
            raise error
        self.errors.append(error)
        self.found.append(Finding(error.rule, "error", error.file, error.tensor, error.message))

    def warn(
        self, rule: str, message: str, *, file: str | None = None, tensor: str | None = None
    ) -> None:
        finding = Finding(rule, "warning", file, tensor, message)
        self.found.append(finding)
        if not self.collect:
            warn(str(finding))

    def tolerate(self, error: UqffError) -> None:
        """Report a fault that leaves the tensors readable: an error to `verify`, a warning to whoever opens."""
        if self.collect:
            self.fail(error)
        else:
            self.warn(error.rule, error.message, file=error.file, tensor=error.tensor)

    @contextmanager
    def guard(self, file: str | None = None, tensor: str | None = None) -> Iterator[None]:
        """Mark a part of the input whose failure need not hide the faults of other parts."""
        try:
            with locate_errors(file, tensor):
                yield
        except UqffError as error:
            self.fail(error)
