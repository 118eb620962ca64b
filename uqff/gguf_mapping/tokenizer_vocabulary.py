"""Writing the vocabulary and the BPE model of a tokenizer.json as the keys of a GGUF.

A tokenizer is refused if llama.cpp would abort on it, or would give other ids than it does.
"""

import re
from typing import Any

from uqff.architectures.settings import Settings
from uqff.errors import quote, warn_of_fault
from uqff.formats.gguf.schemas import Metadata
from uqff.gguf_mapping.splitters import find_splitter_by_steps, list_steps
from uqff.gguf_mapping.tokenizer import (
    PHI3_KEEPS_SPACE,
    PHI3_TOKENS,
    PREFIX,
    PREPEND_SPACE,
    REPLACE_SPACES,
    SPACE_MARK,
    Json,
    TokenKind,
    make_tokenizer_error,
)

_NEVER_MERGED = -1e9  # The score of a token that no merge makes.
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


def put_vocabulary(metadata: Metadata, tokenizer: Json, settings: Settings) -> dict[str, int]:
    """Add the keys for the tokens, and for how a text is split and merged into them.

    Args:
        metadata: Receives the keys.
        tokenizer: The content of tokenizer.json.
        settings: The model's config, which tells how many rows the embedding has.

    Returns:
        The id of each token. There is one token for each row of the embedding.
    """
    added_tokens = _read_added_tokens(tokenizer)
    model = _read_bpe_model(tokenizer)
    tokens, kinds = _list_tokens(model.get("vocab"), added_tokens, settings.get_size("vocab_size"))
    ids = {text: number for number, text in enumerate(tokens)}
    if len(ids) < len(tokens):
        repeated = next(text for number, text in enumerate(tokens) if ids[text] != number)
        message = f"the token {quote(repeated)} has two ids, on which llama.cpp aborts"
        raise make_tokenizer_error(message)
    metadata.put_array(f"{PREFIX}.tokens", "str", tokens)
    metadata.put_array(f"{PREFIX}.token_type", "i32", kinds)

    merges = _read_merges(model)
    steps = list_steps(tokenizer.get("pre_tokenizer"))
    is_byte_level = any(step.get("type") == "ByteLevel" for step in steps)
    if model.get("byte_fallback") and not is_byte_level:
        _put_sentencepiece(metadata, tokenizer, merges)
    else:
        _put_byte_level(metadata, tokenizer, merges)
    _put_stripping(metadata, added_tokens)
    return ids


def is_token_id(value: Any) -> bool:
    """Tell whether a JSON value is a whole number from 0 up."""
    return type(value) is int and value >= 0


def _read_added_tokens(tokenizer: Json) -> list[Json]:
    def is_sound(token: Any) -> bool:
        if not isinstance(token, dict):
            return False
        return isinstance(token.get("content"), str) and is_token_id(token.get("id"))

    added_tokens = tokenizer.get("added_tokens") or []
    if not isinstance(added_tokens, list) or not all(map(is_sound, added_tokens)):
        raise make_tokenizer_error("its added_tokens do not each have a content and an id")
    return added_tokens


def _read_bpe_model(tokenizer: Json) -> Json:
    model = tokenizer.get("model")
    if not isinstance(model, dict) or model.get("type", "BPE") != "BPE":
        raise make_tokenizer_error(
            "only BPE is written to GGUF; if mistral.rs made this file, use the original model's"
        )
    if affix := model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        message = f"llama.cpp would not mark the pieces of words with {quote(affix)}"
        raise make_tokenizer_error(message)
    return model


def _read_merges(model: Json) -> list[list[str]]:
    """Return the merges as pairs. Older files spell each as one text with a space in it."""

    def is_pair(merge: Any) -> bool:
        return type(merge) is list and len(merge) == 2 and type(merge[0]) is type(merge[1]) is str

    merges = model.get("merges", [])
    if isinstance(merges, list):
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]
        if all(map(is_pair, pairs)):
            return pairs
    raise make_tokenizer_error("its merges are not all pairs of tokens")


def _list_tokens(vocab: Any, added_tokens: list[Json], rows: int) -> tuple[list[str], list[int]]:
    """Return a token and its kind for each row of the embedding, with fillers for unused rows."""
    has_ids = isinstance(vocab, dict) and all(map(is_token_id, vocab.values()))
    if not has_ids or len(set(vocab.values())) < len(vocab):
        raise make_tokenizer_error("its vocab does not give each token an id of its own")
    normal = {number: (text, TokenKind.NORMAL) for text, number in vocab.items()}
    added = {}
    for token in added_tokens:
        kind = TokenKind.CONTROL if token.get("special") else TokenKind.USER_DEFINED
        added[token["id"]] = (token["content"], kind)

    last_normal_id = max(normal.keys() - added.keys(), default=0)
    if last_normal_id >= rows:
        raise make_tokenizer_error(
            f"it has ids up to {last_normal_id:,}, and the embedding has {rows:,} rows; "
            "is it another model's?"
        )
    if rowless := [text for number, (text, _) in added.items() if number >= rows]:
        warn_of_fault(
            f"the embedding has no rows for the added tokens {quote(rowless)}, so they are left out"
        )

    known = normal | added
    entries = [known.get(number) or (f"[PAD{number}]", TokenKind.UNUSED) for number in range(rows)]
    return [text for text, _ in entries], [int(kind) for _, kind in entries]


