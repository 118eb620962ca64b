"""A conformance case, and the two ways to make one: `expect_valid` and `expect_refusal`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from uqff.conformance.listing import spell_metadata

Files: TypeAlias = Mapping[str, bytes]
Refusal: TypeAlias = Literal["malformed", "invalid", "unsupported", "limit"]
Version: TypeAlias = tuple[int, int, int]

_TENSOR_DEPTH = 3  # in case.json, a tensor lies within the root, "expected" and "tensors"


class ExpectedTensor(Protocol):
    """Anything that knows how a reader must list it."""

    def describe(self) -> dict[str, Any]:
        """Return this tensor's part of a listing."""

    def to_bytes(self) -> bytes:
        """Return the bytes whose SHA-256 the listing holds."""


@dataclass(frozen=True, slots=True)
class Case:
    """Input files, and what an implementation must answer. The fields are those of case.json."""

    name: str
    description: str
    files: Files
    verdict: Refusal | Literal["valid"]
    rules: tuple[str, ...]
    expected: Mapping[str, Any]
    features: tuple[str, ...] = ()
    details: tuple[str, ...] = ()
    options: Mapping[str, str] = field(default_factory=dict)
    command: Literal["decode", "encode"] = "decode"
    # Not part of case.json. With these the runner can name the first value that is wrong.
    tensors: Mapping[str, ExpectedTensor] = field(default_factory=dict)

    def dump_json(self) -> bytes:
        """Return the content of case.json, with one line for each tensor."""
        fields = {
            "description": self.description,
            "rules": self.rules,
            "features": self.features,
            **({"details": self.details} if self.details else {}),
            "origin": "generated",
            "command": self.command,
            "options": self.options,
            "expected": {"verdict": self.verdict, **self.expected},
        }
        return (_indent_json(fields, depth=0) + "\n").encode()


def _indent_json(value: Any, depth: int) -> str:
    """Give each key of the outer objects a line, and keep lists and tensors on one line."""
    if not isinstance(value, dict) or not value or depth == _TENSOR_DEPTH:
        return json.dumps(value)
    margin = "\n" + "  " * depth
    lines = [
        f"{margin}  {json.dumps(key)}: {_indent_json(inner, depth + 1)}"
        for key, inner in value.items()
    ]
    return "{" + ",".join(lines) + margin + "}"


def format_version(version: Version) -> str:
    """Spell a version with dots, as in 1.2.0."""
    return ".".join(map(str, version))


def expect_valid(
    name: str,
    description: str,
    files: Files,
    tensors: Mapping[str, ExpectedTensor] | None,
    rules: Sequence[str],
    *,
    metadata: Mapping[str, Any] | None = None,
    version: Version | None = None,
    warnings: Sequence[str] = (),
    features: Sequence[str] = (),
    details: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
) -> Case:
    """Make a case that an implementation must accept.

    Args:
        name: The last part of the case's path.
        description: A sentence on what is special about the files.
        files: The content of each input file.
        tensors: The tensors that must be listed, or None if they are not compared.
        rules: The rules that the files come close to breaking.
        metadata: The metadata that must be listed, or None if it is not compared.
        version: The UQFF version that must be listed, or None if it is not compared.
        warnings: The rules that a strict reader must warn of.
        features: The features that the case needs, beside that of its group.
        details: The details that the case needs, beside the types of its tensors.
        options: The options of the call `decode`.
    """
    expected: dict[str, Any] = {}
    if version is not None:
        expected["version"] = format_version(version)
    if metadata is not None:
        expected["metadata"] = spell_metadata(metadata)
    if tensors is not None:
        expected["tensors"] = {key: tensors[key].describe() for key in sorted(tensors)}
    if warnings:
        expected["warnings"] = list(warnings)
    types = [tensor["type"] for tensor in expected.get("tensors", {}).values()]
    return Case(
        name,
        description,
        files,
        "valid",
        rules=tuple(dict.fromkeys((*warnings, *rules))),
        expected=expected,
        features=tuple(features),
        details=tuple(sorted({*types, *details})),
        options=options or {},
        tensors=tensors or {},
    )


def expect_refusal(
    verdict: Refusal,
    rule: str,
    name: str,
    description: str,
    files: Files,
    *,
    also: Mapping[str, Refusal] | None = None,
    features: Sequence[str] = (),
    details: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
) -> Case:
    """Make a case that has a single fault, and that an implementation must refuse.

    The verdict and the rule come first, so that `partial` can fix them for a run of cases. The
    other arguments are those of `expect_valid`.

    Args:
        verdict: The word after the rule's ID in the specification. With `verify` it is "invalid".
        rule: The rule that the fault breaks.
        also: Other rules that the same fault breaks, each with its verdict. Which one a reader
            meets first depends on the order of its checks, and on whether it has the caps.
    """
    expected: dict[str, Any] = {"rule": rule}
    if also:
        expected["also"] = dict(also)
    if rule.startswith("limit-"):
        features = (*features, "limits")
    return Case(
        name,
        description,
        files,
        verdict,
        rules=(rule,),
        expected=expected,
        features=tuple(features),
        details=tuple(sorted(set(details))),
        options=options or {},
    )
