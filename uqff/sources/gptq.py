"""Checkpoints of GPTQ and AWQ, which hold a matrix as `qweight`, `qzeros` and `scales`.

Several incompatible forms use these names, and some differ in nothing that the tensors show. So a
checkpoint is decoded only if its settings say which form it has.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from uqff.architectures.blueprint import draw_blueprint_of
from uqff.architectures.guessing import guess_place
from uqff.architectures.roles import EMBEDDINGS
from uqff.architectures.transposed import is_held_transposed
from uqff.core.arrange import transpose
from uqff.core.model import Config, Model
from uqff.core.view import WORKING_DTYPES, View
from uqff.errors import InvalidError, quote
from uqff.formats.jsontext import read_object
from uqff.quant.codec import MAIN
from uqff.quant.decoded_only import I32, WORD_BITS, ZERO_POINT_BITS, ZeroPoint, Zeros
from uqff.quant.dtypes import F32
from uqff.quant.floats import divide_up
from uqff.sources.methods import find_quantization_settings, make_method_error
from uqff.sources.packed_views import ZeroPointMatrix

_LEAVES = {MAIN: "qweight", "scales": "scales", "zeros": "qzeros", "g_idx": "g_idx"}

# The first checkpoints have their settings in one of these files, and none in config.json.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLDER_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}

_FORMAT_KEYS = ("checkpoint_format", "format", "version")
_ZEROS_BY_FORMAT = {
    ("gptq", "gptq"): Zeros.LESS_ONE,
    ("gptq", "gptq_v2"): Zeros.PLAIN,
    ("awq", "gemm"): Zeros.PLAIN,
}
_USUAL_FORMATS = {"gptq": "gptq", "awq": "gemm"}
_BITS = {"gptq": ZERO_POINT_BITS, "awq": (4,)}

# Settings that, if they are set, make a layer compute more than its matrix says.
_REFUSED_SETTINGS = {
    "is_marlin_format": "in Marlin's format",
    "rotation": "after a rotation of its activations",
    "adapter": "with an adapter (EoRA)",
}


class _Form(NamedTuple):
    method: str
    zeros: Zeros
    settings: Config


def join_zero_point_layers(model: Model) -> Model:
    """Return the model with one view named `*.weight` for each matrix of GPTQ or AWQ.

    Raises:
        UnsupportedError: The checkpoint has a form that is not decoded.
        InvalidError: The tensors of a matrix do not fit each other.
    """
    form = _read_form(model)
    if form is None:
        return model
    views = dict(model.views)
    keys = [name.removesuffix(".qweight") for name in views if name.endswith(".qweight")]
    _check_words(model, form, keys)
    for key in keys:
        names = {part: f"{key}.{leaf}" for part, leaf in _LEAVES.items()}
        tensors = {part: views.pop(name) for part, name in names.items() if name in views}
        _check_is_whole(key, tensors, views)
        codec = _identify(model, form, tensors)
        views[f"{key}.weight"] = ZeroPointMatrix(codec, tensors, f"{key}.weight")
    for name in views:
        if form.method == "awq" and name.endswith(".scales"):
            raise make_method_error(model, "awq and scaled activations", name)
    return replace(model, views=views)


def show_zero_point_layers_as_dense_ones(model: Model) -> Model:
    """Give a model with joined layers the tensors that its unquantized original has."""
    matrices = {n: view for n, view in model.views.items() if isinstance(view, ZeroPointMatrix)}
    if not matrices:
        return model
    _check_symmetry(model, next(iter(matrices.values())))
    views, dropped = dict(model.views), dict(model.dropped)
    for name in _list_surplus_biases(model, matrices):
        del views[name]
        dropped[name] = "zeros, which AutoGPTQ saves for a layer that has no bias"
    for name, view in matrices.items():
        if is_held_transposed(name, model.config):
            views[name] = transpose(view)
    return replace(model, views=views, dropped=dropped)


def _read_settings(model: Model) -> Config:
    """Return the settings of config.json, and for the keys that it lacks those of the own file."""
    settings: Config = {}
    for name, method in _OWN_FILES.items():
        if model.folder.has(name):
            settings = {"quant_method": method} | read_object(model.folder.open(name))
            break
    settings |= find_quantization_settings(model.config or {})
    return {new: settings[old] for old, new in _OLDER_KEYS.items() if old in settings} | settings


def _read_form(model: Model) -> _Form | None:
    settings = _read_settings(model)
    method = str(settings.get("quant_method")).lower()
    if method not in _USUAL_FORMATS:
        return None
    stated = [str(settings[key]).lower() for key in _FORMAT_KEYS if settings.get(key)]
    if settings.get("backend") == "llm-awq":
        stated = ["llm-awq"]
    format = stated[0] if stated else _USUAL_FORMATS[method]
    zeros = _ZEROS_BY_FORMAT.get((method, format))
    if zeros is None:
        raise make_method_error(model, f"{method} in the format {quote(format)}")
    if settings.get("bits", 4) not in _BITS[method]:
        raise make_method_error(model, f"{method} of {quote(settings['bits'])} bits")
    if settings.get("zero_point") is False and method == "awq":
        raise make_method_error(model, "awq without zero points")
    for key, what in _REFUSED_SETTINGS.items():
        if settings.get(key):
            raise make_method_error(model, f"{method} {what}")
    meta = settings.get("meta")
    is_from_gptqmodel = isinstance(meta, dict) and "gptqmodel" in str(meta.get("quantizer"))
    if zeros == Zeros.LESS_ONE and is_from_gptqmodel:
        zeros = Zeros.LESS_ONE_BORROWING
    return _Form(method, zeros, settings)


def _check_words(model: Model, form: _Form, keys: list[str]) -> None:
    """Refuse what is plainly another form. What only some layers lack is damage."""
    for key in keys:
        codes = model.views[f"{key}.qweight"]
        if codes.dtype != I32:
            method = f"{form.method} in words of {codes.dtype.name}"
            raise make_method_error(model, method, codes.name)
        if guess_place(key).role in EMBEDDINGS:
            raise make_method_error(model, f"{form.method} in an embedding", codes.name)
    if not any(f"{key}.qzeros" in model.views for key in keys):
        raise make_method_error(model, f"{form.method} without qzeros")


def _check_is_whole(key: str, tensors: Mapping[str, View], others: Mapping[str, View]) -> None:
    for part in (MAIN, "scales", "zeros"):
        view = tensors.get(part)
        if view is None or len(view.shape) != 2 or not view.size:
            found = "missing" if view is None else f"of the shape {list(view.shape)}"
            message = f"it is {found}, and its layer needs a matrix"
            name = f"{key}.{_LEAVES[part]}"
            raise InvalidError("source-scales", message, file=tensors[MAIN].file, tensor=name)
    if (dense := others.get(f"{key}.weight")) is not None:
        message = "its layer has a qweight too, and only one of them can be meant"
        raise InvalidError("source-scales", message, file=dense.file, tensor=dense.name)


def _identify(model: Model, form: _Form, tensors: Mapping[str, View]) -> ZeroPoint:
    """Find a layer's type by its shapes, since GPTQModel's `dynamic` may give it its own."""
    codes, scales, zeros = tensors[MAIN], tensors["scales"], tensors["zeros"]
    settings, (group_count, rows) = form.settings, scales.shape
    is_dynamic, has_g_idx = bool(settings.get("dynamic")), "g_idx" in tensors

    def make_error(message: str) -> InvalidError:
        return InvalidError("source-scales", message, file=codes.file, tensor=codes.name)

    bits, rest = divmod(zeros.shape[1] * WORD_BITS, rows)
    if rest or not (is_dynamic or bits == settings.get("bits", bits)):
        raise make_error(
            f"its qzeros of {list(zeros.shape)} and scales of {list(scales.shape)} are not those "
            f"of {form.method} with {settings.get('bits', 'any number of')} bits"
        )
    if bits not in _BITS[form.method]:
        raise make_method_error(model, f"{form.method} of {bits} bits", codes.name)
    columns = codes.shape[0] * (1 if form.method == "awq" else WORD_BITS // bits)

    group_size = None if is_dynamic or has_g_idx else settings.get("group_size")
    if group_size is None or group_size == -1:
        group_size = columns if group_size else divide_up(columns, group_count)
    fits = type(group_size) is int and group_size > 0
    if not has_g_idx and not (fits and divide_up(columns, group_size) == group_count):
        raise make_error(
            f"it has {group_count} scales for {columns} columns, "
            f"which does not fit a group_size of {quote(group_size)}"
        )
    is_reordered = settings.get("desc_act") and not settings.get("static_groups")
    if form.method == "gptq" and is_reordered and group_count > 1 and not has_g_idx:
        raise make_error("desc_act has reordered its groups, and it has no g_idx to say how")

    scale_dtype = scales.dtype if scales.dtype in WORKING_DTYPES else F32  # others will misfit
    shape = rows, columns
    return ZeroPoint(
        form.method, bits, shape, group_size, group_count, scale_dtype, form.zeros, has_g_idx
    )


def _check_symmetry(model: Model, matrix: ZeroPointMatrix) -> None:
    """Symmetric zero points lie in the middle. One off, they show a mislabelled format."""
    settings, codec = _read_settings(model), matrix.codec
    assert isinstance(codec, ZeroPoint)
    if codec.method != "gptq" or settings.get("sym") is not True or settings.get("dynamic"):
        return
    middle = 1 << (codec.bits - 1)
    wrong, meant = (middle - 1, "gptq") if codec.zeros == Zeros.PLAIN else (middle + 1, "gptq_v2")
    if set(matrix.read_first_zeros()) == {wrong}:
        message = (
            f"its zero points are {wrong}, and with sym they must be {middle}; "
            f"they would be if the checkpoint_format in its settings were {meant!r}"
        )
        raise InvalidError("source-scales", message, file=matrix.file, tensor=matrix.name)


def _list_surplus_biases(model: Model, matrices: Mapping[str, View]) -> list[str]:
    """List the biases that are all zero, and that the architecture has no place for."""
    names = {name.removesuffix("weight") + "bias": name for name in matrices}
    biases = {name: model.views[name] for name in names if name in model.views}
    blueprint = None
    with contextlib.suppress(InvalidError):  # other checks report a config that makes no sense
        blueprint = draw_blueprint_of(model) if biases else None
    wanted = {} if blueprint is None else blueprint.list_shapes()
    return [
        name
        for name, bias in biases.items()
        if names[name] in wanted and name not in wanted and bias.shape == wanted[names[name]][:1]
        if not bias.read_values(0, bias.size, F32).view("<f4").any()
    ]
