"""Reading the settings of the rotary position embedding (rope) in either spelling.

transformers 4 saves `rope_theta` and `rope_scaling`. transformers 5 saves `rope_parameters`, with
one entry for each kind of block where the kinds differ.
"""

from collections.abc import Mapping

from uqff.architectures.settings import Settings, make_config_error
from uqff.errors import quote

ORIGINAL_CONTEXT = "original_max_position_embeddings"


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
    stated = parameters if is_sliding else {**parameters, **scaling}
    given = {key: value for key, value in stated.items() if value is not None}
    given.setdefault("rope_type", given.get("type", "default"))
    if settings.get(ORIGINAL_CONTEXT) is not None:  # transformers lets the outer key win
        given[ORIGINAL_CONTEXT] = settings.get(ORIGINAL_CONTEXT)
    defaults = {
        "rope_theta": settings.get("rope_local_base_freq" if is_sliding else "rope_theta"),
        "partial_rotary_factor": settings.get("partial_rotary_factor") or 1,
        ORIGINAL_CONTEXT: settings.get("max_position_embeddings"),
    }
    return Settings(given, defaults)
