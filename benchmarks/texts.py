"""Texts that come with Python: one to calibrate a model on, and others to judge it by."""

import hashlib
import importlib
import inspect
from pydoc_data.topics import topics

_CALIBRATION_MODULES = (
    "argparse asyncio calendar difflib email.message http.client logging mailbox smtplib statistics"
)
_CODE_MODULES = "fractions shutil tarfile tokenize"


def make_test_text() -> str:
    """Return Python's language reference."""
    return "\n\n".join(_list_paragraphs([topics[name] for name in sorted(topics)]))


def make_code_text() -> str:
    """Return source code of the standard library."""
    modules = map(importlib.import_module, _CODE_MODULES.split())
    return "\n\n".join(map(inspect.getsource, modules))


def make_calibration_text() -> str:
    """Return docstrings of the standard library, shuffled, since only their start may be used."""
    modules = [importlib.import_module(name) for name in _CALIBRATION_MODULES.split()]
    owners = [
        item
        for module in modules
        for item in (module, *vars(module).values())
        if callable(item) or item is module
    ]
    return shuffle_paragraphs("\n\n".join(inspect.getdoc(owner) or "" for owner in owners))


def shuffle_paragraphs(text: str) -> str:
    """Put a text's paragraphs into an order that is arbitrary, and the same in every run."""
    return _join_shuffled(_list_paragraphs([text]))


def shuffle_pieces(text: str, length: int) -> str:
    """The same for pieces of so many characters, which keep more of their context."""
    pieces = [text[start : start + length] for start in range(0, len(text), length)]
    return _join_shuffled(pieces)


def _join_shuffled(pieces: list[str]) -> str:
    return "\n\n".join(sorted(pieces, key=lambda piece: hashlib.sha256(piece.encode()).digest()))


def _list_paragraphs(texts: list[str]) -> list[str]:
    """Return the paragraphs of some texts, each only once."""
    return list(dict.fromkeys(paragraph for text in texts for paragraph in text.split("\n\n")))
