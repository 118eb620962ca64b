"""`convert --to uqff-0`: any model as numbered records, for mistral.rs up to 0.8.3."""

import errno
from pathlib import Path

from uqff.core.arrange import take_half
from uqff.core.model import Model
from uqff.core.plan import Outputs
from uqff.core.recode import recode
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError
from uqff.formats.safetensors.writing import Entry, lay_out, sort_like_safetensors
from uqff.formats.uqff0_writing import plan_record_files
from uqff.formats.uqff1.folder import SUFFIX, parse_stem
from uqff.formats.uqff1.report import REPORT
from uqff.formats.uqff1.writing import RESIDUAL, LayerViews
from uqff.jobs import keeping
from uqff.jobs.convert import Conversion
from uqff.jobs.export import check_export_folder, present_names, side_files
from uqff.jobs.restoring import blueprint_of, whole_source
from uqff.models.architectures import is_tied, named
from uqff.models.blueprint import RecordOrder
from uqff.models.experts import separate_experts
from uqff.models.gguf.rope import fold_rope_tensors
from uqff.models.layout import head_and_embedding, set_tied, split_rope_halves, stepped
from uqff.models.policy import Arrangement, portable_dense
from uqff.quant.afq import Afq
from uqff.quant.codec import Family
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F16, DType


def _order(model: Model) -> RecordOrder:
    plan = blueprint_of(model, model.views)
    if plan is None or not plan.record_orders:
        name = named(model.config or {})
        cause = f"the layer order of {name} is unknown" if model.config else "it has no config.json"
        raise UnsupportedError(
            "records-named",
            f"{cause}, so records cannot be numbered; use --to uqff",
            file=model.name,
        )
    own = (
        order
        for order in plan.record_orders
        if model.has_records and dict(order).keys() == model.layers
    )
    return next(own, plan.record_orders[0])


def as_records(model: Model) -> Arrangement:
    """Divide a model into records, in their order, and a residual. No weight changes its type."""
    model = stepped(
        model, split_rope_halves, fold_rope_tensors
    )  # old engines know neither trace of a GGUF
    order, config = _order(model), keeping.export_config(model) or {}
    views = dict(model.views) if model.has_records else separate_experts(model.views)
    head, embedding = head_and_embedding(views)
    set_tied(config, head is None or is_tied(config))
    if embedding is None and head is not None and is_tied(config):
        views[head.replace("lm_head", "model.embed_tokens")] = views[head]
    layers, fused = {}, set()
    for key, shape in order:
        name, (parent, _, leaf) = f"{key}.weight", key.rpartition(".")
        weight, whole = views.pop(name, None), views.get(f"{parent}.gate_up_proj.weight")
        if weight is None and leaf == "lm_head" and embedding is not None:
            weight = views[embedding]
        if (
            weight is None
            and leaf in ("gate_proj", "up_proj")
            and whole
            and whole.shape == (2 * shape[0], shape[1])
        ):
            weight = take_half(whole, int(leaf == "up_proj"))
            fused.add(f"{parent}.gate_up_proj.weight")
        if weight is None or weight.shape != shape:
            found = "it is missing" if weight is None else f"its shape is {list(weight.shape)}"
            message = f"{found}, and config.json calls for a record of {list(shape)}"
            raise InvalidError("records-match-config", message, file=model.name, tensor=name)
        layers[key] = LayerViews(weight, views.pop(f"{key}.bias", None))
    return Arrangement(
        layers, {name: view for name, view in views.items() if name not in fused}, {}, config
    )


def with_usual_bias(weight: View, bias: View | None, run_dtype: DType | None = None) -> LayerViews:
    """Give a bias the dtype that the old engine computes the layer in, as it does not cast one on loading."""
    dtype = weight.codec.scale_dtype if isinstance(weight.codec, Afq) else weight.dtype
    if weight.codec.family in (Family.FP8, Family.MXFP4):
        dtype = run_dtype or F16  # its default on a CPU
    return LayerViews(weight, bias and recode(bias, Dense(dtype)))


def plan_records(
    output: Path, model: Model, arranged: Arrangement, max_shard_size: int | None
) -> Outputs:
    check_export_folder(output)
    records = list(arranged.layers.values())
    stem = keeping.set_name(model, (record.weight for record in records))
    present = [name for name in present_names(output) if name.endswith(SUFFIX) or name == REPORT]
    if other := next(
        (name for name in present if name == REPORT or parse_stem(name) != stem), None
    ):
        message = "it belongs to another export, whose residual would be replaced; write to a folder of its own"
        raise FileExistsError(errno.EEXIST, message, str(output / other))
    shards = plan_record_files(
        stem, records, model.version if model.has_records else None, max_shard_size
    )
    residual = lay_out(
        RESIDUAL, sort_like_safetensors(Entry.of_view(*pair) for pair in arranged.residual.items())
    )
    stale = sorted(set(present) - {shard.name for shard in shards})
    return Outputs([*shards, residual, *side_files(arranged.config, model.assets())], stale)


def _record(work: Conversion, key: str, weight: View, bias: View | None) -> LayerViews:
    name, dtype = f"{key}.weight", work.recipe.dtype
    if cause := keeping.obstacle(weight):
        weight = keeping.fall_back(work, name, weight, cause)
    elif work.model.has_records and dtype is None:
        return LayerViews(weight, bias)
    if weight.is_dense:
        codec = Dense(dtype or portable_dense(weight).dtype)
        weight = (
            recode(weight, codec)
            if dtype
            else keeping.changed(work, name, weight, codec, "the engine needs it")
        )
    return with_usual_bias(weight, bias, dtype)


def plan(work: Conversion) -> Outputs:
    keeping.check_options(work)
    model = whole_source(work)
    arranged = as_records(model)
    layers = {key: _record(work, key, *layer) for key, layer in arranged.layers.items()}
    residual = {
        name: keeping.residual_tensor(work, name, view) for name, view in arranged.residual.items()
    }
    arranged = Arrangement(layers, residual, {}, arranged.config)
    return plan_records(work.recipe.output, model, arranged, work.recipe.max_shard_size)
