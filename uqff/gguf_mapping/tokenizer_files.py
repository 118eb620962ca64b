"""From a GGUF's keys to tokenizer files that give the ids that llama.cpp gives."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from uqff.architectures.gguf_keys import GgufKeys
from uqff.core.model import Assets
from uqff.errors import UqffError, quote, warn
from uqff.gguf_mapping import tokenizer_keys as t
from uqff.gguf_mapping.splitters import SPLITTERS, byte_level, sequence
from uqff.gguf_mapping.tokenizer_keys import Json, Kind, refusal

_LONGEST_MERGED = 512  # characters; trying every split of a token takes the square of its length
_ADDED = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)


def _id(keys: GgufKeys, name: str, count: int) -> int | None:
    usual = {"bos": 1, "eos": 2, "unknown": 0} if keys.get("model") == "llama" else {}
    number = keys.get(f"{name}_token_id", usual.get(name))
    return number if type(number) is int and 0 <= number < count else None


def token_ids(metadata: Mapping[str, Any], count: int) -> Json:
    """For a config. Absent ones are null, as transformers would else assume ids that this vocabulary may lack."""
    keys = GgufKeys(metadata, t.PREFIX)
    return {f"{role}_token_id": _id(keys, t.ROLES[role], count) for role in ("bos", "eos", "pad")}


def _array(keys: GgufKeys, key: str, type: type, otherwise: list[Any] | None = None) -> list[Any]:
    values = keys.get(key, otherwise)
    if not isinstance(values, list) or not all(isinstance(value, type) for value in values):
        raise keys.make_invalid_error(key, f"an array of {type.__name__}")
    if otherwise is not None and len(values) != len(otherwise):
        raise keys.make_invalid_error(key, "an entry for each token")
    return values


def _byte_level(keys: GgufKeys, vocab: dict[str, int], kinds: list[int]) -> tuple[Json, bool]:
    splitter = next((row for row in SPLITTERS if keys.get("pre") in row.names), None)
    if splitter is None:
        raise refusal(f"the pre-tokenizer {quote(keys.get('pre'))} is unknown")
    merges = _array(keys, "merges", str)
    for merge in merges:
        left, _, right = merge.partition(" ")
        if " " in right or left not in vocab or right not in vocab or left + right not in vocab:
            raise refusal(f"the merge {quote(merge)} does not join two tokens into a third")
    parts = {
        "pre_tokenizer": sequence(splitter.steps, "pretokenizers"),
        "decoder": byte_level(),
        "model": {
            "type": "BPE",
            "ignore_merges": splitter.ignore_merges,
            "vocab": vocab,
            "merges": merges,
        },
    }
    return parts, splitter.adds_bos


def _splits(text: str, vocab: Mapping[str, int]) -> Iterator[list[str]]:
    for at in range(1, len(text) if len(text) <= _LONGEST_MERGED else 0):
        if text[:at] in vocab and text[at:] in vocab:
            yield [text[:at], text[at:]]


def _pieces(keys: GgufKeys, vocab: dict[str, int], kinds: list[int]) -> tuple[Json, bool]:
    tokens, scores = list(vocab), _array(keys, "scores", float, [0.0] * len(vocab))
    normal = [
        number
        for number, kind in enumerate(kinds)
        if kind == Kind.NORMAL and not math.isnan(scores[number])
    ]
    merges = [
        pair
        for number in sorted(normal, key=lambda n: -scores[n])
        for pair in _splits(tokens[number], vocab)
    ]
    prefix, unknown = keys.get("add_space_prefix", True), _id(keys, "unknown", len(tokens))
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": t.SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        *([{"type": "Strip", "content": " ", "start": 1, "stop": 0}] if prefix else []),
    ]
    model = {
        "type": "BPE",
        "unk_token": None if unknown is None else tokens[unknown],
        "fuse_unk": True,
    }
    parts = {
        "normalizer": sequence([t.PREPEND, t.REPLACE] if prefix else [t.REPLACE], "normalizers"),
        "decoder": sequence(decoders, "decoders"),
        "model": model | {"byte_fallback": True, "vocab": vocab, "merges": merges},
    }
    return parts, True


_MODELS = {"gpt2": _byte_level, "llama": _pieces}


def _post_processor(first: list[str], last: list[str], vocab: Mapping[str, int]) -> Json:
    def around(sequence: str, type_id: int) -> list[Json]:
        before, after = (
            [{"SpecialToken": {"id": text, "type_id": type_id}} for text in end]
            for end in (first, last)
        )
        return [*before, {"Sequence": {"id": sequence, "type_id": type_id}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {
            text: {"id": text, "ids": [vocab[text]], "tokens": [text]} for text in (*first, *last)
        },
    }


def _tokenizer(keys: GgufKeys, tokens: list[str], roles: Mapping[str, str]) -> Json:
    kind, vocab = keys.get("model"), {text: number for number, text in enumerate(tokens)}
    if not isinstance(kind, str) or kind not in _MODELS:
        raise refusal(f"the tokenizer model {quote(kind)} is neither {' nor '.join(_MODELS)}")
    if len(vocab) < len(tokens):
        raise refusal("two of the tokens have the same text")
    kinds = _array(keys, "token_type", int, [Kind.NORMAL] * len(tokens))
    parts, adds_bos = _MODELS[kind](keys, vocab, kinds)
    strips = re.search("phi-?3", str(keys.metadata.get("general.name")), re.I) is not None
    added = [
        {"id": number, "content": text, "single_word": False, "lstrip": False, "normalized": False}
        | {
            "rstrip": strips and text not in t.PHI3_KEEPS_SPACE,
            "special": kinds[number] != Kind.USER_DEFINED,
        }
        for number, text in enumerate(tokens)
        if kinds[number] in _ADDED
    ]
    first, last = (
        [roles[f"{role}_token"]]
        if keys.get(f"add_{role}_token", usual) and f"{role}_token" in roles
        else []
        for role, usual in (("bos", adds_bos), ("eos", False))
    )
    frame = {"version": "1.0", "added_tokens": added, "normalizer": None, "pre_tokenizer": None}
    return (
        frame
        | {"post_processor": _post_processor(first, last, vocab) if first or last else None}
        | parts
    )


def _templates(metadata: Mapping[str, Any]) -> Json:
    named = {
        key.removeprefix(t.TEMPLATE)[1:] or "default": text
        for key, text in metadata.items()
        if isinstance(text, str) and f"{key}.".startswith(f"{t.TEMPLATE}.")
    }
    listed = [{"name": name, "template": text} for name, text in named.items()]
    return (
        {"chat_template": named["default"] if list(named) == ["default"] else listed}
        if named
        else {}
    )


def _encoded(content: Json, indent: int | None = 2) -> bytes:
    try:
        return json.dumps(content, ensure_ascii=False, indent=indent).encode() + b"\n"
    except UnicodeEncodeError:
        raise refusal("a token or template is not UTF-8") from None


def _files(metadata: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    keys = GgufKeys(metadata, t.PREFIX)
    tokens = _array(keys, "tokens", str)
    ids = {
        role: number
        for role, name in t.ROLES.items()
        if (number := _id(keys, name, len(tokens))) is not None
    }
    roles = {f"{role}_token": tokens[number] for role, number in ids.items()}
    ends = [
        number
        for name in ("eos", *t.MORE_ENDS)
        if (number := _id(keys, name, len(tokens))) is not None
    ]
    generation: Json = {
        f"{role}_token_id": ids[role] for role in ("bos", "eos", "pad") if role in ids
    }
    yield (
        "generation_config.json",
        _encoded(generation | ({"eos_token_id": ends} if len(set(ends)) > 1 else {})),
    )
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    yield "tokenizer_config.json", _encoded(settings | roles | _templates(metadata))
    yield "tokenizer.json", _encoded(_tokenizer(keys, tokens, roles), indent=None)


def tokenizer_files(metadata: Mapping[str, Any], file: str) -> Assets:
    """The weights are of use without a tokenizer, so one that cannot be rebuilt is left out with a warning."""
    files: dict[str, bytes] = {}
    try:
        files.update(_files(metadata) if f"{t.PREFIX}.tokens" in metadata else ())
    except UqffError as error:
        warn(
            f"{file}: no tokenizer.json can be rebuilt, as {error.message}; copy the original model's"
        )
    return {name: content.__bytes__ for name, content in files.items()}
