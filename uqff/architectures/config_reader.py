"""The form in which a family file says how mistral.rs reads its config.json.

mistral.rs has a config struct of its own for each loader. It knows fewer spellings than
transformers, has few defaults, and skips any key that the struct lacks.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from uqff.architectures.settings import Settings
from uqff.core.model import Config

Statement: TypeAlias = Callable[[Settings], Config]
"""Derives some keys and their values from a config's settings."""

USUAL_KEYS = (
    "hidden_act",
    "intermediate_size",
    "hidden_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_theta",
    "vocab_size",
)
"""The keys without which mistral.rs refuses a Llama."""


def _state_nothing(settings: Settings) -> Config:
    return {}


def _explain_nothing(settings: Settings) -> Iterable[str]:
    return ()


class ConfigReader(NamedTuple):
    """How one loader reads the text model's config. `uqff.targets.mistralrs.config` acts on it.

    Attributes:
        needed_keys: The keys for which the loader has no default, or another than transformers.
            Their values come from the config, in any spelling, or from the architecture's defaults.
        rope_scalings: The kinds of rope scaling that it computes. None if that is not known.
        rope_kind_key: The key under which it looks for that kind.
        reads_rope_parameters: It takes the scaling from `rope_parameters`, not `rope_scaling`.
        restate: Gives further keys as it needs them to compute what transformers does.
        restate_towers: The same for the whole config, whose nested objects it may name.
        assume: Gives the settings that it does not read, with the values that it computes with.
        explain: Says what else it gets wrong with these settings.
    """

    needed_keys: tuple[str, ...] = USUAL_KEYS
    rope_scalings: tuple[str, ...] | None = None
    rope_kind_key: str = "rope_type"
    reads_rope_parameters: bool = False
    restate: Statement = _state_nothing
    restate_towers: Statement = _state_nothing
    assume: Statement = _state_nothing
    explain: Callable[[Settings], Iterable[str]] = _explain_nothing


def list_needed_keys(*more: str, without: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return `USUAL_KEYS` with some more keys, and without those that the loader can spare."""
    return (*(key for key in USUAL_KEYS if key not in without), *more)


def assume_even_heads(settings: Settings) -> Config:
    """Many loaders divide the hidden size among the heads, whatever `head_dim` says."""
    return {"head_dim": settings.hidden // settings.heads}


def find_interval(kinds: list[object], rare_kind: str) -> int | None:
    """Return N if every Nth block and no other is of a kind, or None if they are irregular."""
    interval = kinds.index(rare_kind) + 1 if rare_kind in kinds else len(kinds) + 1
    is_regular = all(
        (kind == rare_kind) == (number % interval == 0) for number, kind in enumerate(kinds, 1)
    )
    return interval if is_regular else None


def list_layer_types(blocks: int, interval: int, usual: str = "sliding_attention") -> list[str]:
    """Return `layer_types` in which every `interval`th block has full attention."""
    return [usual if (block + 1) % interval else "full_attention" for block in range(blocks)]
