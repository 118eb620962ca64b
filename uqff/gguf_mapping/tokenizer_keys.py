"""From a checkpoint's tokenizer files to a GGUF's keys."""

import re
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

from uqff.architectures.settings import Settings
from uqff.core.model import Assets
from uqff.errors import UnsupportedError, locate_errors, quote, warn
from uqff.formats.gguf.schemas import Metadata
from uqff.formats.jsontext import check_nesting, parse_object
from uqff.gguf_mapping.splitters import Step, splitter_of, steps_of

PREFIX, TEMPLATE = "tokenizer.ggml", "tokenizer.chat_template"
SPACE = "\u2581"
ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "sep": "seperator",
    "mask": "mask",
}  # sic
MORE_ENDS = ("eot", "eom")
PREPEND: Step = {"type": "Prepend", "prepend": SPACE}
REPLACE: Step = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
"""In a file named phi3, llama.cpp drops the white space after every special token but these."""

_NEVER_MERGED = -1e9
_BYTE = re.compile("<0x[0-9A-F]{2}>")

Json = dict[str, Any]


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def refusal(cause: str) -> UnsupportedError:
    return UnsupportedError("gguf-tokenizer", cause)


def _is_id(value: Any) -> bool:
    return type(value) is int and value >= 0


def _added(tokenizer: Json) -> list[Json]:
    added = tokenizer.get("added_tokens") or []
    if not isinstance(added, list) or not all(
        isinstance(token, dict)
        and isinstance(token.get("content"), str)
        and _is_id(token.get("id"))
        for token in added
    ):
        raise refusal("its added_tokens do not each have a content and an id")
    return added


def _merges(model: Json) -> list[list[str]]:
    merges = model.get("merges", [])
    pairs = (
        [m.split(" ") if isinstance(m, str) else m for m in merges]
        if isinstance(merges, list)
        else [[]]
    )
    if not all(
        type(pair) is list and len(pair) == 2 and type(pair[0]) is type(pair[1]) is str
        for pair in pairs
    ):
        raise refusal("its merges are not all pairs of tokens")
    return pairs


def _vocabulary(vocab: Any, added: list[Json], rows: int) -> tuple[list[str], list[int]]:
    """A token and its kind for each row of the embedding."""
    if (
        not isinstance(vocab, dict)
        or not all(map(_is_id, vocab.values()))
        or len(set(vocab.values())) < len(vocab)
    ):
        raise refusal("its vocab does not give each token an id of its own")
    known = {number: (text, Kind.NORMAL) for text, number in vocab.items()}
    extra = {
        t["id"]: (t["content"], Kind.CONTROL if t.get("special") else Kind.USER_DEFINED)
        for t in added
    }
    if (last := max(known.keys() - extra.keys(), default=0)) >= rows:
        raise refusal(
            f"it has ids up to {last:,}, and the embedding has {rows:,} rows; is it another model's?"
        )
    if beyond := [text for number, (text, _) in extra.items() if number >= rows]:
        warn(
            f"the embedding has no rows for the added tokens {quote(beyond)}, so they are left out"
        )
    known |= extra
    entries = [known.get(number) or (f"[PAD{number}]", Kind.UNUSED) for number in range(rows)]
    return [text for text, _ in entries], [int(kind) for _, kind in entries]


def _put_byte_level(metadata: Metadata, tokenizer: Json, merges: list[list[str]]) -> None:
    steps, normalizers = (
        steps_of(tokenizer.get("pre_tokenizer")),
        steps_of(tokenizer.get("normalizer")),
    )
    if normalizers not in (
        [],
        [{"type": "NFC"}],
    ):  # Qwen's: text that is typed is in that form already
        raise refusal(f"llama.cpp would skip its normalizer, {quote(normalizers)}")
    if (splitter := splitter_of(steps, tokenizer["model"].get("ignore_merges") is True)) is None:
        raise refusal(f"llama.cpp's name for its pre_tokenizer is unknown: {quote(steps, 300)}")
    if any(" " in left or " " in right for left, right in merges):
        raise refusal("a merge holds a space, which GGUF puts between the two halves")
    metadata.put(f"{PREFIX}.model", "str", "gpt2")
    metadata.put(f"{PREFIX}.pre", "str", splitter.names[0])
    metadata.put_array(f"{PREFIX}.merges", "str", map(" ".join, merges))


