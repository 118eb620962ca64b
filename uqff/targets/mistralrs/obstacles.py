"""What keeps mistral.rs from running an export on a CPU with its default options.

A job asks this of the export that it is about to write, and `verify` of one that it has opened.
"""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping

from uqff.architectures.blueprint import draw_blueprint_of, is_headless_class
from uqff.architectures.description import MistralRsLoader
from uqff.architectures.experts import is_single_expert
from uqff.architectures.naming import find_published_names
from uqff.architectures.registry import (
    find_architecture,
    find_architecture_of_class,
    find_mistralrs_loader,
    get_class_name,
    get_text_config,
    quote_architecture,
)
from uqff.architectures.roles import Role
from uqff.architectures.tying import TIE_KEY, explain_other_head, find_head_and_embedding
from uqff.core.model import Config, Model
from uqff.errors import InvalidError, quote
from uqff.formats.assets import CONFIG
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.quant.codec import Family
from uqff.quant.dtypes import F32
from uqff.quant.hqq import Hqq
from uqff.sources.packed_experts import has_packed_experts
from uqff.sources.stand_ins import find_stand_in
from uqff.targets.mistralrs.arranging import is_misplaced
from uqff.targets.mistralrs.config import explain_misreadings
from uqff.targets.mistralrs.spares import find_absent_spares
from uqff.targets.mistralrs.types import UNLOADABLE, WRONG_ON_CPU, explain_layer_misfit
from uqff.targets.target import Layer, Obstacle, group_obstacles

_REENCODE = "uqff convert --to uqff --fallback q4k re-encodes such layers"
_DISPLACING = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json|consolidated\.safetensors"
    r"|pytorch_model-.*"
)


def list_displacing_files(names: Iterable[str]) -> list[str]:
    """Return the files that mistral.rs would load instead of a residual that lies beside them."""
    return list(filter(_DISPLACING.fullmatch, names))


def find_record_obstacles(layers: Mapping[str, Layer]) -> Iterator[Obstacle]:
    """List the obstacles in a UQFF 0.x export."""
    cause = "mistral.rs 0.8.4 and later refuse UQFF 0.x; uqff convert --to uqff upgrades it"
    yield Obstacle(cause, is_intended=True)
    yield from group_obstacles(
        (f"{key}.weight", cause)
        for key in sorted(layers)
        for cause in _explain_unloadable(layers[key])
    )


def find_export_obstacles(
    model: Model, layers: Mapping[str, Layer], file_names: Collection[str] | None
) -> Iterator[Obstacle]:
    """List the obstacles in a UQFF 1.x export.

    Args:
        model: Its config, and the names of all its tensors.
        layers: What its shards hold.
        file_names: The files in its folder, or None for a shard that was given without one.
    """
    loader = find_mistralrs_loader(model.config)
    yield from group_obstacles(
        (f"{key}.weight", cause)
        for key in sorted(layers)
        for cause in _explain_layer(loader, key, layers[key])
    )
    yield from group_obstacles(_explain_unfound(model, layers))
    if absent := find_absent_spares(model):
        cause = f"mistral.rs will not load it without {quote(min(absent))}, which it never uses"
        yield Obstacle(f"{cause}; uqff convert --to uqff adds such tensors")
    if has_packed_experts(model.views):
        yield Obstacle(f"{WRONG_ON_CPU}; {_REENCODE}")
    if file_names is not None:
        yield from map(Obstacle, _explain_folder(file_names))
    if model.config is not None:
        yield from map(Obstacle, _explain_config(model, model.config))


def _explain_unfound(model: Model, layers: Mapping[str, Layer]) -> Iterator[tuple[str, str]]:
    """Name the tensors that the export holds where mistral.rs does not look for them."""
    for name in sorted(find_published_names(model.views, model.config)):
        cause = "mistral.rs knows it only by its published name, and will not load the export"
        yield name, f"{cause}; uqff convert --to uqff renames it"
    for key in sorted(layers):
        if is_misplaced(model.config, key, layers[key].place):
            cause = f"mistral.rs looks for it in {RESIDUAL} only, and will not load the export"
            yield f"{key}.weight", f"{cause}; uqff convert --to uqff moves it"


def _explain_unloadable(layer: Layer) -> Iterator[str]:
    if layer.weight.codec.name in UNLOADABLE:
        yield f"mistral.rs cannot load {layer.weight.codec.name}; q8_0 is as close and loads"


