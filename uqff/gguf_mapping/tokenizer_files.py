"""Rebuilding tokenizer files from a GGUF's keys, so that they give the ids that llama.cpp gives."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from uqff.architectures.gguf_keys import GgufKeys
from uqff.core.model import Assets
from uqff.errors import UqffError, quote, warn_of_fault
from uqff.gguf_mapping.sampling import read_sampling
from uqff.gguf_mapping.splitters import find_splitter_by_name, join_steps, make_byte_level_step
from uqff.gguf_mapping.stop_tokens import UNSTATED_ENDS, list_known_stops
from uqff.gguf_mapping.tokenizer import (
    END_ROLES,
    PHI3_KEEPS_SPACE,
    PREFIX,
    PREPEND_SPACE,
    REPLACE_SPACES,
    SPACE_MARK,
    SPECIAL_ROLES,
    TEMPLATE_KEY,
    Json,
    TokenKind,
    is_named_phi3,
    make_tokenizer_error,
)

# No merges are derived for a token with more characters than this, because trying every split of a
# token takes the square of its length.
_LONGEST_MERGED = 512
_ADDED_KINDS = (TokenKind.UNKNOWN, TokenKind.CONTROL, TokenKind.USER_DEFINED)
_CONFIG_ROLES = ("bos", "eos", "pad")  # A config has an id for each of these.
_SENTENCEPIECE_IDS = {"bos": 1, "eos": 2, "unknown": 0}  # llama.cpp assumes these if keys lack.


class _Bpe(NamedTuple):
    """What depends on the kind of BPE."""

    sections: Json  # These go into tokenizer.json.
    adds_bos: bool  # This is what llama.cpp does if the file does not say.


def rebuild_tokenizer_files(metadata: Mapping[str, Any], file: str) -> Assets:
    """Return the tokenizer files that a GGUF's keys stand for.

    The weights are of use without a tokenizer. So one that cannot be rebuilt is left out, with a
    warning that names `file`.
    """
    contents: dict[str, bytes] = {}
    if f"{PREFIX}.tokens" in metadata:
        try:
            for name, content in _list_files(GgufKeys(metadata, PREFIX)):
                contents[name] = content
        except UqffError as error:
            warn_of_fault(
                f"{file}: no tokenizer.json can be rebuilt, as {error.message}; "
                "copy the original model's"
            )
    return {name: content.__bytes__ for name, content in contents.items()}


def read_token_ids(metadata: Mapping[str, Any], vocab_size: int) -> Json:
    """Return the entries of a config that give the ids of special tokens.

    An absent one is null, since transformers would otherwise assume an id that this vocabulary may
    lack.
    """
    keys = GgufKeys(metadata, PREFIX)
    return {
        f"{role}_token_id": _read_id(keys, SPECIAL_ROLES[role], vocab_size)
        for role in _CONFIG_ROLES
    }


def _list_files(keys: GgufKeys) -> Iterator[tuple[str, bytes]]:
    """Build the files one by one. tokenizer.json is last, so its failure spares the others."""
    tokens = _read_array(keys, "tokens", str)
    ids = {role: _read_id(keys, name, len(tokens)) for role, name in SPECIAL_ROLES.items()}
    special_tokens = {
        f"{role}_token": tokens[number] for role, number in ids.items() if number is not None
    }
    yield "generation_config.json", _encode_json(_make_generation_config(keys, tokens))

    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        **special_tokens,
        **_read_templates(keys.metadata),
    }
    yield "tokenizer_config.json", _encode_json(tokenizer_config)
    yield "tokenizer.json", _encode_json(_make_tokenizer(keys, tokens, special_tokens), indent=None)


def _make_generation_config(keys: GgufKeys, tokens: list[str]) -> Json:
    ids = read_token_ids(keys.metadata, len(tokens))
    config = {key: number for key, number in ids.items() if number is not None}
    by_role = [_read_id(keys, role, len(tokens)) for role in END_ROLES]
    stated = list(dict.fromkeys(number for number in by_role if number is not None))
    unstated = [number for number in list_known_stops(tokens) if number not in stated]
    if unstated or len(stated) > 1:
        config["eos_token_id"] = stated + unstated
    if unstated:
        config[UNSTATED_ENDS] = unstated
    return config | read_sampling(keys.metadata)


def _read_templates(metadata: Mapping[str, Any]) -> Json:
    """Return the `chat_template` entry: one text, a list of named ones, or no entry at all."""
    templates = {}
    for key, text in metadata.items():
        if isinstance(text, str) and (key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")):
            name = key.removeprefix(TEMPLATE_KEY).removeprefix(".")
            templates[name or "default"] = text
    if not templates:
        return {}
    if list(templates) == ["default"]:
        return {"chat_template": templates["default"]}
    return {"chat_template": [{"name": name, "template": text} for name, text in templates.items()]}


def _make_tokenizer(keys: GgufKeys, tokens: list[str], special_tokens: Mapping[str, str]) -> Json:
    """Return the content of tokenizer.json."""
    model = keys.get("model")
    if not isinstance(model, str) or model not in _BPE_BUILDERS:
        known = " nor ".join(_BPE_BUILDERS)
        raise make_tokenizer_error(f"the tokenizer model {quote(model)} is neither {known}")
    vocab = {text: number for number, text in enumerate(tokens)}
    if len(vocab) < len(tokens):
        raise make_tokenizer_error("two of the tokens have the same text")
    kinds = _read_array(keys, "token_type", int, [TokenKind.NORMAL] * len(tokens))
    bpe = _BPE_BUILDERS[model](keys, vocab, kinds)

    def list_added(role: str, by_default: bool) -> list[str]:
        text = special_tokens.get(f"{role}_token")
        return [text] if text is not None and keys.get(f"add_{role}_token", by_default) else []

    before, after = list_added("bos", bpe.adds_bos), list_added("eos", False)
    return {
        "version": "1.0",
        "added_tokens": list(_list_added_tokens(keys, tokens, kinds)),
        "normalizer": None,
        "pre_tokenizer": None,
        "post_processor": _make_post_processor(before, after, vocab),
    } | bpe.sections


def _list_added_tokens(keys: GgufKeys, tokens: list[str], kinds: list[int]) -> Iterator[Json]:
    is_phi3 = is_named_phi3(keys.metadata)
    for number, (text, kind) in enumerate(zip(tokens, kinds, strict=True)):
        if kind in _ADDED_KINDS:
            yield {
                "id": number,
                "content": text,
                "single_word": False,
                "lstrip": False,
                "normalized": False,
                "rstrip": is_phi3 and text not in PHI3_KEEPS_SPACE,
                "special": kind != TokenKind.USER_DEFINED,
            }


def _make_post_processor(
    before: list[str], after: list[str], vocab: Mapping[str, int]
) -> Json | None:
    """Return the step that puts these tokens around every text, or None if there are none."""
    if not before and not after:
        return None

    def surround(sequence: str, type_id: int) -> list[Json]:
        return [
            *({"SpecialToken": {"id": text, "type_id": type_id}} for text in before),
            {"Sequence": {"id": sequence, "type_id": type_id}},
            *({"SpecialToken": {"id": text, "type_id": type_id}} for text in after),
        ]

    return {
        "type": "TemplateProcessing",
        "single": surround("A", 0),
        "pair": surround("A", 0) + surround("B", 1),
        "special_tokens": {
            text: {"id": text, "ids": [vocab[text]], "tokens": [text]} for text in before + after
        },
    }


def _build_byte_level(keys: GgufKeys, vocab: dict[str, int], kinds: list[int]) -> _Bpe:
    splitter = find_splitter_by_name(keys.get("pre"))
    if splitter is None:
        raise make_tokenizer_error(f"the pre-tokenizer {quote(keys.get('pre'))} is unknown")
    merges = _read_array(keys, "merges", str)
    for merge in merges:
        left, _, right = merge.partition(" ")
        if " " in right or left not in vocab or right not in vocab or left + right not in vocab:
            message = f"the merge {quote(merge)} does not join two tokens into a third"
            raise make_tokenizer_error(message)
    sections = {
        "pre_tokenizer": join_steps(splitter.steps, "pretokenizers"),
        "decoder": make_byte_level_step(),
        "model": {
            "type": "BPE",
            "ignore_merges": splitter.ignore_merges,
            "vocab": vocab,
            "merges": merges,
        },
    }
    return _Bpe(sections, splitter.adds_bos)


def _build_sentencepiece(keys: GgufKeys, vocab: dict[str, int], kinds: list[int]) -> _Bpe:
    tokens = list(vocab)
    scores = _read_array(keys, "scores", float, [0.0] * len(tokens))
    unknown_id = _read_id(keys, "unknown", len(tokens))
    normalizers = [REPLACE_SPACES]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if keys.get("add_space_prefix", True):
        normalizers.insert(0, PREPEND_SPACE)
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    sections = {
        "normalizer": join_steps(normalizers, "normalizers"),
        "decoder": join_steps(decoders, "decoders"),
        "model": {
            "type": "BPE",
            "unk_token": None if unknown_id is None else tokens[unknown_id],
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": vocab,
            "merges": list(_derive_merges(vocab, kinds, scores)),
        },
    }
    return _Bpe(sections, adds_bos=True)


_BPE_BUILDERS = {"gpt2": _build_byte_level, "llama": _build_sentencepiece}


def _derive_merges(
    vocab: Mapping[str, int], kinds: list[int], scores: list[float]
) -> Iterator[list[str]]:
    """List every pair of tokens that joins into a normal token, with the highest score first."""
    mergeable = [
        text
        for text, kind, score in zip(vocab, kinds, scores, strict=True)
        if kind == TokenKind.NORMAL and not math.isnan(score) and len(text) <= _LONGEST_MERGED
    ]
    for text in sorted(mergeable, key=lambda text: -scores[vocab[text]]):
        for cut in range(1, len(text)):
            if text[:cut] in vocab and text[cut:] in vocab:
                yield [text[:cut], text[cut:]]


def _read_id(keys: GgufKeys, role: str, vocab_size: int) -> int | None:
    """Return the id of the token with one of GGUF's roles, or None if there is no valid one."""
    default = _SENTENCEPIECE_IDS.get(role) if keys.get("model") == "llama" else None
    number = keys.get(f"{role}_token_id", default)
    return number if type(number) is int and 0 <= number < vocab_size else None


def _read_array(
    keys: GgufKeys, key: str, item_type: type, otherwise: list[Any] | None = None
) -> list[Any]:
    """Return a checked array. `otherwise` stands in for an absent one, and sets its length."""
    values = keys.get(key, otherwise)
    if not isinstance(values, list) or not all(isinstance(value, item_type) for value in values):
        raise keys.make_invalid_error(key, f"an array of {item_type.__name__}")
    if otherwise is not None and len(values) != len(otherwise):
        raise keys.make_invalid_error(key, "an entry for each token")
    return values


def _encode_json(content: Json, indent: int | None = 2) -> bytes:
    try:
        return json.dumps(content, ensure_ascii=False, indent=indent).encode() + b"\n"
    except UnicodeEncodeError:
        raise make_tokenizer_error("a token or template is not UTF-8") from None