def _adds_space(tokenizer: Json) -> bool:
    steps, normalizers = (
        steps_of(tokenizer.get("pre_tokenizer")),
        steps_of(tokenizer.get("normalizer")),
    )
    # Gemma splits at spaces after it has replaced them all.
    if normalizers in ([REPLACE], [PREPEND, REPLACE]) and all(
        s.get("pattern") == REPLACE["pattern"] for s in steps
    ):
        return PREPEND in normalizers
    if not normalizers and [(s.get("type"), s.get("replacement")) for s in steps] == [
        ("Metaspace", SPACE)
    ]:
        return (
            steps[0].get("prepend_scheme") != "never"
            and steps[0].get("add_prefix_space") is not False
        )
    raise refusal(
        f"llama.cpp has nothing like its normalizer and pre_tokenizer, {quote([*normalizers, *steps], 300)}"
    )


def _put_pieces(metadata: Metadata, tokenizer: Json, merges: list[list[str]]) -> None:
    """SentencePiece's kind. llama.cpp has no merges for it, and joins the pair whose token scores highest."""
    tokens, kinds = metadata[f"{PREFIX}.tokens"], metadata[f"{PREFIX}.token_type"]
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    for number, text in enumerate(tokens):
        if text == tokenizer["model"].get("unk_token"):
            kinds[number] = int(Kind.UNKNOWN)
        elif _BYTE.fullmatch(text):
            kinds[number] = int(Kind.BYTE)
        elif kinds[number] == Kind.USER_DEFINED and SPACE in text and text in ranks:
            kinds[number] = int(
                Kind.NORMAL
            )  # merging finds it, and only a normal token is printed with spaces
    held = set(tokens)
    for byte in range(256):  # Gemma has a tab in place of its byte
        if f"<0x{byte:02X}>" not in held and not (byte < 128 and chr(byte) in held):
            raise refusal(
                f"it falls back to bytes and has no token <0x{byte:02X}>, on which llama.cpp aborts"
            )
    metadata.put(f"{PREFIX}.model", "str", "llama")
    metadata.put(f"{PREFIX}.pre", "str", "default")
    metadata.put_array(
        f"{PREFIX}.scores",
        "f32",
        (float(-ranks[t]) if t in ranks else _NEVER_MERGED for t in tokens),
    )
    metadata.put(f"{PREFIX}.add_space_prefix", "bool", _adds_space(tokenizer))


def _put_stripping(metadata: Metadata, added: list[Json]) -> None:
    flagged = {
        t["content"] for t in added if t.get("lstrip") or t.get("rstrip") or t.get("single_word")
    }
    texts = {token["content"] for token in added}
    if {"</s>", *PHI3_KEEPS_SPACE} <= texts and flagged == texts.difference(PHI3_KEEPS_SPACE):
        metadata.put("general.name", "str", "phi3")
    elif flagged:
        warn(
            f"GGUF has no lstrip, rstrip or single_word, so ids may differ next to {quote(sorted(flagged))}"
        )


def _put_roles(
    metadata: Metadata, ids: Mapping[str, int], settings: Json, generation: Json, c: Settings
) -> None:
    def numbers(value: Any) -> list[int]:
        return [
            n for n in (value if isinstance(value, list) else [value]) if _is_id(n) and n < len(ids)
        ]

    for role, name in ROLES.items():
        token = settings.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        named = ids.get(text) if isinstance(text, str) else None
        found = [
            *numbers(named),
            *numbers(c.get(f"{role}_token_id")),
            *numbers(generation.get(f"{role}_token_id")),
        ]
        for key, number in zip(
            (name, *MORE_ENDS * (role == "eos")), dict.fromkeys(found), strict=False
        ):
            metadata.put(f"{PREFIX}.{key}_token_id", "u32", number)


