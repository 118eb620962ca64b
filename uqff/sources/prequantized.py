"""Recognizing checkpoints that another tool has already quantized.

GPTQ, AWQ and MLX's affine mode become quantized views, and FP8 gets its scales. Any other method is
refused by its name, because its codes, taken for weights, would give a silently wrong model.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from uqff.architectures.settings import QUANTIZATION_KEY
from uqff.core.model import Config, Layout, Model
from uqff.core.view import View
from uqff.errors import InvalidError, UqffError, quote
from uqff.sources.methods import find_quantization_settings, is_mlx, make_method_error
from uqff.sources.scaled import scale_weight

_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_DEFAULT_BLOCK = (128, 128)
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_ACTIVATION_SCALE = re.compile(r"[._](input|activation|output|[kqv]|kv|prob)_scale(_ub)?$")

# The tensor names that give away a method which is not decoded here.
_FOREIGN_METHODS = {
    r"\.(qweight|qzeros|g_idx)$": "GPTQ or AWQ in a form that no quantization_config names",
    r"\.(absmax|nested_absmax|quant_map|SCB|quant_state\..*)$": "bitsandbytes",
    r"\.weight_(packed|zero_point)$": "compressed-tensors integers",
    r"\.weight_(scale_2|global_scale)$": "NVFP4",
    r"_proj[._](blocks|scales)$|\.(embed_tokens|lm_head)\.scales$": "MXFP4, or MLX with no config",
    r"\.W_q$": "the hqq package",
    r"\.pre_quant_scale$": "AWQ or SmoothQuant",
}
_ANY_FOREIGN_NAME = re.compile("|".join(_FOREIGN_METHODS))


def join_quantized_layers(model: Model) -> Model:
    """Return the model with one quantized view for each matrix of GPTQ, AWQ or MLX.

    Only headers and settings are read. All other tensors, and the config, stay as they are stored.

    Raises:
        UnsupportedError: The checkpoint has a form of these methods that is not decoded.
        InvalidError: The tensors of a matrix do not fit each other.
    """
    if is_mlx(model):
        from uqff.sources.mlx import join_affine_layers

        return join_affine_layers(model)
    if model.layout == Layout.CHECKPOINT and any(n.endswith(".qweight") for n in model.views):
        from uqff.sources.gptq import join_zero_point_layers

        return join_zero_point_layers(model)
    return model


def join_layers_if_possible(model: Model) -> Model:
    """Do as `join_quantized_layers` does, but return a model that it refuses as it is."""
    try:
        return join_quantized_layers(model)
    except UqffError:
        return model


def show_quantized_layers(model: Model) -> Model:
    """Do as `join_quantized_layers` does, and give the model its original's names and config."""
    joined = join_quantized_layers(model)
    if is_mlx(model):
        from uqff.sources.mlx import show_mlx_as_checkpoint

        shown = show_mlx_as_checkpoint(joined)
    elif joined is not model:
        from uqff.sources.gptq import show_zero_point_layers_as_dense_ones

        shown = show_zero_point_layers_as_dense_ones(joined)
    else:
        return model
    if shown.config is None or joined is model:
        return shown
    return replace(shown, config=drop_quantization_config(shown.config))


def apply_scales(model: Model) -> Model:
    """Return a model whose tensors mean their own values, with its scales listed in `dropped`.

    Raises:
        UnsupportedError: The model is quantized with a method other than FP8.
        InvalidError: An FP8 weight lacks its scales, or they do not fit it.
    """
    # The config of a UQFF model may still tell of its source's quantization. In such a model only
    # the tensors that were saved as they were can need scales.
    is_checkpoint = model.format in ("safetensors", "dcp", "pytorch")
    if not is_checkpoint and not any(map(_is_fp8, model.views.values())):
        return model
    settings = find_quantization_settings(model.config or {})
    _check_method(model, settings.get("quant_method"))

    views, dropped = _scale_weights(model.views, settings)
    if dropped:
        for name in list(filter(_ACTIVATION_SCALE.search, views)):
            dropped[name] = "a scale of FP8 activations"
            del views[name]
    _check_no_scale_is_left(model, views)
    config = None if model.config is None else drop_quantization_config(model.config)
    return replace(model, views=views, config=config, dropped={**model.dropped, **dropped})


