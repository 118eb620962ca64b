"""The keys that a caller sets, in `edit`, `quantize` and `convert`."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from uqff.errors import ArgumentError
from uqff.execution.arguments import check_text

Keys: TypeAlias = Mapping[str, Any] | Iterable[str]
"""A mapping from keys to values, or texts of the form `KEY=VALUE`."""


def collect_changes(to_set: Keys, to_unset: Iterable[str] = ()) -> dict[str, Any]:
    """Return each key's new value, or None for a key that is to be removed.

    Raises:
        ArgumentError: A text has no `=`, a key is both set and unset, or it is one of ours.
        TypeError: A key is no string, or a value is None.
    """
    if not isinstance(to_set, Mapping):
        to_set = dict(map(_split_setting, _wrap_lone_text(to_set)))
    changes = dict(to_set)
    for key, value in changes.items():
        check_text(key, f"the metadata key {key!r}")
        if value is None or isinstance(value, str):
            check_text(value, f"the metadata value of {key!r}")
    for key in _wrap_lone_text(to_unset):
        check_text(key, f"the metadata key {key!r}")
        if changes.get(key) is not None:
            raise ArgumentError(f"the key {key!r} cannot be both set and unset")
        changes[key] = None
    for key in changes:
        if key.startswith("uqff."):
            raise ArgumentError(
                f"{key!r} cannot be edited: uqff.* keys describe the file, "
                "and are computed when it is written"
            )
    return changes


def check_values_are_text(changes: Mapping[str, Any]) -> None:
    """Refuse what the metadata of a safetensors or UQFF file cannot hold."""
    for key, value in changes.items():
        if value is not None:
            check_text(value, f"the metadata value of {key!r}")


def collect_job_keys(to_set: Keys, format: str) -> tuple[tuple[str, Any], ...]:
    """Return the keys that a job is to set in an output of this format."""
    changes = collect_changes(to_set)
    if changes and format == "uqff-0":
        raise ArgumentError("UQFF 0.x has no metadata, so --set (set=) does not apply to it")
    if format != "gguf":
        check_values_are_text(changes)
    return tuple(changes.items())


def _wrap_lone_text(texts: Iterable[str]) -> Iterable[str]:
    """Take one string for a list of one, and not for a list of its characters."""
    return [texts] if isinstance(texts, str) else texts


def _split_setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentError(f"a setting is KEY=VALUE, not {text!r}")
    return key, value
