"""Types chosen for single layers, by `--pin` and by the engine's topology files."""

import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from uqff.errors import ArgumentError, InvalidError, MalformedError, quote, warn
from uqff.quant.codec import Codec, Family
from uqff.quant.dense import GGML_DENSE, Dense
from uqff.quant.names import find_codec
from uqff.quant.types import TYPES

_BLOCK = re.compile(r"(?:^|\.)(?:layers|h)\.([0-9]{1,9})(?:\.|$)")
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_NAMED_CLASS = re.compile(r"\[:\^?[a-z]+:\]")


@dataclass(frozen=True, slots=True)
class Pin:
    selector: str  # as it was written
    matches: Callable[[str], object]  # takes a layer's key
    codec: Codec


def find_layer_codec(name: object) -> Codec:
    """A quantized type, or f32, f16 or bf16 to leave a layer dense."""
    dense = {dtype.name: Dense(dtype, Family.GGML) for dtype in GGML_DENSE.values()}
    return find_codec(name, TYPES | dense)


def _compiled(pattern: str) -> re.Pattern[str]:
    """The engine knows named classes and operations on sets. Python would take those for plain characters."""
    advice = "list the characters, as in [0-9]"
    if named := _NAMED_CLASS.search(pattern):
        raise ArgumentError(
            f"{quote(pattern)} is no regular expression here, as it has {quote(named[0])}; {advice}"
        )
    try:
        with warnings.catch_warnings(action="error"):
            return re.compile(pattern)
    except FutureWarning as doubt:
        raise ArgumentError(
            f"{quote(pattern)} is no regular expression here ({doubt}); {advice}"
        ) from None
    except (re.error, OverflowError, RecursionError, DeprecationWarning) as error:
        raise ArgumentError(f"{quote(pattern)} is no regular expression: {error}") from None


def parse_pin(pattern: str, type: str) -> Pin:
    search = _compiled(pattern).search
    return Pin(pattern, lambda key: search(key) or search(f"{key}.weight"), find_layer_codec(type))


def _topology_pin(selector: str, codec: Codec) -> tuple[float, Pin]:
    """A pin and its rank: regular expressions beat ranges, and of two ranges the one that ends later wins."""
    if len(selector) > 1 and selector[0] == selector[-1] == "/":
        search = _compiled(selector[1:-1]).search
        return float("inf"), Pin(selector, lambda key: search(f"{key}.weight"), codec)
    match = _RANGE.fullmatch(selector)
    blocks = range(int(match[1]), int(match[2] or int(match[1]) + 1)) if match else None
    if not blocks:
        raise ArgumentError(
            f"the selector {quote(selector)} is not like 3, 0-8 (its end excluded) or '/regex/'"
        )
    return blocks.stop, Pin(
        selector, lambda key: (found := _BLOCK.search(key)) and int(found[1]) in blocks, codec
    )


def _topology_entries(content: bytes, file: str) -> Iterable[tuple[str, Any]]:
    import yaml

    try:
        # Nodes, not objects: every scalar stays the text that was written, and aliases are never expanded.
        root = yaml.compose(content, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        raise MalformedError(
            "topology-valid", f"it is not YAML in UTF-8: {quote(cause, 240)}", file=file
        ) from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ArgumentError("a topology maps selectors to settings, as in `0-8: {isq: q4k}`")
    for key, settings in root.value if root else ():
        pairs = settings.value if isinstance(settings, yaml.MappingNode) else []
        flat = all(isinstance(node, yaml.ScalarNode) for pair in [(key,), *pairs] for node in pair)
        if not flat or not settings.tag.endswith((":map", ":null")):
            raise ArgumentError(f"line {key.start_mark.line + 1} is not like `0-8: {{isq: q4k}}`")
        for name, value in pairs:
            if name.value not in ("isq", "device"):
                raise ArgumentError(
                    f"line {name.start_mark.line + 1} sets {quote(name.value)}, not isq or device"
                )
            if name.value == "isq" and not value.tag.endswith(
                ":null"
            ):  # a device matters only when running
                yield key.value, value.value


def parse_topology(content: bytes, file: str) -> list[Pin]:
    """A topology's pins, the weakest first."""
    try:
        ranked = [
            _topology_pin(selector, find_layer_codec(type))
            for selector, type in _topology_entries(content, file)
        ]
    except ValueError as error:
        raise InvalidError("topology-valid", str(error), file=file) from None
    if not ranked:
        warn(f"{file} sets no type, so it changes nothing")
    return [pin for _, pin in sorted(ranked, key=lambda pair: pair[0])]
