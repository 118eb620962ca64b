"""The target that writes GGUF: one file for each variant, which may be split into parts."""

import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from uqff.architectures.tying import explain_other_head
from uqff.core.model import Layout, Model
from uqff.core.plan import Outputs
from uqff.core.view import View
from uqff.errors import ArgumentError, collect_faults, warn_of_fault
from uqff.formats.gguf.splits import find_earlier_save
from uqff.formats.gguf.writing import FILE_TYPE, find_type_obstacle, plan_gguf_files
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.quant.types import ENCODED_TYPES
from uqff.sources.misfits import warn_of_misfits
from uqff.sources.side_files import SideFiles, make_json_strict
from uqff.sources.tokenizer import add_declared_tokens, explain_rowless_tokens
from uqff.targets.files import list_present_files, make_source_metadata
from uqff.targets.llama_cpp.arranging import (
    TEXT_MODEL_ALONE,
    GgufArrangement,
    arrange_plain_model,
    arrange_stored_gguf,
)
from uqff.targets.llama_cpp.labelling import make_variant_keys, put_labels
from uqff.targets.llama_cpp.obstacles import find_gguf_obstacles
from uqff.targets.target import CardFacts, Layer, Obstacle, Target, TypeChoice, Variant
from uqff.targets.types import (
    COMMON_GGML_TYPES,
    check_portable_dtype,
    choose_portable_dtype,
    fit_shape,
    list_quantized_types,
)


class LlamaCpp(Target[GgufArrangement]):
    card_facts = CardFacts("GGUF", "llama.cpp", "llama-cli -m {file}")
    budget_types = (*COMMON_GGML_TYPES, "iq4_xs", "iq4_nl")

    def check_request(self) -> None:
        request = self.request
        if request.output.suffix.lower() in (".safetensors", ".uqff"):
            message = f"GGUF goes into a folder or a .gguf file, not {request.output.name}"
            raise ArgumentError(message)
        if request.file is not None and request.variant_count > 1:
            message = "each variant is a GGUF file of its own; name a folder, with --to gguf (to=)"
            raise ArgumentError(message)
        check_portable_dtype(request.dtype, "llama.cpp runs dense matrices")
        for codec in filter(None, (*request.types, request.fallback)):
            _check_requested_type(codec)

    def arrange(self, model: Model) -> GgufArrangement:
        files = SideFiles(model)
        make_json_strict(files)
        faults = list(explain_rowless_tokens(files, add_declared_tokens(files)))
        arrangement = arrange_plain_model(files.finish())
        put_labels(arrangement, self.request)
        warn_of_misfits(model)  # it has refused all but those that can be left out
        for fault in filter(None, [*faults, explain_other_head(model.config)]):
            warn_of_fault(fault)
        return arrangement

    def can_repack(self, stored: Model) -> bool:
        return stored.layout == Layout.GGUF

    def repack(self, stored: Model) -> GgufArrangement:
        if self.request.original is not None:
            raise ArgumentError(
                "--original does not apply from GGUF to GGUF, "
                "which copies the tensors that are there"
            )
        return arrange_stored_gguf(stored)

    def find_nearest_type(
        self, arrangement: GgufArrangement, layer: Layer, codec: Codec, *, is_pinned: bool = False
    ) -> TypeChoice:
        _check_requested_type(codec)
        return fit_shape(layer.weight, codec)

    def explain_recoding(self, arrangement: GgufArrangement, layer: Layer) -> str | None:
        if not layer.weight.is_dense:
            return find_type_obstacle(layer.weight.codec)
        decoded = list_quantized_types(layer.weight)
        if len(decoded) > 1:
            return f"its pieces have different types, {' and '.join(decoded)}, and a tensor has one"
        return f"GGUF has no type {decoded[0]}" if decoded else None

    def choose_dense_type(self, arrangement: GgufArrangement, weight: View) -> TypeChoice:
        if self.request.dtype is not None:
            return TypeChoice(Dense(self.request.dtype))
        reason = "llama.cpp runs a dense matrix in f32, f16 or bf16"
        return TypeChoice(Dense(choose_portable_dtype(weight)), reason)

    def plan_files(self, arrangement: GgufArrangement, variants: Sequence[Variant]) -> Outputs:
        request = self.request
        folder = request.output.parent if request.file else request.output
        present = list_present_files(folder)
        files_by_variant, stale = [], set()
        for variant in variants:
            views = arrangement.list_views(variant)
            name = request.file or f"{self._name_stem(variant)}.gguf"
            keys = make_variant_keys(arrangement, variant, request)
            is_retyped = variant.name is not None or views != arrangement.model.views
            parts = plan_gguf_files(
                name,
                keys,
                views,
                request.max_shard_size,
                retyped=is_retyped and FILE_TYPE not in keys,
                mix=variant.mix,
                own_keys=make_source_metadata(variant),
            )
            files_by_variant.append(parts)
            earlier = set(find_earlier_save(name, present))
            # One file beside the parts of its own source keeps them. Only with force does it take
            # their place, and only if it holds all that they do.
            if len(parts) == 1 and (is_retyped or not request.force):
                earlier -= _select_sources(earlier, folder, arrangement.model)
            stale |= earlier
        files = [file for parts in files_by_variant for file in parts]
        stale -= {file.name for file in files}
        return Outputs(files, sorted(stale), variants=files_by_variant)

    def _name_stem(self, variant: Variant) -> str:
        """Name a mix or a budget as in SmolLM2-Q4_K_M, and a single type as in model-q4k."""
        if variant.mix is not None or variant.name in self.request.budgets:
            return f"{self.request.name or self.request.source_name}-{variant.mix or variant.name}"
        name = self.request.name or "model"
        return name if variant.name is None else f"{name}-{variant.name}"

    def find_obstacles(self, arrangement: GgufArrangement, variant: Variant) -> Iterable[Obstacle]:
        if TEXT_MODEL_ALONE in arrangement.model.dropped.values():
            yield Obstacle(TEXT_MODEL_ALONE, is_intended=True)
        with collect_faults():  # Planning the files has told of them.
            keys = make_variant_keys(arrangement, variant, self.request)
        yield from find_gguf_obstacles(keys, arrangement.list_views(variant))

    def list_commands(self, arrangement: GgufArrangement, outputs: Outputs) -> tuple[str, ...]:
        output = self.request.output
        path = (output.parent if self.request.file else output) / outputs.files[0].name
        return (shlex.join(["llama-cli", "-m", str(path)]),)


def _select_sources(names: Iterable[str], folder: Path, model: Model) -> set[str]:
    sources = {os.path.realpath(file.path) for file in model.files}
    return {name for name in names if os.path.realpath(folder / name) in sources}


def _check_requested_type(codec: Codec) -> None:
    if cause := find_type_obstacle(codec):
        usable = [name for name, other in ENCODED_TYPES.items() if not find_type_obstacle(other)]
        raise ArgumentError(f"{cause}; choose from {', '.join(usable)}")
