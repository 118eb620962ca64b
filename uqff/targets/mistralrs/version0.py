"""The target that writes the numbered records of UQFF 0.x, for mistral.rs up to 0.8.3."""

import errno
from collections.abc import Iterable, Sequence
from dataclasses import replace

from uqff.architectures.blueprint import draw_blueprint_of
from uqff.architectures.classifier import Classifier
from uqff.architectures.experts import restack_experts
from uqff.architectures.record_order import RecordOrder, list_record_orders
from uqff.architectures.registry import find_mistralrs_loader, quote_architecture
from uqff.architectures.roles import Role
from uqff.architectures.tying import find_head_and_embedding, is_tied, name_tied_embedding, set_tied
from uqff.core.arrange import take_half
from uqff.core.model import Model
from uqff.core.plan import Outputs
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.formats.uqff0_writing import plan_record_files
from uqff.formats.uqff1.folder import SUFFIX, parse_stem
from uqff.formats.uqff1.report import REPORT
from uqff.formats.uqff1.writing import RESIDUAL, LayerViews
from uqff.quant.afq import Afq
from uqff.quant.codec import Codec, Family, Shape
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F16
from uqff.sources.packed_experts import pack_experts
from uqff.sources.uqff_export import undo_gguf_traces
from uqff.targets.files import list_present_files, make_earlier_types_metadata, plan_side_files
from uqff.targets.mistralrs import types
from uqff.targets.mistralrs.common import MistralRs, name_shard_set
from uqff.targets.mistralrs.obstacles import find_record_obstacles
from uqff.targets.replacing import find_stale_side_files
from uqff.targets.target import Arrangement, Layer, Obstacle, TypeChoice, Variant
from uqff.targets.types import choose_portable_dtype


class MistralRs0(MistralRs):
    def arrange(self, model: Model) -> Arrangement:
        return _arrange_records(model)

    def repack(self, stored: Model) -> Arrangement:
        return _arrange_records(self._complete_export(stored))

    def find_nearest_type(
        self, arrangement: Arrangement, layer: Layer, codec: Codec, *, is_pinned: bool = False
    ) -> TypeChoice:
        loader = find_mistralrs_loader(arrangement.model.config)
        codec, reason = types.find_nearest_type(loader, layer, codec, is_pinned=is_pinned)
        if isinstance(codec, Dense):  # old releases wrote a dense layer as Unquant, not as GGML
            codec = Dense(self.request.dtype or codec.dtype)
        return TypeChoice(codec, reason)

    def explain_recoding(self, arrangement: Arrangement, layer: Layer) -> str | None:
        return types.explain_unstorable(layer)

    def choose_dense_type(self, arrangement: Arrangement, weight: View) -> TypeChoice:
        if self.request.dtype is not None:
            return TypeChoice(Dense(self.request.dtype))
        if arrangement.model.has_records:
            return TypeChoice(weight.codec)
        return TypeChoice(Dense(choose_portable_dtype(weight)), "mistral.rs needs it")

    def choose_bias_type(self, arrangement: Arrangement, bias: View, weight: View) -> TypeChoice:
        """Old releases do not cast a bias, so it needs the dtype that its layer is computed in."""
        is_copied = all(origin.codec == weight.codec for origin in weight.origins())
        if arrangement.model.has_records and self.request.dtype is None and is_copied:
            return TypeChoice(bias.codec)
        if weight.codec.family in (Family.FP8, Family.MXFP4):
            return TypeChoice(Dense(self.request.dtype or F16))  # their default on a CPU
        if isinstance(weight.codec, Afq):
            return TypeChoice(Dense(weight.codec.scale_dtype))
        return TypeChoice(Dense(weight.dtype))

    def plan_files(self, arrangement: Arrangement, variants: Sequence[Variant]) -> Outputs:
        output, model = self.request.output, arrangement.model
        (variant,) = variants
        stem = name_shard_set(self.request, model, variant)
        present = [
            name for name in list_present_files(output) if name.endswith(SUFFIX) or name == REPORT
        ]
        for name in present:
            if name == REPORT or parse_stem(name) != stem:
                message = (
                    "it belongs to another export, whose residual would be replaced; "
                    "write to a folder of its own"
                )
                raise FileExistsError(errno.EEXIST, message, str(output / name))

        records = [LayerViews(layer.weight, layer.bias) for layer in variant.layers.values()]
        version = model.version if model.has_records else None
        shards = plan_record_files(stem, records, version, self.request.max_shard_size)
        entries = (Entry.of_view(name, view) for name, view in variant.residual.items())
        metadata = make_earlier_types_metadata(variant) or None
        residual = lay_out(RESIDUAL, sort_like_safetensors(entries), metadata)
        stale = sorted(set(present) - {shard.name for shard in shards})
        stale += find_stale_side_files(self.request, model, present)
        return Outputs([*shards, residual, *plan_side_files(model)], stale)

    def find_obstacles(self, arrangement: Arrangement, variant: Variant) -> Iterable[Obstacle]:
        return find_record_obstacles(variant.layers)


def _choose_order(model: Model) -> RecordOrder:
    """Return the order that a 0.x source has, or for any other the most usual one."""
    orders = list_record_orders(draw_blueprint_of(model))
    if not orders:
        cause = "it has no config.json"
        if model.config:
            cause = f"the layer order of {quote_architecture(model.config)} is unknown"
        message = f"{cause}, so records cannot be numbered; use --to uqff"
        raise UnsupportedError("records-named", message, file=model.name)
    for order in orders if model.has_records else ():
        if dict(order).keys() == model.layers:
            return order
    return orders[0]


def _arrange_records(model: Model) -> Arrangement:
    """Divide a model into records, in their order, and a residual."""
    model = undo_gguf_traces(model)  # old releases know nothing of those
    order, config = _choose_order(model), dict(model.config or {})
    views = dict(model.views) if model.has_records else restack_experts(model.views, config)

    # A tied model has both an embedding in the residual and a record for its head.
    head, embedding = find_head_and_embedding(views, config)
    set_tied(config, head is None or is_tied(config))
    if embedding is None and head is not None and is_tied(config):
        views[name_tied_embedding(head, config)] = views[head]

    classifier, layers, used = Classifier(model), {}, set()
    for key, shape in order:
        place = classifier.find_place(key)
        name, weight = f"{key}.weight", views.get(f"{key}.weight")
        if weight is None and place.role == Role.HEAD and embedding is not None:
            weight = views[embedding]
        elif weight is None and place.role in (Role.GATE, Role.UP):
            name = f"{key.rpartition('.')[0]}.gate_up_proj.weight"
            weight = _take_fused_half(views.get(name), place.role, shape)
        if weight is None or weight.shape != shape:
            found = "it is missing" if weight is None else f"its shape is {list(weight.shape)}"
            message = f"{found}, and config.json calls for a record of {list(shape)}"
            tensor = f"{key}.weight"
            raise InvalidError("records-match-config", message, file=model.name, tensor=tensor)
        layers[key] = Layer(weight, views.get(f"{key}.bias"), place)
        used |= {name, f"{key}.bias"}
    residual = pack_experts({name: view for name, view in views.items() if name not in used})
    return Arrangement(replace(model, config=config), layers, residual)


def _take_fused_half(fused: View | None, role: Role, shape: Shape) -> View | None:
    if fused is None or fused.shape != (2 * shape[0], shape[1]):
        return None
    return take_half(fused, 0 if role == Role.GATE else 1)
