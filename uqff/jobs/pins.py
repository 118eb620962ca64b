"""Pins, which choose a type for single layers and so overrule the job's own type.

A pin comes from `--pin`, or from a topology file (see `uqff.jobs.topology`).
"""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from uqff.errors import ArgumentError, quote
from uqff.gguf_mapping.names import name_gguf_key
from uqff.quant.codec import Codec, Family
from uqff.quant.dense import GGML_DENSE, Dense
from uqff.quant.names import find_codec
from uqff.quant.types import ENCODED_TYPES
from uqff.targets.target import Layer

_NAMED_CLASS = re.compile(r"\[:\^?[a-z]+:\]")  # such as [:digit:]


@dataclass(frozen=True, slots=True)
class Pin:
    """A type for some layers.

    Attributes:
        selector: Which layers, as the user wrote it.
        matches: Takes a layer's key, and returns something true if the pin applies to it.
        codec: The type.
        takes_gguf_names: Whether the selector may also be meant for GGUF's names of the layers.
    """

    selector: str
    matches: Callable[[str], object]
    codec: Codec
    takes_gguf_names: bool = False

    def select(self, layers: Mapping[str, Layer]) -> list[str]:
        """Return the keys of the layers that the pin applies to.

        GGUF's names count only for a selector that matches no key. Otherwise one such as
        `^(?!lm_head)`, which leaves a layer out, would find that layer under its other name.
        """
        keys = [key for key in layers if self.matches(key)]
        if keys or not self.takes_gguf_names:
            return keys
        gguf_keys = {key: name_gguf_key(layer.place) for key, layer in layers.items()}
        return [key for key, gguf_key in gguf_keys.items() if gguf_key and self.matches(gguf_key)]


def apply_pins(pins: Sequence[Pin], layers: Mapping[str, Layer]) -> dict[str, Codec]:
    """Return the type of each pinned layer, by its key. The last pin that selects it wins."""
    return {key: pin.codec for pin in pins for key in pin.select(layers)}


def parse_pin(pattern: str, type: str) -> Pin:
    """Make the pin for `--pin PATTERN=TYPE`, which searches a layer's key and its weight's name.

    Raises:
        ArgumentError: The pattern is no regular expression, or the type is unknown.
    """
    search = compile_pattern(pattern).search

    def matches(key: str) -> object:
        return search(key) or search(f"{key}.weight")

    return Pin(pattern, matches, find_layer_codec(type), takes_gguf_names=True)


def find_layer_codec(name: object) -> Codec:
    """Return the codec of a quantized type, or of f32, f16 or bf16, which leave a layer dense.

    Raises:
        ArgumentError: The type is unknown.
    """
    dense_codecs = {dtype.name: Dense(dtype, Family.GGML) for dtype in GGML_DENSE.values()}
    return find_codec(name, ENCODED_TYPES | dense_codecs)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a regular expression, unless it would mean something else to mistral.rs.

    mistral.rs knows named classes and operations on sets. Python would take those for plain
    characters, and so would silently select other layers.

    Raises:
        ArgumentError: The pattern is malformed, or uses one of those two features.
    """
    refusal = f"{quote(pattern)} is no regular expression"
    advice = "list the characters, as in [0-9]"
    if named_class := _NAMED_CLASS.search(pattern):
        raise ArgumentError(f"{refusal} here, as it has {quote(named_class[0])}; {advice}")
    try:
        with warnings.catch_warnings(action="error"):
            return re.compile(pattern)
    except FutureWarning as warning:  # Python warns of what looks like an operation on sets.
        raise ArgumentError(f"{refusal} here ({warning}); {advice}") from None
    except (re.error, OverflowError, RecursionError, DeprecationWarning) as error:
        raise ArgumentError(f"{refusal}: {error}") from None