def _put_ends(metadata: Metadata, tokenizer: Json, settings: Json) -> None:
    """Whether a text gets a first and a last token. The runtimes' defaults differ, so both keys are always written."""
    templates = [step.get("single") for step in steps_of(tokenizer.get("post_processor"))]
    pieces = next((single for single in templates if isinstance(single, list) and single), [None])
    for role, piece in (("bos", pieces[0]), ("eos", pieces[-1])):
        number = metadata.get(f"{PREFIX}.{role}_token_id")
        special = piece.get("SpecialToken") if isinstance(piece, dict) else None
        text = special.get("id") if isinstance(special, dict) else None
        if text is not None and (number is None or metadata[f"{PREFIX}.tokens"][number] != text):
            raise refusal(
                f"its post_processor adds {quote(text)}, and llama.cpp can only add the {role}_token"
            )
        said = settings.get(f"add_{role}_token")
        adds = said if isinstance(said, bool) and not any(templates) else text is not None
        metadata.put(f"{PREFIX}.add_{role}_token", "bool", adds and number is not None)


def _put_templates(metadata: Metadata, templates: Any) -> None:
    entries = (
        templates if isinstance(templates, list) else [{"name": "default", "template": templates}]
    )
    pairs = [
        (entry.get("name"), entry.get("template")) for entry in entries if isinstance(entry, dict)
    ]
    named = {
        re.sub("[^A-Za-z0-9]", "_", n): text
        for n, text in pairs
        if isinstance(n, str) and isinstance(text, str)
    }
    if "default" in named:
        metadata.put(TEMPLATE, "str", named.pop("default"))
    for name, text in named.items():
        metadata.put(f"{TEMPLATE}.{name}", "str", text)
    if named:
        metadata.put_array(f"{TEMPLATE}s", "str", named)


def put_tokenizer(
    metadata: Metadata, assets: Assets, c: Settings, path: Callable[[str], str]
) -> None:
    def read(name: str) -> Json:
        with locate_errors(path(name)):
            return parse_object(assets[name](), "the file") if name in assets else {}

    if "tokenizer.json" not in assets:
        raise refusal(
            "it has no tokenizer.json; load its tokenizer with transformers and save it into the folder"
        )
    tokenizer, settings = (
        read("tokenizer.json"),
        read("special_tokens_map.json") | read("tokenizer_config.json"),
    )
    with locate_errors(path("tokenizer.json")):
        check_nesting(
            [tokenizer.get(key) for key in ("normalizer", "pre_tokenizer", "post_processor")]
        )
        model, added = tokenizer.get("model"), _added(tokenizer)
        if not isinstance(model, dict) or model.get("type", "BPE") != "BPE":
            raise refusal(
                "only BPE is written to GGUF; if the engine made this file, use the original model's"
            )
        if affix := model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            raise refusal(f"llama.cpp would not mark the pieces of words with {quote(affix)}")
        tokens, kinds = _vocabulary(model.get("vocab"), added, c.get_size("vocab_size"))
        ids = {text: number for number, text in enumerate(tokens)}
        if len(ids) < len(tokens):
            twice = next(text for number, text in enumerate(tokens) if ids[text] != number)
            raise refusal(f"the token {quote(twice)} has two ids, on which llama.cpp aborts")
        metadata.put_array(f"{PREFIX}.tokens", "str", tokens)
        metadata.put_array(f"{PREFIX}.token_type", "i32", kinds)
        is_byte_level = any(
            step.get("type") == "ByteLevel" for step in steps_of(tokenizer.get("pre_tokenizer"))
        )
        put = _put_pieces if model.get("byte_fallback") and not is_byte_level else _put_byte_level
        put(metadata, tokenizer, _merges(model))
        _put_stripping(metadata, added)
        _put_roles(metadata, ids, settings, read("generation_config.json"), c)
        _put_ends(metadata, tokenizer, settings)
    # transformers prefers the file of its own to the key.
    jinja = assets["chat_template.jinja"]().decode() if "chat_template.jinja" in assets else None
    _put_templates(
        metadata,
        jinja or settings.get("chat_template") or read("chat_template.json").get("chat_template"),
    )
