"""The sizes and switches in a config.json. They are claims, so each is checked as it is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from uqff.errors import InvalidError, quote

Config = Mapping[str, Any]

MAX_SIZE = (1 << 32) - 1  # UQFF stores each dimension in 32 bits
MAX_COUNT = 1 << 16  # of blocks, or of experts in a block


def bad_config(message: str) -> InvalidError:
    return InvalidError(
        "config-sizes", f"{message}; use the config of the original checkpoint", file="config.json"
    )


@dataclass(frozen=True, slots=True)
class Sizes:
    """A config, over the values that its architecture assumes for absent keys."""

    config: Config
    defaults: Config

    def get(self, key: str) -> Any:
        return self.config.get(key, self.defaults.get(key))

    def size(
        self, key: str, otherwise: int | None = None, *, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        """A whole number. `otherwise` stands in for one that is absent or null."""
        value = self.get(key)
        if value is None and otherwise is not None:
            return otherwise
        if type(value) is not int or not least <= value <= most:
            found = quote(value) if key in self.config else "missing"
            raise bad_config(f"{key} is {found}, expected a whole number from {least} to {most:,}")
        return value

    def count(self, key: str) -> int:
        """How many there are of something optional."""
        return self.size(key, 0, least=0, most=MAX_COUNT)

    def flag(self, switch: str | bool) -> bool:
        """A switch that the config names, or one that the architecture fixes."""
        value = self.get(switch) if isinstance(switch, str) else switch
        if value is not None and not isinstance(value, bool):
            raise bad_config(f"{switch} is {quote(value)}, expected true or false")
        return bool(value)

    def items(self, key: str) -> list[Any]:
        value = self.get(key)
        if value is not None and not isinstance(value, list):
            raise bad_config(f"{key} is {quote(value)}, expected a list")
        return value or []

    def kind(self, key: str, block: int) -> object:
        """The entry for one block in a list that has one for each, or None without such a list."""
        kinds = self.items(key)
        if kinds and len(kinds) != self.blocks:
            raise bad_config(f"{key} has {len(kinds)} entries for {self.blocks} blocks")
        return kinds[block] if kinds else None

    @property
    def blocks(self) -> int:
        return self.size("num_hidden_layers", most=MAX_COUNT)

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.size("num_key_value_heads", self.heads)

    @property
    def head_dim(self) -> int:
        if self.get("head_dim") is None and self.heads > self.hidden:
            raise bad_config(
                f"num_attention_heads is {self.heads}, above the hidden_size of {self.hidden}"
            )
        return self.size("head_dim", self.hidden // self.heads)
