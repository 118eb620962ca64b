"""What both directions of the mapping know of tokenizers.

`tokenizer_keys` goes from a checkpoint's tokenizer files to a GGUF's keys, and `tokenizer_files`
goes back. Both handle two kinds of BPE:

- *Byte-level* BPE, which GGUF calls "gpt2", spells each byte as a character and merges by a list.
- *SentencePiece* BPE, which GGUF calls "llama", spells a space as U+2581, merges by the tokens'
  scores, and falls back to a token for each byte.
"""

from enum import IntEnum
from typing import Any, TypeAlias

from uqff.errors import UnsupportedError
from uqff.gguf_mapping.splitters import Step

Json: TypeAlias = dict[str, Any]

PREFIX = "tokenizer.ggml"
TEMPLATE_KEY = "tokenizer.chat_template"

SPECIAL_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "sep": "seperator",  # GGUF really spells it so.
    "mask": "mask",
}
"""GGUF's name for each role of a special token, by transformers' name for it."""

END_ROLES = ("eos", "eot", "eom")
"""GGUF's roles for tokens that end a generation: the end of the text, a turn and a message."""

SPACE_MARK = "\u2581"
PREPEND_SPACE: Step = {"type": "Prepend", "prepend": SPACE_MARK}
REPLACE_SPACES: Step = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}

PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
"""In a file named phi3, llama.cpp drops the white space after every special token but these."""


class TokenKind(IntEnum):
    """The values in `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def make_tokenizer_error(cause: str) -> UnsupportedError:
    """Build the error for a tokenizer that the other format cannot hold."""
    return UnsupportedError("gguf-tokenizer", cause)
