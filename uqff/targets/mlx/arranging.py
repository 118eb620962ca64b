"""Giving a plain model the tensors that mlx_lm loads, and finding the layers among them."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from uqff.architectures.blueprint import draw_blueprint_of
from uqff.architectures.classifier import Classifier
from uqff.architectures.experts import name_stack
from uqff.architectures.guessing import guess_place
from uqff.architectures.mlx_forms import MLX_FORMS, MlxForm, find_mlx_form
from uqff.architectures.parts import PROJECTION_ROLES
from uqff.architectures.registry import find_architecture, quote_architecture
from uqff.architectures.roles import ROUTED_EXPERTS, ROUTERS, Place, Role
from uqff.architectures.text_alone import extract_text_model
from uqff.architectures.tying import find_head_and_embedding, is_tied, set_tied
from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import UnsupportedError
from uqff.quant.codec import Importance
from uqff.quant.dtypes import F32
from uqff.sources.editing import apply_edits
from uqff.sources.misfits import warn_of_misfits
from uqff.targets.target import Arrangement, Layer

TEXT_MODEL_ALONE = "mlx_lm runs the text model alone, and so the output takes no images or sound"

_FUSED = ".experts.gate_up_proj"
_SWITCH_GROUP = re.compile(r"\.switch_mlp\.")


def arrange_plain_model(model: Model) -> Arrangement:
    """Arrange the text model, or refuse an architecture whose form in mlx_lm is not known.

    Experts keep the keys of a plain model, by which pins and importance matrices know them.
    """
    warn_of_misfits(model)
    text = extract_text_model(model, TEXT_MODEL_ALONE)
    form = find_mlx_form(text.config)
    if form is None or form.config is None:
        known = ", ".join(sorted(name for name, row in MLX_FORMS.items() if row.config))
        message = (
            f"MLX is not written for the architecture {quote_architecture(model.config or {})}, "
            f"only for {known}"
        )
        raise UnsupportedError("mlx-architecture", message, file=model.name)
    text = _match_tying(_drop_surplus(text), form)
    classifier = Classifier(text)
    edited = apply_edits(text, *form.to_mlx)
    residual, layers = dict(edited.views), {}
    for name, view in edited.views.items():
        key = _SWITCH_GROUP.sub(".experts.", name.removesuffix(".weight"))
        place = classifier.find_place(key) if name in text.views else guess_place(key)
        if _is_layer(name, view, place):
            layers[key] = Layer(residual.pop(name), None, place)
    return Arrangement(edited, layers, residual, usual_importances=_weigh_head(text, layers))


def name_in_mlx(key: str, form: MlxForm) -> str:
    """Return what mlx_lm calls a layer or a tensor of `arrange_plain_model`."""
    return form.prefix + key.replace(".experts.", form.experts)


def _is_layer(name: str, view: View, place: Place) -> bool:
    """A router stays dense, since a small error there picks other experts."""
    if not name.endswith(".weight") or not view.dtype.is_float or not view.size:
        return False
    if place.role in ROUTERS or place.role == Role.POSITION_TABLE:
        return False
    return len(view.shape) == (3 if place.role in ROUTED_EXPERTS else 2)


def _weigh_head(model: Model, layers: Mapping[str, Layer]) -> dict[str, Importance]:
    """Weigh the head's columns by the gains of the final norm, which scale its inputs.

    Here the head has no more bits than other layers, and so causes much of a small model's error.
    Half of the weight is spread evenly, since a tied embedding needs all its columns.
    """
    architecture = find_architecture(model.config)
    assert architecture is not None  # it has a form
    norm = model.views.get(f"{architecture.body}{architecture.final_norm}.weight")
    head, embedding = find_head_and_embedding(model.views, model.config)
    key = (head or embedding or "").removesuffix(".weight")
    if norm is None or key not in layers or norm.shape != layers[key].weight.shape[-1:]:
        return {}
    gains = norm.read_values(0, norm.size, F32).view("<f4").astype(np.float64)
    if not np.isfinite(gains).all():
        return {}
    squares = np.square(gains + architecture.norms_add_one)
    mean = math.fsum(squares) / norm.size  # This sum is the same on every machine.
    return {key: (1 + squares / mean).astype(np.float32)} if mean else {}


def _drop_surplus(model: Model) -> Model:
    """transformers passes over a tensor that the model has no place for, but mlx_lm stops."""
    blueprint = draw_blueprint_of(model)
    assert blueprint is not None  # the architecture has a form, so it is known
    wanted = set(map(name_stack, blueprint.list_shapes()))
    for group in [name.removesuffix(".gate_up_proj") for name in wanted if name.endswith(_FUSED)]:
        wanted |= {f"{group}.{stack}.weight" for stack in PROJECTION_ROLES}
    views = {name: view for name, view in model.views.items() if name in wanted}
    surplus = dict.fromkeys(model.views.keys() - wanted, "mlx_lm has no place for it")
    return replace(model, views=views, dropped={**model.dropped, **surplus})


def _match_tying(model: Model, form: MlxForm) -> Model:
    """Some classes of mlx_lm always have a head of their own, and some never."""
    config = dict(model.config or {})
    if form.is_tied in (None, is_tied(config)):
        return model
    if form.is_tied:
        message = "it has a head of its own, and mlx_lm always takes this architecture's embedding"
        raise UnsupportedError("mlx-architecture", message, file=model.name)
    _, embedding = find_head_and_embedding(model.views, config)
    if embedding is None:  # this has been warned of
        return model
    set_tied(config, False)
    model = replace(model, views={**model.views, "lm_head.weight": model.views[embedding]})
    change = (
        "copied the embedding to lm_head.weight, as mlx_lm cannot tie them in this architecture"
    )
    return replace(model, config=config).note_repair("tensors", change)
