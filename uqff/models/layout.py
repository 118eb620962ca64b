"""The Hugging Face layout: what `from_pretrained` expects, whatever quirks the stored model has."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from uqff.core.arrange import Concat, Transposed, permute_rope
from uqff.core.model import Assets, Config, Model
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError, locate_errors, quote
from uqff.formats.jsontext import format_json, parse_object
from uqff.models.architectures import architecture, head_counts, is_tied, sizes
from uqff.models.experts import unstack_experts
from uqff.models.gguf.layout import from_gguf
from uqff.models.gguf.rope import fold_rope_tensors

ROPE_LAYOUT = "_mistralrs_qk_rope_layout"
UNTIED = "_uqff_untied"  # our key: the model is tied, and `tie_word_embeddings` is false only for the engine's sake
Views: TypeAlias = dict[str, View]

_QK = re.compile(r"(?!.*vision).*\.self_attn\.([qk])_proj\.(weight|bias)")
_TOKENIZER_CONFIG = "tokenizer_config.json"
_PROJECTOR = "multi_modal_projector.mm_input_projection_weight"


def split_rope_halves(views: Views, config: Config) -> None:
    """The engine keeps a GGUF's order of Q and K rows when it exports one, and says so only in the config."""
    layout, known = config.pop(ROPE_LAYOUT, "half_split"), architecture(config)
    if layout not in ("adjacent", "half_split"):
        raise UnsupportedError(
            "rope-layout", f"{ROPE_LAYOUT} is {quote(layout)}, not adjacent or half_split"
        )
    if layout == "half_split" or (known is not None and not known.honours_adjacent_rope):
        return
    heads = dict(zip("qk", head_counts(config), strict=True))
    for name, view in views.items():
        if match := _QK.fullmatch(name):
            if not view.size or not view.shape or view.shape[0] % (2 * heads[match[1]]):
                message = f"its shape {list(view.shape)} does not divide into {heads[match[1]]} heads of even size"
                raise InvalidError("rope-layout", message, file=view.file, tensor=name)
            views[name] = permute_rope(view, heads[match[1]], to_adjacent=False)


def head_and_embedding(views: Views) -> tuple[str | None, str | None]:
    """The names of the output head's and the token embedding's weights, where there are such."""
    head, embedding = (
        min(
            (name for name in views if f".{name}".endswith(f".{leaf}.weight")),
            key=len,
            default=None,
        )
        for leaf in ("lm_head", "embed_tokens")
    )
    return head, embedding


def set_tied(config: Config, tied: bool) -> None:
    config["tie_word_embeddings"] = tied
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | {"tie_word_embeddings": tied}


def _retie(views: Views, config: Config) -> None:
    if config.pop(UNTIED, None) is True:
        set_tied(config, True)


def _drop_tied_head(views: Views, config: Config) -> None:
    """Before 1.2 a tied model had a quantized copy of its embedding for a head."""
    head, embedding = head_and_embedding(views)
    if head is not None and is_tied(config):
        views.setdefault(
            embedding or head.replace("lm_head", "model.embed_tokens"), views.pop(head)
        )


def _mend_phi_norm(views: Views, config: Config) -> None:
    """The engine saves phi's final norm under a name that it cannot load."""
    for role in ("weight", "bias") if config.get("model_type") == "phi" else ():
        if f"model.norm.{role}" in views:
            views.setdefault(f"model.final_layernorm.{role}", views.pop(f"model.norm.{role}"))


def _mend_gemma3_projector(views: Views, config: Config) -> None:
    """From 0.7.0 on the engine gave it a suffix, and that release also transposed it."""
    view = views.get(f"{_PROJECTOR}.weight")
    if view is not None and len(view.shape) == 2 and config.get("model_type") == "gemma3":
        hidden = sizes(config).hidden
        if view.shape.count(hidden) == 1:  # a square one cannot be told from its transpose
            del views[f"{_PROJECTOR}.weight"]
            views.setdefault(_PROJECTOR, view if view.shape[1] == hidden else Transposed(view))


