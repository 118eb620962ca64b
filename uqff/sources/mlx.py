"""Checkpoints of MLX, which hold a quantized matrix as `weight`, `scales` and `biases`.

Those three are the parts of AFQ, so they become one view and keep their bytes. mlx_lm also renames
and alters tensors of some architectures, which `architectures/mlx_forms.py` knows how to undo.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from uqff.architectures.experts import restack_foreign_experts
from uqff.architectures.mlx_forms import TEXT_PREFIX, find_mlx_form, is_saved_unchanged
from uqff.architectures.registry import quote_architecture
from uqff.architectures.text_alone import extract_text_model
from uqff.core.model import Config, Model
from uqff.core.view import WORKING_DTYPES, Stored, View
from uqff.errors import InvalidError, UnsupportedError, quote
from uqff.quant import afq
from uqff.quant.codec import MAIN, Codec
from uqff.quant.decoded_only import WORD_BITS, Afq5
from uqff.quant.dtypes import U32
from uqff.sources.editing import apply_edits
from uqff.sources.methods import MLX_KEY, find_mlx_settings, make_method_error
from uqff.sources.packed_views import locate_parts

LEAVES = {MAIN: "weight", "scales": "scales", "biases": "biases"}
"""What MLX calls each part of AFQ, after the key of the layer."""

_LAYER_DEFAULTS = {"bits": 4, "group_size": 64}
_OTHER_TOWER = "only the text model is read from a checkpoint of MLX"


def join_affine_layers(model: Model) -> Model:
    """Return the model with one view named `*.weight` for each of MLX's quantized matrices.

    Raises:
        UnsupportedError: A layer has another mode than the affine one.
        InvalidError: The tensors of a matrix do not fit each other, or the config.
    """
    settings = find_mlx_settings(model.config)
    if settings is None:
        return model
    views = dict(model.views)
    for name, codes in model.views.items():
        key, _, leaf = name.rpartition(".")
        if leaf == "weight" and codes.dtype == U32:
            own = settings.get((codes.name or name).removesuffix(".weight"))  # by its stored name
            layer_settings = _LAYER_DEFAULTS | own if isinstance(own, dict) else settings
            names = {part: f"{key}.{leaf}" for part, leaf in LEAVES.items()}
            tensors = {part: views.pop(name) for part, name in names.items() if name in views}
            views[name] = _join(model, name, tensors, layer_settings)
    return replace(model, views=views)


def _join(model: Model, name: str, tensors: Mapping[str, View], settings: Config) -> View:
    codes, scales = tensors[MAIN], tensors.get("scales")
    mode, bits, group_size = (settings.get(key) for key in ("mode", "bits", "group_size"))
    if mode not in (None, "affine"):
        raise make_method_error(model, f"MLX in the mode {quote(mode)}", name)
    if scales is not None and not scales.dtype.is_float:
        raise make_method_error(model, "MLX in a mode such as mxfp4, with scales of bytes", name)

    def make_error(message: str) -> InvalidError:
        return InvalidError("source-scales", message, file=codes.file, tensor=name)

    if scales is None or "biases" not in tensors:
        raise make_error("it holds MLX's codes, and lacks their scales or their biases")
    if len(scales.shape) < 2 or scales.dtype not in WORKING_DTYPES:
        found = f"{scales.dtype.name} {list(scales.shape)}"
        raise make_error(f"its scales are {found}, and no matrix of f32, f16 or bf16")
    codec = _find_codec(bits, group_size, scales)
    if codec is None:
        method = f"MLX of {quote(bits)} bits in groups of {quote(group_size)}"
        raise make_method_error(model, method, name)
    shape = (*scales.shape[:-1], scales.shape[-1] * codec.block_size)
    if codes.shape != codec.parts(shape)[MAIN].shape:
        raise make_error(
            f"it has the shape {list(codes.shape)} and scales of {list(scales.shape)}, which are "
            f"not words of {WORD_BITS} bits for the {bits} bits and the groups of {group_size} "
            f"that {MLX_KEY} in config.json gives it"
        )
    return Stored(shape, codec, locate_parts(codec, shape, tensors), name)


def _find_codec(bits: Any, group_size: Any, scales: View) -> Codec | None:
    if type(bits) is not int or type(group_size) is not int or group_size not in afq.GROUP_SIZES:
        return None
    if bits == Afq5.bits:
        return Afq5(group_size, scales.dtype)
    return afq.Afq(bits, group_size, scales.dtype) if bits in afq.BITS else None


def show_mlx_as_checkpoint(model: Model) -> Model:
    """Undo what mlx_lm has done to a model whose layers are joined, and cease to call it MLX's.

    Raises:
        UnsupportedError: The model is quantized, and what mlx_lm does to it is not known.
    """
    if any(name.startswith(TEXT_PREFIX) for name in model.views):
        text = extract_text_model(model, _OTHER_TOWER, TEXT_PREFIX)
        model = model if find_mlx_form(text.config) is None else text
    config, form = model.config or {}, find_mlx_form(model.config)
    if form is not None:
        if config.get("rope_traditional", form.has_adjacent_rope) != form.has_adjacent_rope:
            raise make_method_error(model, "MLX for another rope (rope_traditional)")
        model = apply_edits(model, *form.from_mlx)
        model = replace(model, views=restack_foreign_experts(model.views, model.config))
    elif not is_saved_unchanged(config) and not all(v.is_dense for v in model.views.values()):
        message = (
            f"it is MLX's form of the architecture {quote_architecture(config)}, whose tensors "
            "mlx_lm may have renamed or altered in ways that are not known here; "
            "start from the model's original release"
        )
        raise UnsupportedError("source-method", message, file=model.name)
    files = tuple(replace(file, metadata=_drop_label(file.metadata)) for file in model.files)
    if model.config is not None and find_mlx_settings(model.config) is not None:
        model = replace(model, config={k: v for k, v in model.config.items() if k != MLX_KEY})
    return replace(model, files=files)


def _drop_label(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A job carries the metadata over, and its output must not be taken for MLX's."""
    return {key: value for key, value in metadata.items() if (key, value) != ("format", "mlx")}
