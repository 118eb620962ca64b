"""transformers, which loads dense safetensors.

A checkpoint that needs no cast is only resharded, consolidated or realigned. Its tensors are copied
as they are, even if another tool has quantized them.
"""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from uqff.core.model import Config, Layout, Model
from uqff.core.plan import Outputs
from uqff.core.view import View
from uqff.errors import ArgumentError, UqffError
from uqff.formats.safetensors.writing import Entry
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, DType
from uqff.sources.adapters import is_adapter
from uqff.sources.methods import is_mlx
from uqff.sources.misfits import warn_of_misfits
from uqff.sources.plain import decode_checkpoint
from uqff.sources.prequantized import drop_quantization_config
from uqff.sources.side_files import SideFiles, make_json_strict
from uqff.targets.checkpoint_folder import check_holds_no_export, plan_checkpoint
from uqff.targets.target import Arrangement, Target, TypeChoice, Variant

_DTYPE_KEYS = ("dtype", "torch_dtype")
_COPIED_FOR_MLX = "the tensors stay in the form of MLX; for that of transformers, add --dtype"
_UNUSED_OPTION = (
    "--fallback does not apply to safetensors, nor --original to tensors that are only copied"
)


@dataclass(frozen=True, slots=True)
class DenseArrangement(Arrangement):
    """It has no layers, as all tensors are treated alike."""

    dtype: DType | None  # what floats are cast to, or None if they are copied


class Transformers(Target[DenseArrangement]):
    takes_plain_model = False  # transformers reads experts and tied heads in every published form

    def check_request(self) -> None:
        output = self.request.output
        if output.suffix.lower() in (".gguf", ".uqff"):
            message = f"safetensors go into a folder or a .safetensors file, not {output.name}"
            raise ArgumentError(message)
        if self.request.name is not None:
            message = "--name (name=) is for UQFF and GGUF; for safetensors, name a file as output"
            raise ArgumentError(message)
        check_holds_no_export(self.request)
        if self.request.fallback is not None:
            raise ArgumentError(_UNUSED_OPTION)

    def arrange(self, model: Model) -> DenseArrangement:
        dtype = self.request.dtype or BF16
        config = None if model.config is None else describe_dense_model(model.config, dtype)
        return DenseArrangement(replace(model, config=config), {}, model.views, dtype)

    def can_repack(self, stored: Model) -> bool:
        is_stored_checkpoint = stored.layout == Layout.CHECKPOINT and not stored.is_converted
        return is_stored_checkpoint and self.request.dtype is None

    def repack(self, stored: Model) -> DenseArrangement:
        if self.request.original is not None:
            raise ArgumentError(_UNUSED_OPTION)
        if is_mlx(stored):
            logging.getLogger("uqff").info("note: %s", _COPIED_FOR_MLX)
        return DenseArrangement(stored, {}, stored.views, None)

    def repair(self, model: Model) -> Model:
        if self.request.file is not None:  # a file of tensors alone is not meant to run
            return model
        if model.format in ("safetensors", "dcp", "pytorch") and not is_adapter(model):
            with contextlib.suppress(UqffError):  # what cannot be decoded can still be copied
                warn_of_misfits(decode_checkpoint(model))
        files = SideFiles(model)
        make_json_strict(files)
        return files.finish()

    def choose_residual_type(self, arrangement: DenseArrangement, view: View) -> TypeChoice:
        if arrangement.dtype is None or not view.dtype.is_float:
            return TypeChoice(view.codec)
        return TypeChoice(Dense(arrangement.dtype))

    def plan_files(self, arrangement: DenseArrangement, variants: Sequence[Variant]) -> Outputs:
        (variant,) = variants
        tensors = {name: [Entry.of_view(name, view)] for name, view in variant.residual.items()}
        return plan_checkpoint(self.request, arrangement.model, tensors, "pt")


def describe_dense_model(config: Config, dtype: DType) -> Config:
    """Return the config of a model that has been decoded or cast to `dtype`."""
    config = {
        key: value
        for key, value in drop_quantization_config(config).items()
        if not key.startswith("_mistralrs_")
    }
    if dtype.bits < 16:  # the key says what to compute in, and no model computes in 8-bit floats
        return config
    if config.keys().isdisjoint(_DTYPE_KEYS):
        config |= dict.fromkeys(_DTYPE_KEYS)
    return _set_dtype(config, dtype.array_name)


def _set_dtype(config: Config, name: str) -> Config:
    """Replace the dtype wherever it is stated, as in `text_config`."""
    result = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            result[key] = _set_dtype(value, name)
        elif key in _DTYPE_KEYS:
            result[key] = name
    return result
