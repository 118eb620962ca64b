"""The errors and warnings, and the collector that lets opening and verifying share their checks.

The class of an error says whose fault it is:

- A fault in a file is a `UqffError`, and carries the ID of the rule in `spec/` that it breaks.
- A caller's mistake is an `ArgumentError` or a `TypeError`.
- A fault of the machine or the network is an `OSError`.

A message is one line. Pass any text that comes from a file through `quote`, so that it cannot
break that line or send control characters to a terminal.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal


def quote(value: object, limit: int = 120) -> str:
    """Return a value's `repr` for use in a message, cut short after `limit` characters."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text)} characters)"


def escape_unprintable(text: object) -> str:
    """Return a text with its control characters, direction marks and the like as escapes."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(_escape_character(character) for character in text)


def _escape_character(character: str) -> str:
    return character if character.isprintable() else ascii(character).strip("'")


def _prefix_with_place(message: str, file: str | None, tensor: str | None) -> str:
    """Put the file and the tensor, as far as they are known, before a message."""
    place = []
    if file is not None:
        place.append(file if file.isprintable() else quote(file, 400))
    if tensor is not None:
        place.append(f"tensor {quote(tensor)}")
    return ": ".join([*place, message])


class UqffError(Exception):
    """A file, or data that is meant for one, breaks a rule of the specification.

    This is the base class of `MalformedError`, `InvalidError`, `UnsupportedError` and
    `LimitError`. The arguments are kept as attributes, and `str` joins the file, the tensor and
    the message.

    Args:
        rule: The rule's ID, such as "data-in-bounds". Programs can rely on it.
        message: What is wrong, for people to read. Its wording may change.
        file: The path or URL of the file, if it is known.
        tensor: The name of the tensor, if the fault lies in one.
        offset: Where the fault lies, in bytes from the start of the file, if that is known.
    """

    def __init__(
        self,
        rule: str,
        message: str,
        *,
        file: str | None = None,
        tensor: str | None = None,
        offset: int | None = None,
    ) -> None:
        super().__init__(rule, message)
        self.rule = rule
        self.message = message
        self.file = file
        self.tensor = tensor
        self.offset = offset

    def __str__(self) -> str:
        return _prefix_with_place(self.message, self.file, self.tensor)


class MalformedError(UqffError):
    """The bytes cannot be decoded, as when a header is cut short. See `UqffError`."""


class InvalidError(UqffError):
    """The bytes decode, but break a rule within a file or across files. See `UqffError`."""


class UnsupportedError(UqffError):
    """The file uses a version, type or feature that this release lacks. See `UqffError`."""


class LimitError(UqffError):
    """A size or count is above a limit of the format or of this library. See `UqffError`."""


class ArgumentError(ValueError):
    """The caller asked for something impossible.

    The command line reports this as a wrong call. Any other `ValueError` is a bug of ours.
    """


class UqffWarning(UserWarning):
    """Something was read or written, but not everything is as the caller may expect."""


def warn(message: str) -> None:
    """Issue a `UqffWarning`."""
    warnings.warn(message, UqffWarning, stacklevel=3)


_collected_faults: ContextVar[list[str] | None] = ContextVar("collected_faults", default=None)


def warn_of_fault(message: str) -> None:
    """Warn that a job's output will not run, or will be wrong. A strict job is refused instead.

    Call this on the thread that runs the job. What other threads find while they fill a file
    reaches that thread through `OutputFile.review`.
    """
    faults = _collected_faults.get()
    if faults is None:
        warnings.warn(message, UqffWarning, stacklevel=3)
    elif message not in faults:
        faults.append(message)


@contextmanager
def collect_faults() -> Iterator[list[str]]:
    """Gather what a `with` block passes to `warn_of_fault`, in place of issuing warnings."""
    faults: list[str] = []
    token = _collected_faults.set(faults)
    try:
        yield faults
    finally:
        _collected_faults.reset(token)


@contextmanager
def refuse_faults(strict: bool) -> Iterator[None]:
    """If `strict`, end a `with` block with one error that lists all the faults that it met."""
    if not strict:
        yield
        return
    with collect_faults() as faults:
        yield
    if faults:
        message = f"nothing is written, as the job is strict: {'. Also, '.join(faults)}"
        raise InvalidError("strict-job", message)


class locate_errors:
    """Add a file, a tensor and an offset to any `UqffError` from a `with` block that lacks them.

    Code that parses bytes then need not know where they came from. A job enters thousands of such
    blocks, and a class, like `contextlib.suppress`, is much quicker than a generator.
    """

    def __init__(
        self, file: str | None = None, tensor: str | None = None, offset: int | None = None
    ) -> None:
        self._file = file
        self._tensor = tensor
        self._offset = offset

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if not isinstance(error, UqffError):
            return
        if error.file is None:
            error.file = self._file
        if error.tensor is None:
            error.tensor = self._tensor
        if error.offset is None:
            error.offset = self._offset


@dataclass(frozen=True, slots=True)
class Finding:
    """One broken rule, as `verify` reports it.

    Attributes:
        rule: The rule's ID in the specification.
        severity: "error" or "warning". Only an error makes a model fail verification.
        file: The path or URL of the file, if it is known.
        tensor: The name of the tensor, if the fault lies in one.
        message: What is wrong, for people to read.
        offset: Where the fault lies, in bytes from the start of the file. It is None for a fault
            that has no such place, as when something is missing.
    """

    rule: str
    severity: Literal["error", "warning"]
    file: str | None
    tensor: str | None
    message: str
    offset: int | None = None

    def __str__(self) -> str:
        return _prefix_with_place(self.message, self.file, self.tensor)


class Findings:
    """What checks report to, so that opening and verifying can run the very same checks.

    Args:
        collect: False is for opening: the first error is raised, and warnings are issued. True
            is for verifying: everything is only recorded, and reading goes on.

    Attributes:
        found: The errors and warnings that were recorded, in order.
        errors: The recorded errors alone, as exceptions.
    """

    def __init__(self, *, collect: bool = False) -> None:
        self.collect = collect
        self.found: list[Finding] = []
        self.errors: list[UqffError] = []

    def fail(self, error: UqffError) -> None:
        """Report an error. When collecting this returns, so the caller must be able to go on."""
        if not self.collect:
            raise error
        self.errors.append(error)
        self.found.append(
            Finding(error.rule, "error", error.file, error.tensor, error.message, error.offset)
        )

    def warn(
        self,
        rule: str,
        message: str,
        *,
        file: str | None = None,
        tensor: str | None = None,
        offset: int | None = None,
    ) -> None:
        """Report something that is allowed, but is probably not what was meant."""
        finding = Finding(rule, "warning", file, tensor, message, offset)
        self.found.append(finding)
        if not self.collect:
            warn(str(finding))

    def tolerate(self, error: UqffError) -> None:
        """Report a fault that leaves the tensors readable.

        It is an error when verifying, and only a warning when opening.
        """
        if self.collect:
            self.fail(error)
        else:
            self.warn(
                error.rule, error.message, file=error.file, tensor=error.tensor, offset=error.offset
            )

    @contextmanager
    def guard(self, file: str | None = None, tensor: str | None = None) -> Iterator[None]:
        """Report any `UqffError` from a `with` block, as a fault of the given file and tensor.

        When collecting, the code after the block then still runs. So a fault in one part of the
        input does not hide the faults of other parts.
        """
        try:
            with locate_errors(file, tensor):
                yield
        except UqffError as error:
            self.fail(error)
