"""What both directions of the mapping know of tokenizers.

`tokenizer_keys` goes from a checkpoint's tokenizer files to a GGUF's keys, and `tokenizer_files`
goes back. Both handle two kinds of BPE:

- *Byte-level* BPE, which GGUF calls "gpt2", spells each byte as a character and merges by a list.
- *SentencePiece* BPE, which GGUF calls "llama", spells a space as U+2581, merges by the tokens'
  scores, and falls back to a token for each byte.
"""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, TypeAlias

from uqff.errors import UnsupportedError
from uqff.gguf_mapping.splitters import Step

Json: TypeAlias = dict[str, Any]

PREFIX = "tokenizer.ggml"
TEMPLATE_KEY = "tokenizer.chat_template"
TEMPLATE_NAMES_KEY = "tokenizer.chat_templates"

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

PHI3_NAME = re.compile("phi-?3", re.IGNORECASE | re.ASCII)
PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")
"""In a file named phi3, llama.cpp drops the white space after every special token but these."""

PHI3_TOKENS = ("</s>", *PHI3_KEEPS_SPACE)
"""Such a file must have all of these."""


class TokenKind(IntEnum):
    """The values in `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def is_named_phi3(metadata: Mapping[str, Any]) -> bool:
    """Tell whether llama.cpp takes a file for one of Phi-3, which it does by the model's name."""
    return PHI3_NAME.search(str(metadata.get("general.name"))) is not None


def make_tokenizer_error(cause: str) -> UnsupportedError:
    """Build the error for a tokenizer that the other format cannot hold."""
    return UnsupportedError("gguf-tokenizer", cause)
