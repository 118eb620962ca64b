"""The target that writes a folder for mlx_lm, with its layers in AFQ."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from uqff.architectures.mlx_forms import MlxForm, find_mlx_form
from uqff.architectures.settings import QUANTIZATION_KEY
from uqff.core.model import Config, Model
from uqff.core.plan import Outputs, PartOf
from uqff.core.shifted import Shifted
from uqff.core.view import View
from uqff.errors import ArgumentError, UnsupportedError, collect_faults
from uqff.formats.safetensors.writing import Entry
from uqff.quant import afq
from uqff.quant.codec import Codec
from uqff.quant.decoded_only import Afq5
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, F16, F32, DType
from uqff.sources.methods import MLX_KEY, is_mlx
from uqff.sources.mlx import LEAVES
from uqff.sources.side_files import SideFiles, make_json_strict
from uqff.targets.checkpoint_folder import check_holds_no_export, plan_checkpoint
from uqff.targets.files import list_present_files
from uqff.targets.mlx.arranging import TEXT_MODEL_ALONE, arrange_plain_model, name_in_mlx
from uqff.targets.mlx.config import repair_config
from uqff.targets.mlx.obstacles import find_mlx_obstacles
from uqff.targets.target import Arrangement, Layer, Obstacle, Target, TypeChoice, Variant
from uqff.targets.transformers import describe_dense_model
from uqff.targets.types import check_portable_dtype, choose_portable_dtype, list_quantized_types

_TYPES = tuple(f"afq{bits}" for bits in afq.BITS)
_DTYPES = {dtype.array_name: dtype for dtype in (BF16, F16, F32)}


@dataclass(frozen=True, slots=True)
class MlxArrangement(Arrangement):
    dtype: DType | None  # of new scales and dense weights, or None if every tensor is copied
    form: MlxForm | None  # likewise

    def name(self, key: str) -> str:
        """Return what mlx_lm calls a layer or a tensor."""
        return key if self.form is None else name_in_mlx(key, self.form)


class Mlx(Target[MlxArrangement]):
    promotes_embedding = False  # so that a type has the size that it has from mlx_lm.convert
    budget_types = _TYPES

    def check_request(self) -> None:
        request = self.request
        if request.file is not None or request.output.suffix.lower() == ".uqff":
            raise ArgumentError(f"mlx_lm loads a folder; name a folder, not {request.output.name}")
        if request.mixes:
            raise ArgumentError(f"a mix has GGUF's types; for MLX choose from {', '.join(_TYPES)}")
        if request.variant_count > 1:
            raise ArgumentError("a folder for mlx_lm holds one model; write each to its own")
        if request.name is not None:
            raise ArgumentError(
                "--name (name=) is for UQFF and GGUF; mlx_lm's files have set names"
            )
        for codec in filter(None, (*request.types, request.fallback)):
            _check_type(codec)
        check_portable_dtype(request.dtype, "mlx_lm runs")
        check_holds_no_export(request)

    def arrange(self, model: Model) -> MlxArrangement:
        plain, dtype = arrange_plain_model(model), self.request.dtype or _choose_dtype(model)
        config = describe_dense_model(plain.model.config or {}, dtype)
        return MlxArrangement(
            replace(plain.model, config=config),
            plain.layers,
            plain.residual,
            dtype,
            find_mlx_form(config),
            usual_importances=plain.usual_importances,
        )

    def can_repack(self, stored: Model) -> bool:
        request = self.request
        changes = (request.dtype, request.fallback, request.original)
        return is_mlx(stored) and request.keeps_types and not any(changes)

    def repack(self, stored: Model) -> MlxArrangement:
        return MlxArrangement(stored, {}, stored.views, None, None)

    def repair(self, model: Model) -> Model:
        files = SideFiles(repair_config(model))
        make_json_strict(files)
        return files.finish()

    def find_nearest_type(
        self, arrangement: MlxArrangement, layer: Layer, codec: Codec, *, is_pinned: bool = False
    ) -> TypeChoice:
        _check_type(codec)
        dtype, own = arrangement.dtype or BF16, layer.weight.codec
        if isinstance(codec, Dense):
            return TypeChoice(Dense(codec.dtype))
        if own.name == codec.name:  # its blocks are as good as any that could be made from them
            return TypeChoice(own)
        for group_size in (codec.block_size, min(afq.GROUP_SIZES)):
            fitted = codec.with_groups(group_size, dtype)
            misfit = fitted.find_misfit(layer.weight.shape)
            if misfit is None:
                return TypeChoice(fitted)
        return TypeChoice(Dense(dtype), misfit)

    def explain_recoding(self, arrangement: MlxArrangement, layer: Layer) -> str | None:
        types = list_quantized_types(layer.weight)
        if not types or isinstance(layer.weight.codec, afq.Afq | Afq5):
            return None
        cause = f"{' and '.join(types)} must be decoded to be stacked or reordered"
        if foreign := [name for name in types if not name.startswith("afq")]:
            cause = f"MLX has no type {foreign[0]}"
        if self.request.fallback is None:  # The usual refusal advises q8_0, which MLX lacks.
            message = (
                f"{cause}; --fallback afq8 (fallback=) re-encodes such layers, "
                "and --fallback f32 keeps their values"
            )
            file, tensor = arrangement.model.name, layer.weight.name
            raise UnsupportedError("type-kept", message, file=file, tensor=tensor)
        return cause

    def choose_dense_type(self, arrangement: MlxArrangement, weight: View) -> TypeChoice:
        if self.request.dtype is not None:
            return TypeChoice(Dense(self.request.dtype))
        return TypeChoice(Dense(choose_portable_dtype(weight)), "mlx_lm runs f32, f16 and bf16")

    def choose_residual_type(self, arrangement: MlxArrangement, view: View) -> TypeChoice:
        """One wider weight would make mlx_lm compute all that follows it in that dtype."""
        if arrangement.dtype is None or not view.dtype.is_float:
            return TypeChoice(view.codec)
        if list_quantized_types(view):
            return TypeChoice(Dense(arrangement.dtype), "it is written as a plain tensor")
        if isinstance(view, Shifted):  # a norm with its 1 added, which is F32 only as a sum
            return TypeChoice(Dense(arrangement.dtype))
        # Others, such as a router's correction, are kept in F32 on purpose.
        is_weight = (view.name or "").endswith((".weight", ".bias"))
        is_cast = self.request.dtype is not None or (is_weight and not self.request.keeps_types)
        return TypeChoice(Dense(arrangement.dtype if is_cast else choose_portable_dtype(view)))

    def plan_files(self, arrangement: MlxArrangement, variants: Sequence[Variant]) -> Outputs:
        (variant,) = variants
        weights = {arrangement.name(key): layer.weight for key, layer in variant.layers.items()}
        residual = {arrangement.name(name): view for name, view in variant.residual.items()}
        tensors = {name: [Entry.of_view(name, view)] for name, view in residual.items()}
        tensors |= {f"{key}.weight": _list_entries(key, view) for key, view in weights.items()}
        model = arrangement.model
        if settings := _describe_quantization(weights):
            config = (model.config or {}) | {MLX_KEY: settings, QUANTIZATION_KEY: settings}
            model = replace(model, config=config)
        request = self.request._replace(keys=(*self.request.keys, ("format", "mlx")))
        return plan_checkpoint(request, model, tensors, "mlx")

    def find_obstacles(self, arrangement: MlxArrangement, variant: Variant) -> Iterable[Obstacle]:
        model = arrangement.model
        if TEXT_MODEL_ALONE in model.dropped.values():
            yield Obstacle(TEXT_MODEL_ALONE, is_intended=True)
        with collect_faults():  # Planning the files has told of them.
            outputs = self.plan_files(arrangement, [variant])
        names = set(list_present_files(self.request.output)) - set(outputs.stale)
        names |= {file.name for file in outputs.files}
        yield from find_mlx_obstacles(model.config, [f.name for f in outputs.variants[0]], names)

    def list_commands(self, arrangement: MlxArrangement, outputs: Outputs) -> tuple[str, ...]:
        folder = str(self.request.output)
        return (shlex.join(["mlx_lm.generate", "--model", folder, "--prompt", "Once upon a time"]),)


def _check_type(codec: Codec) -> None:
    if not isinstance(codec, afq.Afq | Dense):
        raise ArgumentError(f"MLX has no type {codec.name}; choose from {', '.join(_TYPES)}")


def _choose_dtype(model: Model) -> DType:
    """Return what the model is to compute in. As for mlx_lm.convert, that is the config's dtype."""
    config = model.config or {}
    stated = _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))
    sizes: Counter[DType] = Counter()
    for view in model.views.values():
        if view.dtype in _DTYPES.values() and not list_quantized_types(view):
            sizes[view.dtype] += view.size
    return stated or max(sizes, key=sizes.__getitem__, default=BF16)


def _list_entries(key: str, weight: View) -> list[Entry]:
    if weight.is_dense:
        return [Entry.of_view(f"{key}.weight", weight)]
    return [
        Entry(f"{key}.{LEAVES[name]}", part.dtype, part.shape, [PartOf(weight, name)])
        for name, part in weight.parts.items()
    ]


def _describe_quantization(weights: Mapping[str, View]) -> Config:
    """Return the commonest settings, followed by those of each layer that has others."""
    by_key = {
        key: (view.codec.group_size, view.codec.bits)
        for key, view in weights.items()
        if isinstance(view.codec, afq.Afq | Afq5)
    }
    if not by_key:
        return {}

    def describe(group_size: int, bits: int) -> Config:
        return {"group_size": group_size, "bits": bits, "mode": "affine"}

    [(usual, _)] = Counter(sorted(by_key.values())).most_common(1)
    others = {key: describe(*own) for key, own in sorted(by_key.items()) if own != usual}
    return describe(*usual) | others
