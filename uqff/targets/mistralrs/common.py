"""What the targets for UQFF 0.x and 1.x share."""

import errno
from collections import Counter
from dataclasses import replace

from uqff.core.model import Layout, Model
from uqff.core.view import View
from uqff.errors import ArgumentError, warn_of_fault
from uqff.formats.uqff1.folder import SUFFIX
from uqff.quant.dense import Dense
from uqff.records.families import is_storable
from uqff.sources.completing import complete_source
from uqff.sources.packed_experts import has_packed_experts
from uqff.sources.prequantized import drop_quantization_config
from uqff.sources.wrappers import add_body_prefix
from uqff.targets.files import list_present_files
from uqff.targets.mistralrs.config import repair_config
from uqff.targets.mistralrs.obstacles import list_displacing_files
from uqff.targets.mistralrs.side_files import review_side_files
from uqff.targets.mistralrs.types import UNLOADABLE
from uqff.targets.target import Arrangement, Request, Target, TypeChoice, Variant
from uqff.targets.types import check_portable_dtype, list_quantized_types


class MistralRs(Target[Arrangement]):
    """An export is a folder of shards and a residual, in every version."""

    def check_request(self) -> None:
        output, fallback = self.request.output, self.request.fallback
        if output.suffix.lower() in (SUFFIX, ".safetensors", ".gguf"):
            raise ArgumentError(
                f"a UQFF export is a folder of several files; name a folder, not {output.name}"
            )
        if strays := list_displacing_files(list_present_files(output)):
            message = (
                "mistral.rs would load these weights instead of the export's; "
                "write to a folder of its own"
            )
            raise FileExistsError(errno.EEXIST, message, str(output / strays[0]))
        check_portable_dtype(self.request.dtype, "mistral.rs runs dense tensors")
        for codec in filter(None, (*self.request.types, fallback)):
            if not is_storable(codec):
                raise ArgumentError(f"only GGUF has the type {codec.name}; for UQFF choose q4k")
        if fallback is not None and fallback.name in UNLOADABLE:
            raise ArgumentError(
                f"mistral.rs cannot load {fallback.name}; choose another fallback, such as q8_0"
            )

    def can_repack(self, stored: Model) -> bool:
        return stored.layout == Layout.UQFF and self.request.keeps_types

    def repair(self, model: Model) -> Model:
        model, faults = review_side_files(repair_config(model))
        for fault in faults:
            warn_of_fault(fault)
        return model

    def choose_residual_type(self, arrangement: Arrangement, view: View) -> TypeChoice:
        if self.request.dtype is not None and view.dtype.is_float:
            return TypeChoice(Dense(self.request.dtype))
        if not list_quantized_types(view):
            return TypeChoice(view.codec)
        return TypeChoice(Dense(view.dtype), "mistral.rs reads it as a plain tensor")

    def _complete_export(self, stored: Model) -> Model:
        """Return an export that is to be repacked, with all that can be had of it."""
        model = complete_source(add_body_prefix(stored), self.request.original, zero_biases=False)
        if model.config is None or has_packed_experts(model.views):
            return model
        # The config may still tell of a quantization that only the export's source had.
        return replace(model, config=drop_quantization_config(model.config))


def name_shard_set(request: Request, source: Model, variant: Variant) -> str:
    """Return the stem of a variant's shards.

    A name that the caller chose comes first, followed by the variant's own if there are several.
    A converted export keeps its stem. Other conversions are named after their main type.
    """
    if request.name is not None:
        return request.name if request.variant_count == 1 else f"{request.name}-{variant.name}"
    if variant.name is not None:
        return variant.name
    own = source.variant if source.format == "uqff" else None
    if own and own.replace(".", "_").replace("-", "_").isidentifier():
        return own
    sizes: Counter[str] = Counter()
    weights = [layer.weight for layer in variant.layers.values()]
    for weight in [weight for weight in weights if not weight.is_dense] or weights:
        sizes[weight.codec.name] += weight.size
    return max(sizes, key=lambda name: (sizes[name], name))
