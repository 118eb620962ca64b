"""Reading a topology file of mistral.rs as a list of pins.

A topology is YAML that maps selectors to settings:

    0-8: {isq: q4k}             # blocks 0 to 7
    '/down_proj/': {isq: q6k}   # the weights whose names match a regular expression

Where several selectors match a layer, a regular expression beats a range. Of two ranges, the one
that ends later wins.
"""

import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from uqff.errors import ArgumentError, InvalidError, MalformedError, quote, warn
from uqff.jobs.pins import Pin, compile_pattern, find_layer_codec
from uqff.quant.codec import Codec

if TYPE_CHECKING:
    import yaml

_BLOCK_IN_KEY = re.compile(r"(?:^|\.)(?:layers|h)\.([0-9]{1,9})(?:\.|$)")
_RANGE = re.compile(r"\s*(?P<start>[0-9]{1,9})\s*(?:-\s*(?P<stop>[0-9]{1,9})\s*)?")


class _RankedPin(NamedTuple):
    strength: float
    pin: Pin


def parse_topology(content: bytes, file: str) -> list[Pin]:
    """Return a topology's pins, with the weakest first.

    Args:
        content: The bytes of the file.
        file: Its name, for messages.

    Raises:
        MalformedError: The file is not YAML.
        InvalidError: It is no topology, or has a wrong selector or an unknown type.
    """
    try:
        ranked_pins = [
            _make_pin(selector, find_layer_codec(type_name))
            for selector, type_name in _list_entries(content, file)
        ]
    except ValueError as error:
        raise InvalidError("topology-valid", str(error), file=file) from None
    if not ranked_pins:
        warn(f"{file} sets no type, so it changes nothing")
    ranked_pins.sort(key=lambda ranked: ranked.strength)
    return [ranked.pin for ranked in ranked_pins]


def _list_entries(content: bytes, file: str) -> Iterator[tuple[str, str]]:
    """List each selector that sets a type, with the name of that type."""
    import yaml

    try:
        # Composing gives nodes and not objects. So every scalar stays the text that was written,
        # and aliases are never expanded.
        root = yaml.compose(content, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        message = f"it is not YAML in UTF-8: {quote(cause, 240)}"
        raise MalformedError("topology-valid", message, file=file) from None
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise ArgumentError("a topology maps selectors to settings, as in `0-8: {isq: q4k}`")
    for selector, settings in root.value:
        for type_name in _list_types(selector, settings):
            yield selector.value, type_name


def _list_types(selector: "yaml.Node", settings: "yaml.Node") -> Iterator[str]:
    """Check the form of one entry, and list the types that it sets."""
    import yaml

    pairs = settings.value if isinstance(settings, yaml.MappingNode) else []
    leaves = [selector, *(node for pair in pairs for node in pair)]
    is_flat = all(isinstance(node, yaml.ScalarNode) for node in leaves)
    if not is_flat or not settings.tag.endswith((":map", ":null")):
        line = selector.start_mark.line + 1
        raise ArgumentError(f"line {line} is not like `0-8: {{isq: q4k}}`")
    for name, value in pairs:
        if name.value == "device":
            continue  # A device matters only when the model runs.
        if name.value != "isq":
            line = name.start_mark.line + 1
            raise ArgumentError(f"line {line} sets {quote(name.value)}, not isq or device")
        if not value.tag.endswith(":null"):
            yield value.value


def _make_pin(selector: str, codec: Codec) -> _RankedPin:
    is_pattern = len(selector) > 1 and selector.startswith("/") and selector.endswith("/")
    if is_pattern:
        search = compile_pattern(selector[1:-1]).search
        return _RankedPin(math.inf, Pin(selector, lambda key: search(f"{key}.weight"), codec))
    blocks = _parse_range(selector)
    return _RankedPin(blocks.stop, Pin(selector, lambda key: _lies_in(key, blocks), codec))


def _parse_range(selector: str) -> range:
    if match := _RANGE.fullmatch(selector):
        start = int(match["start"])
        stop = int(match["stop"]) if match["stop"] else start + 1
        if start < stop:
            return range(start, stop)
    raise ArgumentError(
        f"the selector {quote(selector)} is not like 3, 0-8 (its end excluded) or '/regex/'"
    )


def _lies_in(key: str, blocks: range) -> bool:
    match = _BLOCK_IN_KEY.search(key)
    return match is not None and int(match[1]) in blocks
