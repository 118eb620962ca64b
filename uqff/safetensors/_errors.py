"""The errors that code written for the `safetensors` package expects to catch.

For a caller's mistake, that package often raises another class than Python's conventions call for.
The error is then of both classes.
"""

import contextlib
from collections.abc import Iterator

from uqff.errors import UqffError


class SafetensorError(UqffError):
    """A file is faulty or cannot be written, a name is unknown, or a handle is closed.

    Args:
        message: What is wrong.
        rule: The ID of the rule that a faulty file breaks. It is empty for any other failure.
        file: The file's path, if it is known.
        tensor: The name of the tensor, if the fault lies in one.
    """

    def __init__(
        self, message: str, *, rule: str = "", file: str | None = None, tensor: str | None = None
    ) -> None:
        super().__init__(rule, message, file=file, tensor=tensor)
        self.args = (message,)  # Unpickling calls the class with these.


class WrongValueError(SafetensorError, ValueError):
    """A device or a slice's step is impossible."""


class WrongTypeError(SafetensorError, TypeError):
    """An argument is of the wrong type, or no file can hold an array's dtype."""


class WrongIndexError(SafetensorError, IndexError):
    """An index does not fit an array."""


class NoTensorError(TypeError, ValueError, AttributeError):
    """A value is no tensor. The package raises the second for torch, and the third for numpy."""


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Turn any `UqffError` from a `with` block into a `SafetensorError` with the same fields."""
    try:
        yield
    except SafetensorError:
        raise
    except UqffError as error:
        raise SafetensorError(
            error.message, rule=error.rule, file=error.file, tensor=error.tensor
        ) from None
