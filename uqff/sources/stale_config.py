"""Mending entries of a config.json that no runtime can follow as they stand."""

from dataclasses import replace
from typing import Any

from uqff.architectures.registry import get_text_config
from uqff.architectures.settings import QUANTIZATION_KEY
from uqff.core.model import Config, Layout, Model
from uqff.core.view import View
from uqff.errors import quote
from uqff.formats.assets import CONFIG
from uqff.limits import MAX_BLOCKS_OR_EXPERTS
from uqff.sources.prequantized import drop_quantization_config

# These store codes in place of weights. Some others, such as BitNet's, keep 16-bit weights and
# round them as the model runs, so their entry is never stale.
_PACKING_METHODS = (
    "auto-round",
    "awq",
    "bitsandbytes",
    "compressed-tensors",
    "fbgemm_fp8",
    "fp8",
    "gptq",
    "hqq",
    "mxfp4",
)
_SIZE_ENDINGS = (
    "_dim",
    "_embeddings",
    "_experts",
    "_heads",
    "_layers",
    "_size",
    "_token_id",
    "_window",
)


def drop_stale_quantization(model: Model) -> Model:
    """Drop a `quantization_config` that a merged model has kept from its quantized base."""
    if model.config is None or model.layout != Layout.CHECKPOINT:
        return model
    levels = (model.config, get_text_config(model.config))
    entry = next(filter(None, (level.get(QUANTIZATION_KEY) for level in levels)), None)
    if not isinstance(entry, dict) or str(entry.get("quant_method")) not in _PACKING_METHODS:
        return model
    if entry.get("transform_config") or any(map(may_hold_codes, model.views.values())):
        return model
    change = f"cut {QUANTIZATION_KEY}, as no tensor is quantized with {entry['quant_method']}"
    return replace(model, config=drop_quantization_config(model.config)).note_repair(CONFIG, change)


def may_hold_codes(view: View) -> bool:
    """Tell whether a tensor has a dtype in which some method stores its codes."""
    if view.dtype.is_float:
        return view.dtype.bits < 16
    return view.dtype.bits < 64  # 64-bit integers are positions or counters


def make_sizes_whole(model: Model) -> Model:
    """Turn a size such as 32768.0, which a script has computed, into a whole number."""
    if model.config is None:
        return model
    keys: list[str] = []

    def convert(level: Config) -> Config:
        return {key: convert_value(key, value) for key, value in level.items()}

    def convert_value(key: str, value: Any) -> Any:
        if isinstance(value, float) and value.is_integer() and key.endswith(_SIZE_ENDINGS):
            keys.append(key)
            return int(value)
        return convert(value) if isinstance(value, dict) else value

    config = convert(model.config)
    if not keys:
        return model
    return replace(model, config=config).note_repair(CONFIG, f"put {quote(keys)} as whole numbers")


def fit_layer_types(model: Model) -> Model:
    """Pruning and merging change the number of blocks, and often leave their list of kinds.

    If all blocks are of one kind, it is plain what the list should be.
    """
    if model.config is None:
        return model
    text = get_text_config(model.config)
    kinds, blocks = text.get("layer_types"), text.get("num_hidden_layers")
    if not isinstance(kinds, list) or type(blocks) is not int or len(kinds) in (0, blocks):
        return model
    if kinds.count(kinds[0]) < len(kinds) or not 0 < blocks <= MAX_BLOCKS_OR_EXPERTS:
        return model
    fitted = {**text, "layer_types": kinds[:1] * blocks}
    config = fitted if text is model.config else model.config | {"text_config": fitted}
    change = f"set layer_types to one entry for each of the {blocks} blocks, not {len(kinds)}"
    return replace(model, config=config).note_repair(CONFIG, change)
