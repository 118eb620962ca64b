"""Reading the keys of a GGUF. Like a config's values they are claims, checked as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqff.architectures.settings import is_positive_float32
from uqff.errors import InvalidError, UnsupportedError, quote
from uqff.limits import MAX_CONFIG_SIZE


def shorten_float32(value: float) -> float:
    """Return the shortest decimal with the same float32, so that 1e-5 is not 9.99999975e-6."""
    return float(str(np.float32(value)))


@dataclass(frozen=True, slots=True)
class GgufKeys:
    """The keys under one prefix, such as `llama`. `otherwise` stands in for one that is absent."""

    metadata: Mapping[str, Any]
    prefix: str

    def get(self, key: str, otherwise: Any = None) -> Any:
        """Return a value unchecked."""
        return self.metadata.get(f"{self.prefix}.{key}", otherwise)

    def get_size(
        self, key: str, otherwise: int | None = None, *, least: int = 1, most: int = MAX_CONFIG_SIZE
    ) -> int:
        """Return a whole number. A list with one for each block must repeat a single number."""
        value = self.get(key, otherwise)
        if isinstance(value, list) and value:
            if any(entry != value[0] for entry in value):
                raise self.make_unsupported_error(key)
            value = value[0]
        if type(value) is not int or not least <= value <= most:
            raise self.make_invalid_error(key, f"a whole number from {least} to {most:,}")
        return value

    def get_real(self, key: str, otherwise: float | None = None) -> float:
        """Return a positive number."""
        value = self.get(key, otherwise)
        if not is_positive_float32(value):
            raise self.make_invalid_error(key, "a positive number")
        return shorten_float32(value)

    def make_invalid_error(self, key: str, expected: str) -> InvalidError:
        """Build the error for a value that makes no sense."""
        return InvalidError("gguf-model", f"{self._describe(key)}, expected {expected}")

    def make_unsupported_error(
        self, key: str, cause: str = "which no config.json of this architecture says"
    ) -> UnsupportedError:
        """Build the error for a value that llama.cpp runs and that a config cannot express."""
        return UnsupportedError("gguf-architecture", f"{self._describe(key)}, {cause}")

    def _describe(self, key: str) -> str:
        value = self.get(key)
        return f"the key {self.prefix}.{key} is {'missing' if value is None else quote(value)}"
