"""A byte-level tokenizer of any size, for generated models."""

import itertools
from typing import Any

from uqff.architectures.example import BEGIN_ID, END_ID, SPECIAL_TOKENS, UNKNOWN_ID

MIN_VOCAB = len(SPECIAL_TOKENS) + 256

_LETTERS = "etaoinshrdlu"
_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def _alphabet() -> list[str]:
    """GPT-2's spelling of the bytes: the printable ones as themselves, then the other 68 from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    return [chr(code) for code in (*printable, *range(0x100, 0x200 - len(printable)))]


def tokenizer_files(vocab_size: int) -> dict[str, dict[str, Any]]:
    """The content of each JSON file. After the bytes come merges of common letters, then unused tokens."""
    merges = list(itertools.product("\u0120" + _LETTERS, _LETTERS))[: vocab_size - MIN_VOCAB]
    tokens = [*SPECIAL_TOKENS, *_alphabet(), *map("".join, merges)]
    tokens += [f"[spare{number}]" for number in range(len(tokens), vocab_size)]
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    flags = {
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": True,
    }
    return {
        "tokenizer.json": {
            "version": "1.0",
            "truncation": None,
            "padding": None,
            "added_tokens": [
                {"id": number, "content": text, **flags}
                for number, text in enumerate(SPECIAL_TOKENS)
            ],
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "post_processor": None,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "byte_fallback": False,
                "vocab": {text: number for number, text in enumerate(tokens)},
                "merges": [" ".join(pair) for pair in merges],
            },
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "unk_token": SPECIAL_TOKENS[UNKNOWN_ID],
            "bos_token": SPECIAL_TOKENS[BEGIN_ID],
            "eos_token": SPECIAL_TOKENS[END_ID],
            "chat_template": _TEMPLATE,
        },
        "generation_config.json": {"bos_token_id": BEGIN_ID, "eos_token_id": END_ID},
    }
