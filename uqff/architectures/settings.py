"""Reading the sizes and switches of a config.json.

A config comes from a file, so its numbers are claims. Each is checked as it is read.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from uqff.errors import InvalidError, quote
from uqff.limits import MAX_BLOCKS_OR_EXPERTS, MAX_CONFIG_SIZE

QUANTIZATION_KEY = "quantization_config"


def make_config_error(message: str) -> InvalidError:
    """Build the error for a config whose values make no sense."""
    remedy = "use the config of the original checkpoint"
    return InvalidError("config-sizes", f"{message}; {remedy}", file="config.json")


def is_positive_float32(value: Any) -> bool:
    """Tell whether a value is a positive number within the range of float32."""
    return type(value) in (int, float) and 1e-38 < value < 1e38


@dataclass(frozen=True, slots=True)
class Settings:
    """A text model's config, together with the values that transformers assumes for absent keys."""

    config: Mapping[str, Any]
    defaults: Mapping[str, Any]

    def get(self, key: str) -> Any:
        """Return a value unchecked, or None if neither the config nor the defaults have it."""
        return self.config.get(key, self.defaults.get(key))

    def get_size(
        self, key: str, otherwise: int | None = None, *, least: int = 1, most: int = MAX_CONFIG_SIZE
    ) -> int:
        """Return a whole number. `otherwise` stands in for one that is absent or null."""
        value = self.get(key)
        if value is None and otherwise is not None:
            return otherwise
        if type(value) is not int or not least <= value <= most:
            found = quote(value) if key in self.config else "missing"
            expected = f"a whole number from {least} to {most:,}"
            raise make_config_error(f"{key} is {found}, expected {expected}")
        return value

    def get_count(self, key: str) -> int:
        """Return how many there are of something optional, such as shared experts."""
        return self.get_size(key, 0, least=0, most=MAX_BLOCKS_OR_EXPERTS)

    def get_real(self, key: str) -> float:
        """Return a positive number, such as an epsilon or a scale."""
        value = self.get(key)
        if not is_positive_float32(value):
            raise make_config_error(f"{key} is {quote(value)}, expected a positive number")
        return float(value)

    def get_flag(self, switch: str | bool) -> bool:
        """Return a switch, given as a key of the config or as the architecture's fixed answer."""
        value = self.get(switch) if isinstance(switch, str) else switch
        if value is not None and not isinstance(value, bool):
            raise make_config_error(f"{switch} is {quote(value)}, expected true or false")
        return bool(value)

    def get_list(self, key: str) -> list[Any]:
        """Return a list, which is empty if the key is absent or null."""
        value = self.get(key)
        if value is not None and not isinstance(value, list):
            raise make_config_error(f"{key} is {quote(value)}, expected a list")
        return value or []

    def get_block_entry(self, key: str, block: int) -> object:
        """Return one block's entry in a list such as `layer_types`, or None without that list."""
        entries = self.get_list(key)
        if not entries:
            return None
        if len(entries) != self.blocks:
            raise make_config_error(f"{key} has {len(entries)} entries for {self.blocks} blocks")
        return entries[block]

    def select_block(self, key: str, block: int) -> "Settings":
        """Return one block's settings, where a key has either one value or one for each block."""
        if not isinstance(self.get(key), list):
            return self
        return Settings({**self.config, key: self.get_block_entry(key, block)}, self.defaults)

    @property
    def blocks(self) -> int:
        return self.get_size("num_hidden_layers", most=MAX_BLOCKS_OR_EXPERTS)

    @property
    def hidden(self) -> int:
        return self.get_size("hidden_size")

    @property
    def heads(self) -> int:
        return self.get_size("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.get_size("num_key_value_heads", self.heads)

    @property
    def head_dim(self) -> int:
        if self.get("head_dim") is None and self.heads > self.hidden:
            message = f"num_attention_heads is {self.heads}, above the hidden_size of {self.hidden}"
            raise make_config_error(message)
        return self.get_size("head_dim", self.hidden // self.heads)
