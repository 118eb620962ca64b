"""Checkpoints that are quantized already. FP8 ones are decoded with their scales; all others are refused by name."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from uqff.architectures.registry import get_text_config
from uqff.architectures.settings import QUANTIZATION_KEY
from uqff.core.model import Config, Model
from uqff.core.view import Derived, View
from uqff.errors import InvalidError, UnsupportedError, quote
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import F32
from uqff.storage.buffers import Bytes

_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
_FOREIGN = {
    r"\.(qweight|qzeros|g_idx)$": "GPTQ or AWQ",
    r"\.(absmax|nested_absmax|quant_map|SCB|quant_state\..*)$": "bitsandbytes",
    r"\.weight_(packed|zero_point)$": "compressed-tensors integers",
    r"\.weight_(scale_2|global_scale)$": "NVFP4",
    r"_proj[._](blocks|scales)$|\.(embed_tokens|lm_head)\.scales$": "MXFP4 or MLX",
    r"\.W_q$": "the hqq package",
    r"\.pre_quant_scale$": "AWQ or SmoothQuant",
}
_ANY_FOREIGN = re.compile("|".join(_FOREIGN))
_ACTIVATION_SCALE = re.compile(r"[._](input|activation|output|[kqv]|kv|prob)_scale(_ub)?$")


class Scaled(Derived):
    """FP8 values times a scale for each block of `block` rows and columns."""

    __slots__ = ("block", "scales")

    def __init__(self, base: View, scales: View, block: tuple[int, int]) -> None:
        super().__init__(base, base.shape, Dense(F32))
        self.scales, self.block = scales, block

    def origins(self) -> Iterator[View]:
        yield from self.base.origins()
        yield from self.scales.origins()

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if start == stop:
            return {DATA: np.empty(0, np.uint8)}
        (height, width), (tall, wide) = self.shape[-2:], self.block
        grid_height, grid_width = -(-height // tall), -(-width // wide)
        first, last = start // width, -(-stop // width)
        matrix, row = np.divmod(np.arange(first, last), height)
        grid_rows = (matrix * grid_height + row // tall) % (
            self.scales.size // grid_width
        )  # a stack may share one
        low, high = int(grid_rows.min()), int(grid_rows.max()) + 1
        grid = (
            self.scales.read_values(low * grid_width, high * grid_width, F32)
            .view("<f4")
            .reshape(-1, grid_width)
        )
        factors = np.repeat(grid[grid_rows - low], min(wide, width), axis=1)[:, :width].reshape(-1)
        with np.errstate(all="ignore"):
            values = (
                self.base.read_values(start, stop, F32).view("<f4")
                * factors[start - first * width :][: stop - start]
            )
        return {DATA: values.astype("<f4", copy=False).view(np.uint8)}


def _declared_block(settings: Config) -> tuple[int, int]:
    groups = settings.get("config_groups")
    weights = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    sizes = [
        settings.get("weight_block_size"),
        *(w.get("block_structure") for w in weights if isinstance(w, dict)),
    ]
    for size in sizes:
        if (
            isinstance(size, list)
            and len(size) == 2
            and all(type(n) is int and 0 < n < 2**31 for n in size)
        ):
            return size[0], size[1]
    return 128, 128


def _block(weight: View, scales: View, declared: tuple[int, int]) -> tuple[int, int]:
    *outer, height, width = weight.shape
    if not scales.dtype.is_float:  # MXFP8 keeps exponents in bytes, and nothing in the file says so
        message = f"its scales are {scales.dtype.name}, not floats; start from the model's unquantized release"
        raise InvalidError("source-scales", message, file=weight.file, tensor=weight.name)
    if scales.size == 1 or (outer and scales.shape in (tuple(outer), (*outer, 1, 1))):
        return height, width
    if scales.shape == (*outer, -(-height // declared[0]), -(-width // declared[1])):
        return declared
    if scales.shape in ((*outer, height), (*outer, height, 1)):
        return 1, width
    message = (
        f"its scales have the shape {list(scales.shape)}, which for {list(weight.shape)} is neither one a tensor, "
        f"one a row, nor one a block of {declared[0]} by {declared[1]} (weight_block_size in config.json)"
    )
    raise InvalidError("source-scales", message, file=weight.file, tensor=weight.name)


def _refuse(model: Model, method: str, tensor: str | None = None) -> UnsupportedError:
    message = f"the model is quantized with {method}, which is not decoded here; start from its unquantized release"
    return UnsupportedError("source-method", message, file=model.name, tensor=tensor)


def drop_quantization_config(config: Config) -> Config:
    return {
        key: drop_quantization_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != QUANTIZATION_KEY
    }


def has_packed_experts(names: Iterable[str]) -> bool:
    """Tell whether a checkpoint's experts are MXFP4 blocks, as GPT-OSS's are published."""
    return any(name.endswith("_proj_blocks") for name in names)


def _is_fp8(view: View) -> bool:
    return view.dtype.name.startswith(("f8_e4", "f8_e5")) and len(view.shape) >= 2 and view.size > 0


def _holds_codes(name: str, view: View) -> bool:
    """Whether a matrix may need a scale to mean anything. Integer masks and index tables do not."""
    narrow = (
        view.dtype.bits <= 8
        if view.dtype.is_float
        else re.search(r"weight|_proj$", name) is not None
    )
    return narrow and len(view.shape) >= 2


def _check_no_scale_is_left(model: Model, views: Mapping[str, View]) -> None:
    """Every tool has its own names for scales, so any that lies beside codes counts."""
    coded = {
        name.rpartition(".")[0]: view for name, view in views.items() if _holds_codes(name, view)
    }
    for name in views:
        module, _, leaf = name.rpartition(".")
        codes = coded.get(module) or coded.get(module.removesuffix(".weight"))
        if codes is not None and _is_fp8(codes) and "scale" in leaf:
            raise _refuse(
                model, "FP8 whose scales are not named weight_scale or weight_scale_inv", name
            )
        if leaf in ("weight_scale", "weight_scale_inv") or (codes is not None and "scale" in leaf):
            raise _refuse(model, "scaled weights that are not FP8", name)


def _settings(config: Config) -> Config:
    found = (level.get(QUANTIZATION_KEY) for level in (config, get_text_config(config)))
    return next((settings for settings in found if isinstance(settings, dict)), {})


def apply_scales(model: Model) -> Model:
    """Return a model whose tensors mean their own values, with its scales listed in `dropped`."""
    # The config of a UQFF model may still tell of its source. Only tensors saved as they were can need scales there.
    if model.format not in ("safetensors", "dcp") and not any(map(_is_fp8, model.views.values())):
        return model
    settings = _settings(model.config or {})
    method = settings.get("quant_method")
    if method is not None and str(method).lower() not in _FP8_METHODS:
        raise _refuse(model, quote(method))
    if name := next(filter(_ANY_FOREIGN.search, model.views), None):
        raise _refuse(
            model,
            next(label for pattern, label in _FOREIGN.items() if re.search(pattern, name)),
            name,
        )
    views, dropped, declared = dict(model.views), dict(model.dropped), _declared_block(settings)
    for name, view in model.views.items():
        is_fp8 = _is_fp8(view)
        scale = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in views), None)
        if is_fp8 and scale is not None:
            views[name] = Scaled(view, views[scale], _block(view, views.pop(scale), declared))
            dropped[scale] = "multiplied into its weight"
        elif is_fp8 and method is not None:
            message = "config.json declares FP8 with scales, and this weight has none"
            raise InvalidError("source-scales", message, file=view.file, tensor=name)
    for name in list(views):
        if len(views) < len(model.views) and _ACTIVATION_SCALE.search(name):
            dropped[name] = "a scale of FP8 activations"
            del views[name]
    _check_no_scale_is_left(model, views)
    config = None if model.config is None else drop_quantization_config(model.config)
    return replace(model, views=views, config=config, dropped=dropped)
