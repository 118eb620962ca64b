"""A job's source, as every job that crosses formats or changes values needs it."""

from uqff.core.model import Model
from uqff.formats.safetensors.writing import drop_own_keys
from uqff.models.layout import hf_layout
from uqff.models.naming import require_names
from uqff.models.prequantized import dequantized


def plain(model: Model) -> tuple[Model, dict[str, str]]:
    """The Hugging Face layout with FP8 scales multiplied in, and the tensors that this drops, with the reason."""
    require_names(model)
    return dequantized(hf_layout(model))


def carried_metadata(model: Model) -> dict[str, str]:
    """The keys that are about the model, not about how its files were laid out."""
    if model.format == "gguf":
        return {}
    return {
        key: value
        for key, value in drop_own_keys(model.metadata).items()
        if not key.startswith("DCP_")
    }
