"""The Hugging Face layout: what `from_pretrained` expects, whatever quirks the stored model has."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from uqff.core.arrange import Concat, rope_permuted
from uqff.core.model import Config, Model
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError, located, quoted
from uqff.models.architectures import architecture, head_counts, is_tied
from uqff.models.experts import unstack_experts

ROPE_LAYOUT = "_mistralrs_qk_rope_layout"
Views: TypeAlias = dict[str, View]

_QK = re.compile(r"(?!.*vision).*\.self_attn\.([qk])_proj\.(weight|bias)")


def _split_rope_halves(views: Views, config: Config) -> None:
    """The engine keeps a GGUF's order of Q and K rows when it exports one, and says so only in the config."""
    layout, known = config.pop(ROPE_LAYOUT, "half_split"), architecture(config)
    if layout not in ("adjacent", "half_split"):
        raise UnsupportedError("rope-layout", f"{ROPE_LAYOUT} is {quoted(layout)}, not adjacent or half_split")
    if layout == "half_split" or (known is not None and not known.honours_adjacent_rope):
        return
    heads = dict(zip("qk", head_counts(config), strict=True))
    for name, view in views.items():
        if match := _QK.fullmatch(name):
            if not view.size or not view.shape or view.shape[0] % (2 * heads[match[1]]):
                message = f"its shape {list(view.shape)} does not divide into {heads[match[1]]} heads of even size"
                raise InvalidError("rope-layout", message, file=view.file, tensor=name)
            views[name] = rope_permuted(view, heads[match[1]], to_adjacent=False)


def head_and_embedding(views: Views) -> tuple[str | None, str | None]:
    """The names of the output head's and the token embedding's weights, where there are such."""
    head, embedding = (
        min((name for name in views if f".{name}".endswith(f".{leaf}.weight")), key=len, default=None)
        for leaf in ("lm_head", "embed_tokens")
    )
    return head, embedding


def _drop_tied_head(views: Views, config: Config) -> None:
    """Before 1.2 a tied model had a quantized copy of its embedding for a head."""
    head, embedding = head_and_embedding(views)
    if head is not None and is_tied(config):
        views.setdefault(embedding or head.replace("lm_head", "model.embed_tokens"), views.pop(head))


def _mend_phi_norm(views: Views, config: Config) -> None:
    """The engine saves phi's final norm under a name that it cannot load."""
    for role in ("weight", "bias") if config.get("model_type") == "phi" else ():
        if f"model.norm.{role}" in views:
            views.setdefault(f"model.final_layernorm.{role}", views.pop(f"model.norm.{role}"))


def _fuse_glm4(views: Views, config: Config) -> None:
    """0.x holds the halves of GLM4's gate_up_proj as two records."""
    for name in [name for name in views if config.get("model_type") == "glm4" and ".mlp.gate_proj." in name]:
        gate, up = views[name], views.get(up_name := name.replace(".gate_proj.", ".up_proj."))
        if up is not None and gate.shape and up.shape == gate.shape:
            views[name.replace(".gate_proj.", ".gate_up_proj.")] = Concat([gate, up], (2 * up.shape[0], *up.shape[1:]))
            del views[name], views[up_name]


_UQFF_STEPS = (_split_rope_halves, _drop_tied_head, _mend_phi_norm, _fuse_glm4)


def _from_uqff(model: Model) -> Model:
    views, config = unstack_experts(model.views), dict(model.config or {})
    with located(model.folder.path("config.json")):
        for step in _UQFF_STEPS:
            step(views, config)
    return replace(model, views=views, config=None if model.config is None else config)


_LAYOUTS: dict[str, Callable[[Model], Model]] = {"uqff": _from_uqff}


def hf_layout(model: Model) -> Model:
    return _LAYOUTS[model.format](model) if model.format in _LAYOUTS else model
