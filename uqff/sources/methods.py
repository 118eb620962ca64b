"""What a checkpoint says of the method that it is quantized with, and how one is refused."""

from uqff.architectures.registry import get_text_config
from uqff.architectures.settings import QUANTIZATION_KEY
from uqff.core.model import Config, Layout, Model
from uqff.errors import UnsupportedError

MLX_KEY = "quantization"
"""The key of config.json under which MLX has its settings. It repeats them under the usual one."""


def find_quantization_settings(config: Config) -> Config:
    """Return the `quantization_config` of a model or of its text model. It may be empty."""
    for level in (config, get_text_config(config)):
        settings = level.get(QUANTIZATION_KEY)
        if isinstance(settings, dict):
            return settings
    return {}


def find_mlx_settings(config: Config | None) -> Config | None:
    """Return MLX's settings, which name no method, or None if a config has none."""
    for settings in ((config or {}).get(MLX_KEY), find_quantization_settings(config or {})):
        if isinstance(settings, dict) and {"bits", "group_size"} <= settings.keys():
            return None if "quant_method" in settings else settings
    return None


def is_mlx(model: Model) -> bool:
    """Tell whether a model is a checkpoint with MLX's conventions, quantized or not."""
    if model.layout != Layout.CHECKPOINT or model.is_converted:
        return False
    if any(file.metadata.get("format") == "mlx" for file in model.files):
        return True
    has_settings = find_mlx_settings(model.config) is not None
    return has_settings and any(name.endswith(".biases") for name in model.views)


def make_method_error(model: Model, method: str, tensor: str | None = None) -> UnsupportedError:
    """Make the error for a model that is quantized in a way that is not decoded."""
    message = (
        f"the model is quantized with {method}, which is not decoded here; "
        "start from its unquantized release"
    )
    return UnsupportedError("source-method", message, file=model.name, tensor=tensor)
