"""Turning a checkpoint's tokenizer files into the keys of a GGUF.

This module reads the files, and writes the special tokens and the chat templates. The tokens and
the merges are left to `tokenizer_vocabulary`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from uqff.architectures.settings import Settings
from uqff.core.model import Assets
from uqff.errors import locate_errors, quote, warn_of_fault
from uqff.formats.gguf.schemas import Metadata
from uqff.formats.jsontext import check_nesting, parse_object
from uqff.gguf_mapping.sampling import put_sampling
from uqff.gguf_mapping.splitters import list_steps
from uqff.gguf_mapping.stop_tokens import UNSTATED_ENDS, put_stop_tokens
from uqff.gguf_mapping.tokenizer import (
    PREFIX,
    SPECIAL_ROLES,
    TEMPLATE_KEY,
    Json,
    make_tokenizer_error,
)
from uqff.gguf_mapping.tokenizer_vocabulary import is_token_id, put_vocabulary
from uqff.gguf_mapping.typed_keys import list_template_names

_NESTING_COMPONENTS = ("normalizer", "pre_tokenizer", "post_processor")


def put_tokenizer(
    metadata: Metadata, assets: Assets, settings: Settings, name_path: Callable[[str], str]
) -> None:
    """Add the keys of a tokenizer and of its generation config, but for the chat templates.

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
    generation_config = read("generation_config.json")
    with locate_errors(name_path("tokenizer.json")):
        check_nesting([tokenizer.get(component) for component in _NESTING_COMPONENTS])
        ids = put_vocabulary(metadata, tokenizer, settings)
        _put_special_ids(metadata, ids, tokenizer_config, settings, generation_config)
        _put_added_ends(metadata, tokenizer, tokenizer_config)
    put_sampling(metadata, generation_config)


def _put_special_ids(
    metadata: Metadata,
    ids: Mapping[str, int],
    tokenizer_config: Json,
    settings: Settings,
    generation_config: Json,
) -> None:
    """Give each role the id from the first file that names one. Several may end a text."""
    for role, gguf_role in SPECIAL_ROLES.items():
        token = tokenizer_config.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        stated_ids: list[Any] = [
            ids.get(text) if isinstance(text, str) else None,
            *_make_list(settings.get(f"{role}_token_id")),
            *_make_list(generation_config.get(f"{role}_token_id")),
        ]
        valid = [number for number in stated_ids if is_token_id(number) and number < len(ids)]
        if role == "eos":
            unstated = _make_list(generation_config.get(UNSTATED_ENDS))
            put_stop_tokens(metadata, list(dict.fromkeys(valid)), unstated)
        elif valid:
            metadata.put(f"{PREFIX}.{gguf_role}_token_id", "u32", valid[0])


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


def put_templates(metadata: Metadata, templates: Mapping[str, str]) -> None:
    """Add the chat templates, given by name. The one named `default` takes the plain key."""
    if "default" in templates:
        metadata.put(TEMPLATE_KEY, "str", templates["default"])
    for name, text in templates.items():
        key = f"{TEMPLATE_KEY}.{re.sub('[^A-Za-z0-9]', '_', name)}"
        if key in metadata:
            warn_of_fault(f"the chat template {quote(name)} is left out, as another has its key")
        elif name != "default":
            metadata.put(key, "str", text)
    list_template_names(metadata)
