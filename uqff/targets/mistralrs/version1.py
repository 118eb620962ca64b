"""The target that writes UQFF 1.2, for mistral.rs 0.9.1 and later."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from uqff.architectures.registry import find_mistralrs_loader
from uqff.core.model import Model
from uqff.core.plan import OutputFile, Outputs
from uqff.core.view import View
from uqff.formats.assets import CONFIG
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.quant.codec import Codec, Family
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F32
from uqff.sources.misfits import warn_of_misfits
from uqff.sources.packed_experts import unpack_experts
from uqff.sources.stand_ins import make_stand_in
from uqff.targets.files import list_present_files
from uqff.targets.mistralrs import arranging, types
from uqff.targets.mistralrs.commands import list_commands
from uqff.targets.mistralrs.common import MistralRs
from uqff.targets.mistralrs.folder import plan_export, plan_weight_files
from uqff.targets.mistralrs.obstacles import find_export_obstacles
from uqff.targets.mistralrs.spares import add_spares
from uqff.targets.target import Arrangement, CardFacts, Layer, Obstacle, TypeChoice, Variant
from uqff.targets.types import COMMON_GGML_TYPES, choose_portable_dtype


class MistralRs1(MistralRs):
    card_facts = CardFacts(
        "UQFF",
        "mistral.rs",
        "mistralrs run -m . --from-uqff {file}",
        "mistralrs serve embedding -m . --from-uqff {file}",
    )
    budget_types = COMMON_GGML_TYPES

    @property
    def needs_layers(self) -> bool:
        return True

    def arrange(self, model: Model) -> Arrangement:
        if self.request.original is None:  # or what it lacks has been named already
            warn_of_misfits(model)
        arrangement = arranging.arrange_plain_model(add_spares(make_stand_in(model)))
        if self.request.keeps_types and self.request.dtype in (None, F32):
            return arranging.move_f32_layers_to_residual(arrangement)
        return arrangement

    def repack(self, stored: Model) -> Arrangement:
        model = make_stand_in(self._complete_export(stored), may_change_values=False)
        if self.request.fallback is not None:  # which can be applied to layers only
            model = unpack_experts(model)
        return arranging.arrange_export(add_spares(model))

    def find_nearest_type(
        self, arrangement: Arrangement, layer: Layer, codec: Codec, *, is_pinned: bool = False
    ) -> TypeChoice:
        loader = find_mistralrs_loader(arrangement.model.config)
        return types.find_nearest_type(loader, layer, codec, is_pinned=is_pinned)

    def explain_recoding(self, arrangement: Arrangement, layer: Layer) -> str | None:
        if cause := types.explain_unstorable(layer):
            return cause
        codec = layer.weight.codec
        loader = find_mistralrs_loader(arrangement.model.config)
        if self.request.fallback is None and types.runs_on_gpu_only(loader, layer, codec):
            return None
        return types.explain_layer_misfit(loader, layer, codec)

    def choose_dense_type(self, arrangement: Arrangement, weight: View) -> TypeChoice:
        # As a GGML layer, a 16-bit matrix runs whatever dtype mistral.rs computes in.
        if not weight.dtype.is_float:
            return TypeChoice(weight.codec)
        if self.request.dtype is not None:
            return TypeChoice(Dense(self.request.dtype, Family.GGML))
        codec = Dense(choose_portable_dtype(weight), Family.GGML)
        return TypeChoice(codec, "a dense layer is f32, f16 or bf16")

    def choose_bias_type(self, arrangement: Arrangement, bias: View, weight: View) -> TypeChoice:
        # mistral.rs does not cast a bias, and runs in F32 on a CPU unless it is told otherwise.
        if not bias.dtype.is_float:
            return TypeChoice(bias.codec)
        if self.request.dtype is not None:
            return TypeChoice(Dense(self.request.dtype))
        return TypeChoice(Dense(F32), "a bias must have the dtype that mistral.rs runs in")

    def plan_files(self, arrangement: Arrangement, variants: Sequence[Variant]) -> Outputs:
        return plan_export(self.request, arrangement.model, variants)

    def plan_weight_files(self, arrangement: Arrangement, variant: Variant) -> list[OutputFile]:
        return plan_weight_files(self.request, arrangement.model, variant)

    def find_obstacles(self, arrangement: Arrangement, variant: Variant) -> Iterable[Obstacle]:
        model = arrangement.model
        weights = {f"{key}.weight": layer.weight for key, layer in variant.layers.items()}
        file_names = {RESIDUAL, *model.assets(), *list_present_files(self.request.output)}
        if model.config is not None:
            file_names.add(CONFIG)
        export = replace(model, views={**variant.residual, **weights})
        return find_export_obstacles(export, variant.layers, file_names)

    def list_commands(self, arrangement: Arrangement, outputs: Outputs) -> tuple[str, ...]:
        return list_commands(arrangement.model, self.request.output, outputs.files[0].name)
