"""The tokenizer and the other side files, as mistral.rs needs them.

mistral.rs parses their settings into typed fields, and gives up on a whole file if one field has
another type. It also obeys settings of `tokenizer.json` that transformers overrides on each call.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from uqff.architectures.registry import find_mistralrs_loader, get_text_config
from uqff.core.model import Model
from uqff.errors import quote
from uqff.formats.assets import TOKENIZER, TOKENIZER_CONFIG
from uqff.formats.jsontext import list_non_finite_keys, tag_non_finite
from uqff.formats.templates import find_syntax_error
from uqff.sources import tokenizer
from uqff.sources.side_files import GENERATION_CONFIG, SETTINGS_FILES, SideFiles, make_json_strict
from uqff.sources.tokenizer import PLAIN_FLAGS, get_token_text

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
_NO_LIMIT = 10**30  # what transformers writes for a tokenizer without a greatest length


class Review(NamedTuple):
    """A model with its side files repaired, and the faults of theirs that no repair can mend."""

    model: Model
    faults: list[str]


def review_side_files(model: Model) -> Review:
    """Repair a model's side files for mistral.rs. `verify` reports what this would change."""
    files = SideFiles(model)
    _stop_truncation(files)
    rowless = tokenizer.add_declared_tokens(files)
    token_ids = tokenizer.read_token_ids(files)
    _state_special_tokens(files)
    _state_end_tokens(files, token_ids)
    for name in SETTINGS_FILES:
        _retype_fields(files, name)
    _drop_unknown_ids(files, token_ids)
    _state_picture_defaults(files)
    make_json_strict(files)

    if (rows := tokenizer.count_embedding_rows(model)) is not None:
        rowless += [text for text, id in token_ids.items() if id >= rows]
    faults = [*tokenizer.explain_rowless_tokens(files, rowless), *_explain_templates(files)]
    return Review(files.finish(), faults)


def _stop_truncation(files: SideFiles) -> None:
    for key, effect in (("truncation", "cut"), ("padding", "pad")):
        if files.read(TOKENIZER).get(key) is not None:
            change = f"set {key} to null, or mistral.rs would {effect} every prompt"
            files.update(TOKENIZER, {key: None}, change)


def _state_special_tokens(files: SideFiles) -> None:
    stated, meant = files.read(TOKENIZER_CONFIG), tokenizer.read_special_tokens(files)
    texts = {role: get_token_text(meant.get(role)) for role in _ROLES}
    keys = {role: text for role, text in texts.items() if text != get_token_text(stated.get(role))}
    if keys:
        change = f"set {', '.join(keys)} from special_tokens_map.json, which mistral.rs ignores"
        files.update(TOKENIZER_CONFIG, keys, change)


def _state_end_tokens(files: SideFiles, token_ids: dict[str, int]) -> None:
    """Without a generation config, transformers stops at the ids that config.json names."""
    config = files.model.config
    if config is None or GENERATION_CONFIG in files or TOKENIZER not in files:
        return
    stated = config.get("eos_token_id", get_text_config(config).get("eos_token_id"))
    ends = [id for id in (stated if isinstance(stated, list) else [stated]) if _is_count(id)]
    own_end = get_token_text(files.read(TOKENIZER_CONFIG).get("eos_token"))
    if set(ends) - {token_ids.get(own_end or "")}:
        change = "set eos_token_id from config.json, where mistral.rs does not look for it"
        files.update(GENERATION_CONFIG, {"eos_token_id": ends}, change)


def _drop_unknown_ids(files: SideFiles, token_ids: dict[str, int]) -> None:
    """mistral.rs panics on an end token that the tokenizer cannot spell."""
    stated = files.read(GENERATION_CONFIG).get("eos_token_id")
    ends = [] if stated is None else stated if isinstance(stated, list) else [stated]
    known = set(token_ids.values())
    if known and (unknown := [id for id in ends if id not in known]):
        change = f"cut {quote(unknown)} from eos_token_id, as the tokenizer has no such ids"
        files.update(
            GENERATION_CONFIG, {"eos_token_id": [id for id in ends if id in known]}, change
        )


def _state_picture_defaults(files: SideFiles) -> None:
    """Without them, a loader panics even on a prompt that has no picture."""
    name, defaults = (
        "preprocessor_config.json",
        find_mistralrs_loader(files.model.config).picture_defaults,
    )
    if name in files and (
        keys := {key: defaults[key] for key in defaults if files.read(name).get(key) is None}
    ):
        files.update(name, keys, f"set {', '.join(keys)} to what transformers assumes")


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _retype_count(value: Any) -> Any:
    """A negative number, such as a `top_k` of -1, is some tools' way to say that there is none."""
    if isinstance(value, list):
        return [id for id in value if _is_count(id)]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if _is_count(value) else None


def _retype_token(token: Any) -> Any:
    """A token that is an object needs all of its flags."""
    if not isinstance(token, dict):
        return token
    flags = PLAIN_FLAGS | {"normalized": not token.get("special")}
    del flags["special"]
    return flags | token


def _retype_texts(tokens: Any) -> Any:
    return list(filter(None, map(get_token_text, tokens))) if isinstance(tokens, list) else tokens


def _retype_decoder(tokens: Any) -> Any:
    if not isinstance(tokens, dict):
        return tokens
    return {id: _retype_token(token) for id, token in tokens.items()}


def _retype_piece_options(options: Any) -> Any:
    """They are for SentencePiece, which plays no part once there is a tokenizer.json."""
    are_texts = isinstance(options, dict) and all(isinstance(v, str) for v in options.values())
    return options if are_texts else {}


def _retype_templates(templates: Any) -> Any:
    if not isinstance(templates, dict):
        return templates
    return [{"name": name, "template": text} for name, text in templates.items()]


_RETYPERS: dict[str, dict[str, Callable[[Any], Any]]] = {
    TOKENIZER_CONFIG: {
        **dict.fromkeys(_ROLES, _retype_token),
        "added_tokens_decoder": _retype_decoder,
        "additional_special_tokens": _retype_texts,
        "chat_template": _retype_templates,
        "model_max_length": lambda length: _NO_LIMIT if length == math.inf else length,
        "sp_model_kwargs": _retype_piece_options,
    },
    GENERATION_CONFIG: dict.fromkeys(
        ("bos_token_id", "eos_token_id", "max_length", "max_new_tokens", "top_k"), _retype_count
    ),
}


def _retype_fields(files: SideFiles, name: str) -> None:
    content, keys = files.read(name), {}
    for key, retype in _RETYPERS.get(name, {}).items():
        value = content.get(key)
        if value is not None and ((new := retype(value)) != value or type(new) is not type(value)):
            keys[key] = new
    for key in list_non_finite_keys(content | keys):
        keys[key] = tag_non_finite(content[key])
    if keys:
        files.update(name, keys, f"put {quote(list(keys))} in a form that mistral.rs can parse")


def _explain_templates(files: SideFiles) -> Iterator[str]:
    for name, template in files.list_templates().items():
        if error := find_syntax_error(template):
            yield f"the chat template {quote(name)} does not parse ({quote(error)}), so chats fail"
