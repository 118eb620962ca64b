"""The arguments that `calibrate` and `evaluate` share: the texts, and how they are cut."""

import os
from collections.abc import Iterable
from typing import TypeAlias

from uqff.errors import ArgumentError
from uqff.spelling import make_path

Texts: TypeAlias = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

DEFAULT_CONTEXT = 512
MIN_TOKENS = 2  # one to predict from, and one to predict


def read_texts(texts: Texts) -> dict[str, str]:
    """Return the content of each text file, by its path."""
    contents = {}
    for path in map(make_path, [texts] if isinstance(texts, str | os.PathLike) else texts):
        try:
            contents[str(path)] = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            message = f"{path} is not UTF-8 text (at byte {error.start:,}); save it as UTF-8"
            raise ArgumentError(message) from None
        if not contents[str(path)].strip():
            raise ArgumentError(f"{path} holds no text")
    return contents


def check_counts(tokens: int | None, context: int | None) -> None:
    """Refuse a number of tokens, or a length of windows, that nothing can be measured on."""
    for name, count in (("tokens", tokens), ("context", context)):
        if count is not None and count < MIN_TOKENS:
            raise ArgumentError(f"--{name} ({name}=) must be at least {MIN_TOKENS}, not {count}")
