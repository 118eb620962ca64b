"""What a case is."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from uqff.conformance.listing import spelled

Files: TypeAlias = Mapping[str, bytes]
Refusal: TypeAlias = Literal["malformed", "invalid", "unsupported", "limit"]
Version: TypeAlias = tuple[int, int, int]


class Listable(Protocol):
    def listed(self) -> dict[str, Any]:
        """What a reader must say of this tensor."""


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    description: str
    files: Files
    verdict: Refusal | Literal["valid"]
    rules: tuple[str, ...]
    expected: Mapping[str, Any]
    features: tuple[str, ...] = ()
    options: Mapping[str, str] = field(default_factory=dict)
    command: Literal["decode", "encode"] = "decode"

    def json(self) -> bytes:
        """The content of case.json, with a line for each tensor."""
        fields = {
            "description": self.description,
            "rules": self.rules,
            "features": self.features,
            "origin": "generated",
            "command": self.command,
            "options": self.options,
            "expected": {"verdict": self.verdict, **self.expected},
        }
        return (_indented(fields, 0) + "\n").encode()


def _indented(value: Any, depth: int) -> str:
    if not isinstance(value, dict) or not value or depth == 3:
        return json.dumps(value)
    margin = "\n" + "  " * depth
    lines = (
        f"{margin}  {json.dumps(key)}: {_indented(inner, depth + 1)}"
        for key, inner in value.items()
    )
    return "{" + ",".join(lines) + margin + "}"


def valid(
    name: str,
    description: str,
    files: Files,
    tensors: Mapping[str, Listable] | None,
    rules: Sequence[str],
    *,
    metadata: Mapping[str, Any] | None = None,
    version: Version | None = None,
    warnings: Sequence[str] = (),
    features: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
) -> Case:
    """A case that a reader must accept. `rules` are those that it comes close to breaking; None is not compared.

    `options` are those of `decode`: `file` (open this file, not the folder), `variant`, `world_size`, `layout` (hf),
    `verify` (quick or deep) and `original` (a subfolder). `warnings` are the rules that a strict reader must warn of.
    """
    expected = {
        "version": None if version is None else ".".join(map(str, version)),
        "metadata": None if metadata is None else spelled(metadata),
        "tensors": None
        if tensors is None
        else {key: tensors[key].listed() for key in sorted(tensors)},
        "warnings": list(warnings) or None,
    }
    present = {key: value for key, value in expected.items() if value is not None}
    cited = tuple(dict.fromkeys((*warnings, *rules)))
    return Case(name, description, files, "valid", cited, present, tuple(features), options or {})


def refused(
    name: str,
    description: str,
    files: Files,
    verdict: Refusal,
    rule: str,
    *,
    features: Sequence[str] = (),
    options: Mapping[str, str] | None = None,
) -> Case:
    """A case that breaks `rule` and no other. The verdict follows the error's class; verify's own are "invalid"."""
    needs = (*features, "limits") if rule.startswith("limit-") else tuple(features)
    return Case(name, description, files, verdict, (rule,), {"rule": rule}, needs, options or {})
