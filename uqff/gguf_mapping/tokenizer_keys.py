"""Turning a checkpoint's tokenizer files into the keys of a GGUF.

This module reads the files, and writes the special tokens and the chat templates. The tokens and
the merges are left to `tokenizer_vocabulary`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from uqff.architectures.settings import Settings
from uqff.core.model import Assets
from uqff.errors import locate_errors, quote
from uqff.formats.gguf.schemas import Metadata
from uqff.formats.jsontext import check_nesting, parse_object
from uqff.gguf_mapping.splitters import list_steps
from uqff.gguf_mapping.tokenizer import (
    END_ROLES,
    PREFIX,
    SPECIAL_ROLES,
    TEMPLATE_KEY,
    Json,
    make_tokenizer_error,
)
from uqff.gguf_mapping.tokenizer_vocabulary import is_token_id, put_vocabulary

_NESTING_COMPONENTS = ("normalizer", "pre_tokenizer", "post_processor")


def put_tokenizer(
    metadata: Metadata, assets: Assets, settings: Settings, name_path: Callable[[str], str]
) -> None:
    """Add all of a tokenizer's keys to the metadata of a GGUF.

    Args:
        metadata: Receives the keys.
        assets: The checkpoint's side files.
        settings: The model's config.
        name_path: Returns the path of a side file from its name, for messages.

    Raises:
        UnsupportedError: There is no tokenizer.json, or llama.cpp cannot follow it.
        MalformedError: A tokenizer file is not a JSON object.
    """

    def read(name: str) -> Json:
        with locate_errors(name_path(name)):
            return parse_object(assets[name](), "the file") if name in assets else {}

    if "tokenizer.json" not in assets:
        raise make_tokenizer_error(
            "it has no tokenizer.json; "
            "load its tokenizer with transformers and save it into the folder"
        )
    tokenizer = read("tokenizer.json")
    tokenizer_config = read("special_tokens_map.json") | read("tokenizer_config.json")
    with locate_errors(name_path("tokenizer.json")):
        check_nesting([tokenizer.get(component) for component in _NESTING_COMPONENTS])
        ids = put_vocabulary(metadata, tokenizer, settings)
        _put_special_ids(metadata, ids, tokenizer_config, settings, read("generation_config.json"))
        _put_added_ends(metadata, tokenizer, tokenizer_config)

    # transformers prefers a template in a file of its own to the key in tokenizer_config.json.
    templates = None
    if "chat_template.jinja" in assets:
        templates = assets["chat_template.jinja"]().decode()
    if not templates:
        templates = tokenizer_config.get("chat_template")
    if not templates:
        templates = read("chat_template.json").get("chat_template")
    _put_templates(metadata, templates)


def _put_special_ids(
    metadata: Metadata,
    ids: Mapping[str, int],
    tokenizer_config: Json,
    settings: Settings,
    generation_config: Json,
) -> None:
    """Give each role the id from the first file that names one.

    The files may name several tokens that end a text. Those fill GGUF's three roles for that.
    """
    for role, gguf_role in SPECIAL_ROLES.items():
        token = tokenizer_config.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        stated_ids: list[Any] = [
            ids.get(text) if isinstance(text, str) else None,
            *_make_list(settings.get(f"{role}_token_id")),
            *_make_list(generation_config.get(f"{role}_token_id")),
        ]
        valid = [number for number in stated_ids if is_token_id(number) and number < len(ids)]
        gguf_roles = END_ROLES if role == "eos" else (gguf_role,)
        for name, number in zip(gguf_roles, dict.fromkeys(valid), strict=False):
            metadata.put(f"{PREFIX}.{name}_token_id", "u32", number)


def _make_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _put_added_ends(metadata: Metadata, tokenizer: Json, tokenizer_config: Json) -> None:
    """Say whether every text gets a BOS token before it, and an EOS token after it.

    The runtimes' defaults differ, so both keys are always written. A post-processor's template
    decides, and tokenizer_config.json only where there is none.
    """
    templates = [step.get("single") for step in list_steps(tokenizer.get("post_processor"))]
    usable_templates = [template for template in templates if template and type(template) is list]
    pieces = usable_templates[0] if usable_templates else [None]
    for role, piece in (("bos", pieces[0]), ("eos", pieces[-1])):
        number = metadata.get(f"{PREFIX}.{role}_token_id")
        role_text = None if number is None else metadata[f"{PREFIX}.tokens"][number]
        added_text = _get_special_text(piece)
        if added_text is not None and added_text != role_text:
            raise make_tokenizer_error(
                f"its post_processor adds {quote(added_text)}, "
                f"and llama.cpp can only add the {role}_token"
            )
        stated = tokenizer_config.get(f"add_{role}_token")
        is_added = added_text is not None
        if isinstance(stated, bool) and not any(templates):
            is_added = stated
        metadata.put(f"{PREFIX}.add_{role}_token", "bool", is_added and number is not None)


def _get_special_text(piece: Any) -> Any:
    """Return the token that a piece of a template adds, or None if it stands for the text."""
    special = piece.get("SpecialToken") if isinstance(piece, dict) else None
    return special.get("id") if isinstance(special, dict) else None


def _put_templates(metadata: Metadata, templates: Any) -> None:
    """Write the chat templates, which are given as one text or as a list of named ones."""
    if not isinstance(templates, list):
        templates = [{"name": "default", "template": templates}]
    texts = {}
    for entry in templates:
        if not isinstance(entry, dict):
            continue
        name, text = entry.get("name"), entry.get("template")
        if isinstance(name, str) and isinstance(text, str):
            texts[re.sub("[^A-Za-z0-9]", "_", name)] = text  # The name becomes a part of a key.

    if "default" in texts:
        metadata.put(TEMPLATE_KEY, "str", texts.pop("default"))
    for name, text in texts.items():
        metadata.put(f"{TEMPLATE_KEY}.{name}", "str", text)
    if texts:
        metadata.put_array("tokenizer.chat_templates", "str", texts)