def _name_activation(views: Views, config: Config) -> None:
    """The engine takes only one of Gemma's two keys for its activation, and transformers takes no null for this one."""
    if config.get("model_type") == "gemma" and config.get("hidden_act", "") is None:
        config["hidden_act"] = config.pop("hidden_activation", None) or "gelu_pytorch_tanh"


def _no_padding(views: Views, config: Config) -> None:
    """The engine's export of a GGUF names no ids, and transformers would assume one that the vocabulary may lack."""
    if ROPE_LAYOUT in config:
        config.setdefault("pad_token_id", None)


def fuse_glm4(views: Views, config: Config) -> None:
    """0.x holds the halves of GLM4's gate_up_proj as two records."""
    for name in [
        name for name in views if config.get("model_type") == "glm4" and ".mlp.gate_proj." in name
    ]:
        gate, up = views[name], views.get(up_name := name.replace(".gate_proj.", ".up_proj."))
        if up is not None and gate.shape and up.shape == gate.shape:
            views[name.replace(".gate_proj.", ".gate_up_proj.")] = Concat(
                [gate, up], (2 * up.shape[0], *up.shape[1:])
            )
            del views[name], views[up_name]


def stepped(model: Model, *steps: Callable[[Views, Config], None]) -> Model:
    """Apply steps that change the tensors and the config in place, to copies of both."""
    views, config = dict(model.views), dict(model.config or {})
    with locate_errors(model.folder.path("config.json")):
        for step in steps:
            step(views, config)
    return replace(model, views=views, config=None if model.config is None else config)


def mended(model: Model) -> Model:
    """A UQFF model as it is stored, but for the engine's misnamed tensors and for our own untying."""
    return stepped(model, _retie, _mend_phi_norm, _mend_gemma3_projector)


def _without_nulls(content: Config, keep: tuple[str, ...] = ()) -> Config:
    kept = {key: value for key, value in content.items() if value is not None or key in keep}
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in kept.items()
    }


def _tokenizer_config(content: bytes, *, was_gguf: bool) -> bytes:
    """The engine writes null for each setting that it knows and the source lacked, and transformers fails on some."""
    settings = parse_object(content, _TOKENIZER_CONFIG)
    if "truncation_size" not in settings:  # a key of the engine's own
        return content
    # Without its null, a tokenizer class would add its default token to the vocabulary.
    settings = _without_nulls(settings, keep=("bos_token", "eos_token", "pad_token", "unk_token"))
    if isinstance(length := settings.get("model_max_length"), float) and length.is_integer():
        settings["model_max_length"] = int(length)
    if (
        was_gguf
    ):  # else transformers picks the architecture's class, which overrides parts of tokenizer.json
        settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    return format_json(settings)


def _mended_assets(model: Model) -> Assets:
    assets = model.assets()
    if _TOKENIZER_CONFIG not in assets:
        return assets
    read, was_gguf = assets[_TOKENIZER_CONFIG], ROPE_LAYOUT in (model.config or {})
    return {**assets, _TOKENIZER_CONFIG: lambda: _tokenizer_config(read(), was_gguf=was_gguf)}


def _from_uqff(model: Model) -> Model:
    model = mended(
        replace(model, views=unstack_experts(model.views), assets=partial(_mended_assets, model))
    )
    steps = (
        _no_padding,
        split_rope_halves,
        fold_rope_tensors,
        _drop_tied_head,
        fuse_glm4,
        _name_activation,
    )
    return stepped(model, *steps)


_LAYOUTS: dict[str, Callable[[Model], Model]] = {"uqff": _from_uqff, "gguf": from_gguf}


def hf_layout(model: Model) -> Model:
    return _LAYOUTS[model.format](model) if model.format in _LAYOUTS else model
