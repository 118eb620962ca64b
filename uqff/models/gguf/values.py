"""Numbers from a config.json or from a GGUF's keys. Both are claims, so each is checked as it is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from uqff.errors import InvalidError, UnsupportedError, quote
from uqff.models.sizes import MAX_SIZE, Sizes, bad_config


def is_real(value: Any) -> bool:
    """Whether it is a positive number that float32 holds."""
    return type(value) in (int, float) and 1e-38 < value < 1e38


def real(c: Sizes, key: str) -> float:
    if not is_real(value := c.get(key)):
        raise bad_config(f"{key} is {quote(value)}, expected a positive number")
    return float(value)


def shortest(value: float) -> float:
    """The shortest decimal that gives the same float32, so that 1e-5 does not come back as 9.99999975e-6."""
    return float(str(np.float32(value)))


@dataclass(frozen=True, slots=True)
class Keys:
    """The keys under one prefix. `otherwise` stands in for one that is absent."""

    metadata: Mapping[str, Any]
    prefix: str

    def get(self, key: str, otherwise: Any = None) -> Any:
        return self.metadata.get(f"{self.prefix}.{key}", otherwise)

    def _shown(self, key: str) -> str:
        return f"the key {self.prefix}.{key} is {'missing' if self.get(key) is None else quote(self.get(key))}"

    def invalid(self, key: str, expected: str) -> InvalidError:
        return InvalidError("gguf-model", f"{self._shown(key)}, expected {expected}")

    def unsupported(
        self, key: str, cause: str = "which no config.json of this architecture says"
    ) -> UnsupportedError:
        return UnsupportedError("gguf-architecture", f"{self._shown(key)}, {cause}")

    def size(
        self, key: str, otherwise: int | None = None, *, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        value = self.get(key, otherwise)
        if isinstance(value, list) and value:  # one for each block
            if any(entry != value[0] for entry in value):
                raise self.unsupported(key)
            value = value[0]
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most:,}")
        return value

    def real(self, key: str, otherwise: float | None = None) -> float:
        if not is_real(value := self.get(key, otherwise)):
            raise self.invalid(key, "a positive number")
        return shortest(value)
