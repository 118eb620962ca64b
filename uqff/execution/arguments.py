"""Checks the names, metadata and tensors that a caller passes to a function that saves them.

A fault here is the caller's, so it is a `TypeError` or an `ArgumentError`. Its message names the
tensor or key, since one call may pass thousands.
"""

from collections.abc import Mapping
from typing import Any

from uqff.core.tensor import make_view
from uqff.core.view import View
from uqff.errors import ArgumentError
from uqff.formats.safetensors.reading import METADATA
from uqff.formats.safetensors.writing import Entry


def check_text(text: object, description: str) -> None:
    """Refuse anything but a string that UTF-8 can store. `description` begins the message."""
    if not isinstance(text, str):
        raise TypeError(f"{description} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        message = f"{description} holds half of a surrogate pair, which UTF-8 cannot store"
        raise ArgumentError(message) from None


def check_metadata(metadata: Mapping[str, str] | None) -> dict[str, str] | None:
    """Check that metadata maps strings to strings, and return a copy of it. None stays None."""
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        kind = type(metadata).__name__
        raise TypeError(f"metadata maps strings to strings, and cannot be a {kind}")
    for key, value in metadata.items():
        check_text(key, f"the metadata key {key!r}")
        check_text(value, f"the metadata value of {key!r}")
    return dict(metadata)


def make_named_view(value: Any, name: str) -> View:
    """Return a view of a caller's tensor, or raise an error that says which value is no tensor."""
    try:
        return make_view(value, name)
    except (TypeError, ValueError) as error:  # numpy raises the latter for a ragged list.
        error_class = TypeError if isinstance(error, TypeError) else ArgumentError
        raise error_class(f"{name!r} ({type(value).__name__}) cannot be saved: {error}") from None


def make_dense_entry(name: str, view: View) -> Entry:
    """Return the safetensors entry of a tensor, which must not be quantized."""
    check_text(name, f"the tensor name {name!r}")
    if name == METADATA:
        raise ArgumentError(
            f"no tensor can be named {METADATA}, where the header keeps its metadata"
        )
    if not view.is_dense:
        raise ArgumentError(
            f"{name!r} is {view.codec.name}, which a plain tensor cannot hold; "
            "decode it with numpy(), or, if UQFF has that type, save it to a .uqff file "
            "under a name that ends in .weight"
        )
    return Entry.of_view(name, view)
