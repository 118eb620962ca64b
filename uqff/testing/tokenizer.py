"""A byte-level BPE tokenizer with a vocabulary of any size, for generated models.

The vocabulary holds the special tokens, then the 256 bytes, then merges of two common letters.
Tokens that no text produces fill whatever room is left.
"""

import itertools
from typing import Any

from uqff.architectures.example import BEGIN_ID, END_ID, SPECIAL_TOKENS, UNKNOWN_ID

MIN_VOCAB = len(SPECIAL_TOKENS) + 256

_COMMON_LETTERS = "etaoinshrdlu"
_SPACE = "\u0120"  # This is how a byte-level vocabulary spells a space.
_CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": True,
}
_SPECIAL_TOKEN_FLAGS = {
    "single_word": False,
    "lstrip": False,
    "rstrip": False,
    "normalized": False,
    "special": True,
}


def make_tokenizer_files(vocab_size: int) -> dict[str, dict[str, Any]]:
    """Return the content of each of the tokenizer's JSON files, by the file's name."""
    return {
        "tokenizer.json": _make_tokenizer(vocab_size),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "unk_token": SPECIAL_TOKENS[UNKNOWN_ID],
            "bos_token": SPECIAL_TOKENS[BEGIN_ID],
            "eos_token": SPECIAL_TOKENS[END_ID],
            "chat_template": _CHAT_TEMPLATE,
        },
        "generation_config.json": {"bos_token_id": BEGIN_ID, "eos_token_id": END_ID},
    }


def _make_tokenizer(vocab_size: int) -> dict[str, Any]:
    letter_pairs = list(itertools.product(_SPACE + _COMMON_LETTERS, _COMMON_LETTERS))
    merges = letter_pairs[: vocab_size - MIN_VOCAB]
    tokens = [*SPECIAL_TOKENS, *_spell_bytes(), *(left + right for left, right in merges)]
    tokens += [f"[spare{number}]" for number in range(len(tokens), vocab_size)]
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [
            {"id": number, "content": text, **_SPECIAL_TOKEN_FLAGS}
            for number, text in enumerate(SPECIAL_TOKENS)
        ],
        "normalizer": None,
        "pre_tokenizer": _BYTE_LEVEL,
        "post_processor": None,
        "decoder": _BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "byte_fallback": False,
            "vocab": {text: number for number, text in enumerate(tokens)},
            "merges": [" ".join(pair) for pair in merges],
        },
    }


def _spell_bytes() -> list[str]:
    """Return GPT-2's character for each byte.

    The printable bytes come first and stand for themselves. The other 68 follow, from U+0100 on.
    """
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    stand_ins = range(0x100, 0x100 + 256 - len(printable))
    return [chr(code) for code in (*printable, *stand_ins)]
