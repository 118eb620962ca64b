"""A UQFF export as a checkpoint: undoing what mistral.rs, or we for its sake, did to the model."""

from dataclasses import replace
from functools import partial

from uqff.architectures.classifier import Classifier
from uqff.architectures.experts import unstack_experts
from uqff.architectures.registry import find_architecture, find_mistralrs_loader, read_settings
from uqff.architectures.roles import Role, Tower
from uqff.architectures.tying import find_head_and_embedding, is_tied, name_tied_embedding, set_tied
from uqff.core.arrange import Concat, permute_rope
from uqff.core.model import Assets, Config, Model
from uqff.core.view import View
from uqff.errors import InvalidError, UnsupportedError, locate_errors, quote
from uqff.formats.assets import CONFIG
from uqff.formats.jsontext import format_json, parse_object
from uqff.gguf_mapping.rope_config import fold_rope_tensors
from uqff.sources.editing import apply_edits
from uqff.sources.naming import restore_published_names
from uqff.sources.stand_ins import undo_stand_in

ROPE_LAYOUT = "_mistralrs_qk_rope_layout"
"""mistral.rs's key for an export of a GGUF. It is `adjacent` if Q and K keep that file's order."""

UNTIED = "_uqff_untied"
"""Our key for a tied model whose `tie_word_embeddings` is false only for mistral.rs's sake."""

_TOKENIZER_CONFIG = "tokenizer_config.json"
# Without its null, a tokenizer class would add its default token to the vocabulary.
_MEANINGFUL_NULLS = ("bos_token", "eos_token", "pad_token", "unk_token")


def show_export_as_checkpoint(export: Model) -> Model:
    """Return the tensors, config and side files that transformers would have saved."""
    views = unstack_experts(export.views, export.config)
    assets = partial(_repair_side_files, export)
    model = repair_export(replace(export, views=views, assets=assets))
    model = undo_stand_in(undo_gguf_traces(apply_edits(model, _state_no_padding)))
    architecture = find_architecture(model.config)
    repairs = () if architecture is None else architecture.config_repairs
    return apply_edits(model, _drop_tied_head, join_gate_and_up, *repairs)


def repair_export(export: Model) -> Model:
    """Return an export in its own layout, without mistral.rs's misnamed tensors and our untying."""
    repairs = find_mistralrs_loader(export.config).export_repairs
    return restore_published_names(apply_edits(export, _tie_again, *repairs))


def undo_gguf_traces(export: Model) -> Model:
    """Remove what an export keeps of the GGUF that mistral.rs made it from."""
    return apply_edits(restore_rope_order(export), fold_rope_tensors)


def restore_rope_order(export: Model) -> Model:
    """Put the rows of Q and K in transformers' order, if the config says that they are not."""
    if export.config is None or ROPE_LAYOUT not in export.config:
        return export
    config = dict(export.config)
    layout = config.pop(ROPE_LAYOUT)
    model = replace(export, config=config)
    with locate_errors(export.folder.path(CONFIG)):
        if layout not in ("adjacent", "half_split"):
            message = f"{ROPE_LAYOUT} is {quote(layout)}, not adjacent or half_split"
            raise UnsupportedError("rope-layout", message)
        if layout == "half_split" or not find_mistralrs_loader(config).honours_adjacent_rope:
            return model
        settings = read_settings(config)
        head_counts = {Role.QUERY: settings.heads, Role.KEY: settings.kv_heads}
    views, classifier = dict(model.views), Classifier(model)
    for name, view in model.views.items():
        role, _, tower = classifier.find_place(name)
        if role in head_counts and tower == Tower.TEXT:
            views[name] = _split_rope_halves(name, view, head_counts[role])
    return replace(model, views=views)


def _split_rope_halves(name: str, view: View, heads: int) -> View:
    if not view.size or not view.shape or view.shape[0] % (2 * heads):
        message = f"its shape {list(view.shape)} does not divide into {heads} heads of even size"
        raise InvalidError("rope-layout", message, file=view.file, tensor=name)
    return permute_rope(view, heads, to_adjacent=False)


def join_gate_and_up(views: dict[str, View], config: Config) -> None:
    """Where mistral.rs cuts a fused MLP matrix in two, UQFF 0.x holds the halves as two records."""
    if not find_mistralrs_loader(config).cuts_gate_up:
        return
    for gate_name in [name for name in views if ".mlp.gate_proj." in name]:
        up_name = gate_name.replace(".gate_proj.", ".up_proj.")
        gate, up = views[gate_name], views.get(up_name)
        if up is not None and gate.shape and up.shape == gate.shape:
            fused = Concat([gate, up], (2 * gate.shape[0], *gate.shape[1:]))
            views[gate_name.replace(".gate_proj.", ".gate_up_proj.")] = fused
            del views[gate_name], views[up_name]


def _tie_again(views: dict[str, View], config: Config) -> None:
    if config.pop(UNTIED, None) is True:
        set_tied(config, True)


def _drop_tied_head(views: dict[str, View], config: Config) -> None:
    """Before UQFF 1.2, a tied model had a quantized copy of its embedding for a head."""
    head, embedding = find_head_and_embedding(views, config)
    if head is not None and is_tied(config):
        views.setdefault(embedding or name_tied_embedding(head, config), views.pop(head))


def _state_no_padding(views: dict[str, View], config: Config) -> None:
    """An export of a GGUF names no token ids, and transformers would assume one for padding."""
    if ROPE_LAYOUT in config:
        config.setdefault("pad_token_id", None)


def _repair_side_files(export: Model) -> Assets:
    assets = export.assets()
    if _TOKENIZER_CONFIG not in assets:
        return assets
    read, was_gguf = assets[_TOKENIZER_CONFIG], ROPE_LAYOUT in (export.config or {})
    return {**assets, _TOKENIZER_CONFIG: lambda: _repair_tokenizer_config(read(), was_gguf)}


def _repair_tokenizer_config(content: bytes, was_gguf: bool) -> bytes:
    """mistral.rs writes null for each setting that the source lacked, which fails transformers."""
    settings = parse_object(content, _TOKENIZER_CONFIG)
    if "truncation_size" not in settings:  # only mistral.rs writes this key
        return content
    settings = _drop_nulls(settings, keep=_MEANINGFUL_NULLS)
    length = settings.get("model_max_length")
    if isinstance(length, float) and length.is_integer():
        settings["model_max_length"] = int(length)
    if was_gguf:
        # transformers would pick the architecture's class, which overrides parts of tokenizer.json.
        settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    return format_json(settings)


def _drop_nulls(content: Config, keep: tuple[str, ...] = ()) -> Config:
    return {
        key: _drop_nulls(value) if isinstance(value, dict) else value
        for key, value in content.items()
        if value is not None or key in keep
    }