def _explain_layer(loader: MistralRsLoader, key: str, layer: Layer) -> Iterator[str]:
    weight, bias, codec = layer.weight, layer.bias, layer.weight.codec
    yield from _explain_unloadable(layer)
    if isinstance(codec, Hqq) and (codec.axis or codec.bits == 3):
        yield "mistral.rs decodes HQQ only along axis 0, and with 3 bits only on CUDA"
    if len(weight.shape) not in (2, 3) or not weight.size:
        yield "mistral.rs takes only matrices and stacks of them from a shard, and no empty ones"
    if misfit := explain_layer_misfit(loader, layer, codec):
        if codec.family == Family.AFQ:
            misfit += ", only on Metal"
        yield f"{misfit}; {_REENCODE}"
    if is_single_expert(key):
        yield (
            "mistral.rs runs experts from a shard only as stacks; "
            "uqff convert --to uqff stacks them"
        )
    if codec.family == Family.UNQUANT and weight.dtype != F32:
        yield (
            f"mistral.rs runs this unquantized layer only with the dtype {codec.name}, "
            "and a CPU's default is f32"
        )
    if bias is not None and bias.dtype != F32 and codec.family != Family.HQQ:
        yield (
            f"mistral.rs does not cast its {bias.dtype.name} bias, and a CPU runs in f32 by default"
        )


def _explain_folder(file_names: Collection[str]) -> Iterator[str]:
    # Beside a config, a missing residual is an error that opening reports.
    needed = ["tokenizer.json"] if CONFIG in file_names else [CONFIG, RESIDUAL, "tokenizer.json"]
    if "tekken.json" in file_names:  # Mistral's own tokenizer, which mistral.rs reads in its place
        needed.remove("tokenizer.json")
    if absent := [name for name in needed if name not in file_names]:
        yield (
            f"the export has no {' and no '.join(absent)}; "
            f"mistral.rs needs tokenizer.json, {CONFIG} and {RESIDUAL} beside the shards"
        )


def explain_missing_loader(config: Config) -> str | None:
    """Say that mistral.rs has no loader for a config, unless it has one or may have one."""
    architecture, name = find_architecture(config), quote_architecture(config)
    if architecture is None:
        namesake = find_architecture_of_class(config)
        if namesake is not None and namesake.own_config is not None:
            return (
                f"mistral.rs has no loader for a {name} in transformers' form; "
                f"start from the weights that go with {namesake.own_config}"
            )
        if namesake is not None and namesake.mistralrs is not None:
            return None
        return f"the architecture {name} is unknown, and mistral.rs 0.9.5 has no loader for it"
    if architecture.mistralrs is None:
        return f"mistral.rs has no loader for the architecture {name}"
    if is_headless_class(config) and architecture.mistralrs.embedding_class is None:
        return f"mistral.rs has no loader for a {name} without a head, as in an embedding model"
    return None


def _explain_config(model: Model, config: Config) -> Iterator[str]:
    architecture, name = find_architecture(config), quote_architecture(config)
    if stand_in := find_stand_in(config):
        job = "quantize, given the original," if stand_in.changes_values else "convert --to uqff"
        yield f"{stand_in.cause}; uqff {job} writes it {stand_in.change}"
        return
    if cause := explain_missing_loader(config) or explain_other_head(config):
        yield cause
        return
    if architecture is None or architecture.mistralrs is None:
        yield (
            f"the architecture {name} is unknown, so mistral.rs, which goes by its class "
            f"{quote(get_class_name(config))}, may not run it rightly; "
            "the generic rule for it makes a layer of every matrix but the routers"
        )
        return

    loader, text_model = architecture.mistralrs, architecture.text_model
    if loader.text_models and text_model is not None and text_model.name not in loader.text_models:
        yield (
            f"mistral.rs takes the text model of a {name} for {' or '.join(loader.text_models)}, "
            f"so it will refuse this {text_model.name} or give other results than transformers"
        )
    if loader.deviation is not None:
        yield f"in any {name} mistral.rs {loader.deviation}, so it will give other results"
    yield from explain_misreadings(config, loader.config)
    head, embedding = find_head_and_embedding(model.views, config)
    is_tying_stated = TIE_KEY in config or TIE_KEY in get_text_config(config)
    relies_on_default = architecture.is_tied_by_default and not is_tying_stated
    if relies_on_default and not loader.assumes_tied and embedding and not head:
        yield f'mistral.rs will look for lm_head unless {CONFIG} says "{TIE_KEY}": true'
    if loader.needs_recurrent_block and _lacks_recurrent_block(model):
        yield f"mistral.rs fails at the first token on a {name} whose blocks are all attention"


def _lacks_recurrent_block(model: Model) -> bool:
    with contextlib.suppress(InvalidError):  # other checks report a config that makes no sense
        blueprint = draw_blueprint_of(model)
        if blueprint is not None:
            return all(place.role != Role.RECURRENT for place in blueprint.list_places().values())
    return False