def is_quantized(model: Model) -> bool:
    """Tell whether any weight has been quantized to blocks or to packed integers."""
    views = join_layers_if_possible(model).views.values()
    return not all(origin.is_dense for view in views for origin in view.origins())


def drop_quantization_config(config: Config) -> Config:
    """Return a copy of a config that tells of no quantization on any of its levels."""
    return {
        key: drop_quantization_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != QUANTIZATION_KEY
    }


def _check_method(model: Model, declared_method: Any) -> None:
    """Refuse a model whose config or whose tensor names show a method other than FP8."""
    if declared_method is not None and str(declared_method).lower() not in _FP8_METHODS:
        raise make_method_error(model, quote(declared_method))
    for name in filter(_ANY_FOREIGN_NAME.search, model.views):
        for pattern, method in _FOREIGN_METHODS.items():
            if re.search(pattern, name):
                raise make_method_error(model, method, name)


def _scale_weights(
    stored: Mapping[str, View], settings: Config
) -> tuple[dict[str, View], dict[str, str]]:
    """Join each FP8 weight with its scales. Return the views, and why each scale is gone."""
    declared_block = _find_declared_block(settings)
    views = dict(stored)
    dropped = {}
    for name, weight in stored.items():
        if not _is_fp8(weight):
            continue
        candidates = (name + suffix for suffix in _SCALE_SUFFIXES)
        scale_name = next((candidate for candidate in candidates if candidate in views), None)
        if scale_name is not None:
            views[name] = scale_weight(weight, views.pop(scale_name), declared_block)
            dropped[scale_name] = "multiplied into its weight"
        elif settings.get("quant_method") is not None:
            message = "config.json declares FP8 with scales, and this weight has none"
            raise InvalidError("source-scales", message, file=weight.file, tensor=name)
    return views, dropped


def _find_declared_block(settings: Config) -> tuple[int, int]:
    """Return the rows and columns that share a scale, in transformers' or another spelling."""
    candidates = [settings.get("weight_block_size")]
    groups = settings.get("config_groups")  # This is where compressed-tensors keeps it.
    if isinstance(groups, dict):
        for group in groups.values():
            if isinstance(group, dict) and isinstance(group.get("weights"), dict):
                candidates.append(group["weights"].get("block_structure"))
    for block in candidates:
        if not isinstance(block, list) or len(block) != 2:
            continue
        if all(type(size) is int and 0 < size < 2**31 for size in block):
            return block[0], block[1]
    return _DEFAULT_BLOCK


def _check_no_scale_is_left(model: Model, views: Mapping[str, View]) -> None:
    """Refuse a model with a scale that was not applied.

    Every tool has its own names for scales, so any "scale" that lies beside codes counts.
    """
    codes_by_module = {
        name.rpartition(".")[0]: view for name, view in views.items() if _may_hold_codes(name, view)
    }
    for name in views:
        module, _, leaf = name.rpartition(".")
        if "scale" not in leaf:
            continue
        codes = codes_by_module.get(module) or codes_by_module.get(module.removesuffix(".weight"))
        if codes is not None and _is_fp8(codes):
            method = "FP8 whose scales are not named weight_scale or weight_scale_inv"
            raise make_method_error(model, method, name)
        if codes is not None or leaf in ("weight_scale", "weight_scale_inv"):
            raise make_method_error(model, "scaled weights that are not FP8", name)


def _is_fp8(view: View) -> bool:
    """Tell whether a tensor is an FP8 matrix, or a stack of them, that is not empty."""
    return view.dtype.name.startswith(("f8_e4", "f8_e5")) and len(view.shape) >= 2 and view.size > 0


def _may_hold_codes(name: str, view: View) -> bool:
    """Tell whether a matrix may need a scale to mean anything."""
    if len(view.shape) < 2:
        return False
    if view.dtype.is_float:
        return view.dtype.bits <= 8
    # Integer masks and index tables need none, and only their names tell them from weights.
    return re.search(r"weight|_proj$", name) is not None
