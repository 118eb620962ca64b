"""Reading the settings of the rotary position embedding (rope) in either spelling.

transformers 4 saves `rope_theta` and `rope_scaling`. transformers 5 saves `rope_parameters`, with
one entry for each kind of block where the kinds differ.
"""

from collections.abc import Mapping

from uqff.architectures.settings import Settings, make_config_error
from uqff.core.model import Config
from uqff.errors import quote

ORIGINAL_CONTEXT = "original_max_position_embeddings"
LOCAL_THETA = "rope_local_base_freq"

# What transformers assumes for the parameters that a kind of scaling leaves out.
_SCALING_DEFAULTS = {"yarn": {"beta_fast": 32.0, "beta_slow": 1.0}}
_KINDS_WITH_CONTEXT = ("llama3", "yarn")
_NO_PART_OF_SCALING = ("rope_theta", "partial_rotary_factor", "type", ORIGINAL_CONTEXT)


def read_rope(settings: Settings, block_kind: str = "full_attention") -> Settings:
    """Return the rope parameters of one kind of block, under transformers 5's names."""
    parameters = settings.get("rope_parameters") or {}
    scaling = settings.get("rope_scaling") or {}
    if isinstance(parameters, Mapping) and isinstance(parameters.get(block_kind), Mapping):
        parameters = parameters[block_kind]
    if not isinstance(parameters, Mapping) or not isinstance(scaling, Mapping):
        found = f"{quote(parameters)} and {quote(scaling)}"
        raise make_config_error(f"rope_parameters and rope_scaling are {found}, expected objects")

    # In the older spelling, blocks with a sliding window have their own theta and are not scaled.
    is_sliding = block_kind == "sliding_attention"
    if scaling.get("type") and not scaling.get("rope_type"):
        scaling = {**scaling, "rope_type": scaling["type"]}  # it overrides the parameters' kind
    stated = parameters if is_sliding else {**parameters, **scaling}
    given = {key: value for key, value in stated.items() if value is not None}
    given.setdefault("rope_type", given.get("type", "default"))
    if settings.get(ORIGINAL_CONTEXT) is not None:  # transformers lets the outer key win
        given[ORIGINAL_CONTEXT] = settings.get(ORIGINAL_CONTEXT)
    defaults = {
        "rope_theta": settings.get(LOCAL_THETA if is_sliding else "rope_theta"),
        "partial_rotary_factor": settings.get("partial_rotary_factor") or 1,
        ORIGINAL_CONTEXT: settings.get("max_position_embeddings"),
    }
    return Settings(given, defaults)


def is_rope_by_kind(settings: Settings) -> bool:
    """Tell whether a config has separate rope parameters for each kind of block."""
    parameters = settings.get("rope_parameters")
    return isinstance(parameters, Mapping) and any(
        isinstance(value, Mapping) for value in parameters.values()
    )


def read_scaling(settings: Settings) -> Config | None:
    """Return what sets the rope apart from a plain one, defaults included, or None if nothing."""
    rope = read_rope(settings)
    kind = str(rope.get("rope_type"))
    scaling = {key: value for key, value in rope.config.items() if key not in _NO_PART_OF_SCALING}
    if kind == "default" and "mrope_section" not in scaling:
        return None
    if kind in _KINDS_WITH_CONTEXT:
        scaling[ORIGINAL_CONTEXT] = rope.get(ORIGINAL_CONTEXT)
    return {**_SCALING_DEFAULTS.get(kind, {}), **scaling}
