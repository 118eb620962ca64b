"""Making tokenizer.json hold every token that transformers knows.

transformers adds to that file the tokens that `tokenizer_config.json`, `added_tokens.json` and
`special_tokens_map.json` declare. The other runtimes read `tokenizer.json` alone.
"""

from collections.abc import Iterator
from typing import Any

from uqff.architectures.tying import find_head_and_embedding
from uqff.core.model import Model
from uqff.errors import quote
from uqff.formats.assets import TOKENIZER, TOKENIZER_CONFIG
from uqff.sources.side_files import SPECIAL_TOKENS, SideFiles

Token = dict[str, Any]
"""An added token: its `content`, and those of its flags that are stated."""

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
PLAIN_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_DECODER = "added_tokens_decoder"
# No prompt holds these. The last three stand for a picture or a sound, which is embedded apart.
_UNSPOKEN_ROLES = ("pad_token", "unk_token", "image_token", "audio_token", "video_token")


def get_token_text(token: Any) -> str | None:
    """Return the text of a token, which a side file gives as a string or as an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def read_special_tokens(files: SideFiles) -> dict[str, Any]:
    """Return the tokenizer's settings. In older folders, `special_tokens_map.json` overrides."""
    settings = files.read(TOKENIZER_CONFIG)
    return settings if _DECODER in settings else settings | files.read(SPECIAL_TOKENS)


def read_token_ids(files: SideFiles) -> dict[str, int]:
    """Return the id of each token in tokenizer.json. Entries that make no sense are left out."""
    ids = _read_vocabulary(files)
    return ids | {token["content"]: token["id"] for token in _list_added_tokens(files)}


def _read_vocabulary(files: SideFiles) -> dict[str, int]:
    model = files.read(TOKENIZER).get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    if isinstance(vocabulary, list):  # a unigram model lists each token with its score
        entries = enumerate(vocabulary)
        return {str(entry[0]): id for id, entry in entries if isinstance(entry, list) and entry}
    if isinstance(vocabulary, dict):
        return {text: id for text, id in vocabulary.items() if type(id) is int}
    return {}


def _list_added_tokens(files: SideFiles) -> list[Token]:
    added = files.read(TOKENIZER).get("added_tokens")
    return [
        token
        for token in (added if isinstance(added, list) else [])
        if isinstance(token, dict) and get_token_text(token) and type(token.get("id")) is int
    ]


def _list_named_tokens(files: SideFiles) -> Iterator[Token]:
    settings = read_special_tokens(files)
    named = [settings.get(role) for role in ROLES]
    for listed in map(settings.get, _LISTS):
        if isinstance(listed, list | dict):
            named += listed.values() if isinstance(listed, dict) else listed
    for token in filter(get_token_text, named):
        yield (token if isinstance(token, dict) else {"content": token}) | {"special": True}


def _list_numbered_tokens(files: SideFiles) -> list[Token]:
    """Return the tokens that side files give an id, in the order of those ids."""
    decoder = files.read(TOKENIZER_CONFIG).get(_DECODER)
    if isinstance(decoder, dict):
        ids = sorted(decoder, key=_rank_id)
        tokens = [decoder[id] for id in ids if isinstance(decoder[id], dict)]
        return list(filter(get_token_text, tokens))

    special = {token["content"] for token in _list_named_tokens(files)}
    present = _list_added_tokens(files)
    taken = {token["content"] for token in present} | {_rank_id(token["id"]) for token in present}
    listed = files.read("added_tokens.json").items()
    return [
        {"content": text, "special": text in special, "normalized": text not in special}
        for id, text in sorted((_rank_id(id), text) for text, id in listed if text)
        if taken.isdisjoint((id, text))
    ]


def _rank_id(id: object) -> tuple[int, str]:
    """Return a key that sorts ids by value, whether a file gives them as numbers or as text."""
    digits = str(id).removesuffix(".0")
    return len(digits), digits


def _select_flags(token: Token) -> dict[str, bool]:
    return {flag: token[flag] for flag in PLAIN_FLAGS if isinstance(token.get(flag), bool)}


def count_embedding_rows(model: Model) -> int | None:
    """Return how many tokens the model can embed, or None if its embedding is not found."""
    _, name = find_head_and_embedding(model.views, model.config)
    shape = () if name is None else model.views[name].shape
    return shape[0] if len(shape) == 2 else None


def add_declared_tokens(files: SideFiles) -> list[str]:
    """Add to tokenizer.json the tokens that only side files declare, as transformers does.

    A new token gets the next free id, whichever one its side file names.

    Returns:
        The tokens that are left out because the embedding has no row for them.
    """
    ids, rows = read_token_ids(files), count_embedding_rows(files.model)
    if not ids:
        return []
    added = {token["content"]: token for token in _list_added_tokens(files)}
    declared = {token["content"]: token for token in _list_numbered_tokens(files)}
    taken_ids = {token["id"] for token in added.values()}
    for token in _list_named_tokens(files):
        if ids.get(token["content"]) not in taken_ids:
            declared.setdefault(token["content"], token)

    changed, left_out, free_id = {}, [], max(ids.values()) + 1
    for text, token in declared.items():
        if text not in ids and rows is not None and free_id >= rows:
            left_out.append(text)
            continue
        present = added.get(text) or {"id": ids.get(text, free_id), "content": text, **PLAIN_FLAGS}
        free_id += text not in ids
        if added.get(text) != (wanted := present | _select_flags(token)):
            changed[text] = wanted
    if changed:
        kept = [token for token in _list_added_tokens(files) if token["content"] not in changed]
        tokens = sorted([*kept, *changed.values()], key=lambda token: token["id"])
        change = f"set the tokens {quote(list(changed))} as the other side files declare them"
        files.update(TOKENIZER, {"added_tokens": tokens}, change)
    return left_out


def explain_rowless_tokens(files: SideFiles, tokens: list[str]) -> Iterator[str]:
    """Name those of some tokens without a row that a prompt may hold."""
    settings = read_special_tokens(files)
    unspoken = {get_token_text(settings.get(role)) for role in _UNSPOKEN_ROLES}
    unspoken -= {get_token_text(settings.get(role)) for role in ("bos_token", "eos_token")}
    if spoken := [text for text in tokens if text not in unspoken]:
        yield (
            f"the embedding has no rows for the tokens {quote(spoken)}, so the model cannot read "
            "or write them; resize it, or use the tokenizer that it was trained with"
        )
