"""Two texts that come with Python: one to calibrate a model on, and another to judge it by."""

import hashlib
import importlib
import inspect
from pydoc_data.topics import topics

_CALIBRATION_MODULES = (
    "argparse asyncio calendar difflib email.message http.client logging mailbox smtplib statistics"
)


def make_test_text() -> str:
    """Return Python's language reference."""
    return "\n\n".join(_list_paragraphs([topics[name] for name in sorted(topics)]))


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
    paragraphs = _list_paragraphs([text])
    paragraphs.sort(key=lambda paragraph: hashlib.sha256(paragraph.encode()).digest())
    return "\n\n".join(paragraphs)


def _list_paragraphs(texts: list[str]) -> list[str]:
    """Return the paragraphs of some texts, each only once."""
    return list(dict.fromkeys(paragraph for text in texts for paragraph in text.split("\n\n")))
