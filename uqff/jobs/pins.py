"""Pins, which choose a type for single layers and so overrule the job's own type.

A pin comes from `--pin`, or from a topology file (see `uqff.jobs.topology`).
"""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from uqff.errors import ArgumentError, quote
from uqff.quant.codec import Codec, Family
from uqff.quant.dense import GGML_DENSE, Dense
from uqff.quant.names import find_codec
from uqff.quant.types import TYPES

_NAMED_CLASS = re.compile(r"\[:\^?[a-z]+:\]")  # such as [:digit:]


@dataclass(frozen=True, slots=True)
class Pin:
    """A type for some layers.

    Attributes:
        selector: Which layers, as the user wrote it.
        matches: Takes a layer's key, and returns something true if the pin applies to it.
        codec: The type.
    """

    selector: str
    matches: Callable[[str], object]
    codec: Codec


def parse_pin(pattern: str, type: str) -> Pin:
    """Make the pin for `--pin PATTERN=TYPE`, which searches a layer's key and its weight's name.

    Raises:
        ArgumentError: The pattern is no regular expression, or the type is unknown.
    """
    search = compile_pattern(pattern).search
    return Pin(pattern, lambda key: search(key) or search(f"{key}.weight"), find_layer_codec(type))


def find_layer_codec(name: object) -> Codec:
    """Return the codec of a quantized type, or of f32, f16 or bf16, which leave a layer dense.

    Raises:
        ArgumentError: The type is unknown.
    """
    dense_codecs = {dtype.name: Dense(dtype, Family.GGML) for dtype in GGML_DENSE.values()}
    return find_codec(name, TYPES | dense_codecs)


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