def _put_byte_level(metadata: Metadata, tokenizer: Json, merges: list[list[str]]) -> None:
    normalizers = list_steps(tokenizer.get("normalizer"))
    # Qwen normalizes to NFC. That may be skipped, as text that is typed is in that form already.
    if normalizers not in ([], [{"type": "NFC"}]):
        raise make_tokenizer_error(f"llama.cpp would skip its normalizer, {quote(normalizers)}")

    steps = list_steps(tokenizer.get("pre_tokenizer"))
    splitter = find_splitter_by_steps(steps, tokenizer["model"].get("ignore_merges") is True)
    if splitter is None:
        message = f"llama.cpp's name for its pre_tokenizer is unknown: {quote(steps, 300)}"
        raise make_tokenizer_error(message)
    if splitter.joins_digits and any(re.fullmatch("[0-9]+", "".join(pair)) for pair in merges):
        raise make_tokenizer_error("llama.cpp would merge digits that its pre_tokenizer cuts apart")
    if any(" " in left or " " in right for left, right in merges):
        raise make_tokenizer_error("a merge holds a space, which GGUF puts between the two halves")
    metadata.put(f"{PREFIX}.model", "str", "gpt2")
    metadata.put(f"{PREFIX}.pre", "str", splitter.names[0])
    metadata.put_array(f"{PREFIX}.merges", "str", map(" ".join, merges))


def _put_sentencepiece(metadata: Metadata, tokenizer: Json, merges: list[list[str]]) -> None:
    """Write the merges as scores, and refine the kinds of the tokens.

    llama.cpp has no list of merges for this kind. It joins the pair whose token scores highest, so
    a token's score is the negated rank of the first merge that makes it.
    """
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)

    tokens, kinds = metadata[f"{PREFIX}.tokens"], metadata[f"{PREFIX}.token_type"]
    unknown_token = tokenizer["model"].get("unk_token")
    for number, text in enumerate(tokens):
        if text == unknown_token:
            kinds[number] = int(TokenKind.UNKNOWN)
        elif _BYTE_TOKEN.fullmatch(text):
            kinds[number] = int(TokenKind.BYTE)
        elif kinds[number] == TokenKind.USER_DEFINED and SPACE_MARK in text and text in ranks:
            # Merging finds this token anyway, and only a normal one is printed with its spaces.
            kinds[number] = int(TokenKind.NORMAL)
    _check_every_byte_has_token(set(tokens))

    scores = (float(-ranks[text]) if text in ranks else _NEVER_MERGED for text in tokens)
    metadata.put(f"{PREFIX}.model", "str", "llama")
    metadata.put(f"{PREFIX}.pre", "str", "default")
    metadata.put_array(f"{PREFIX}.scores", "f32", scores)
    metadata.put(f"{PREFIX}.add_space_prefix", "bool", _adds_space_prefix(tokenizer))


def _check_every_byte_has_token(tokens: set[str]) -> None:
    for byte in range(256):
        byte_token = f"<0x{byte:02X}>"
        # An ASCII character may stand for its byte, as the tab does in Gemma.
        has_character = byte < 128 and chr(byte) in tokens
        if byte_token not in tokens and not has_character:
            raise make_tokenizer_error(
                f"it falls back to bytes and has no token {byte_token}, on which llama.cpp aborts"
            )


def _adds_space_prefix(tokenizer: Json) -> bool:
    """Tell whether a SentencePiece tokenizer puts a space before a text, in either spelling."""
    normalizers = list_steps(tokenizer.get("normalizer"))
    steps = list_steps(tokenizer.get("pre_tokenizer"))

    replaces_spaces = normalizers in ([REPLACE_SPACES], [PREPEND_SPACE, REPLACE_SPACES])
    # Gemma splits at spaces after it has replaced them all, which changes nothing.
    splits_only_at_spaces = all(step.get("pattern") == REPLACE_SPACES["pattern"] for step in steps)
    if replaces_spaces and splits_only_at_spaces:
        return PREPEND_SPACE in normalizers

    if not normalizers and len(steps) == 1:
        [step] = steps
        if step.get("type") == "Metaspace" and step.get("replacement") == SPACE_MARK:
            never_prepends = step.get("prepend_scheme") == "never"
            return not never_prepends and step.get("add_prefix_space") is not False
    found = quote([*normalizers, *steps], 300)
    message = f"llama.cpp has nothing like its normalizer and pre_tokenizer, {found}"
    raise make_tokenizer_error(message)


def _put_stripping(metadata: Metadata, added_tokens: list[Json]) -> None:
    """Handle added tokens that swallow the white space beside them, for which GGUF has no key.

    llama.cpp does that for one pattern of tokens, in a file that is named phi3.
    """
    texts = {token["content"] for token in added_tokens}
    flagged = {
        token["content"]
        for token in added_tokens
        if token.get("lstrip") or token.get("rstrip") or token.get("single_word")
    }
    has_phi3_tokens = texts.issuperset(PHI3_TOKENS)
    if has_phi3_tokens and flagged == texts.difference(PHI3_KEEPS_SPACE):
        metadata.put("general.name", "str", "phi3")
    elif flagged:
        warn_of_fault(
            "GGUF has no lstrip, rstrip or single_word, "
            f"so ids may differ next to {quote(sorted(flagged))}"
        )
