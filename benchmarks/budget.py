import argparse, inspect, difflib, textwrap, itertools
from pathlib import Path
from benchmarks.texts import make_test_text, shuffle_paragraphs

_PIECE_LENGTH = 1000


def _cut(text: str) -> list[str]:
    return [text[start : start + _PIECE_LENGTH] for start in range(0, len(text), _PIECE_LENGTH)]


def _interleave(texts) -> str:
    """Take a piece of each text in turn, so that any start of the result has some of all."""
    return "\n\n".join(itertools.chain.from_iterable(zip(*map(_cut, texts), strict=False)))


def _spread(text: str, parts: int) -> str:
    """Reorder a text so that its start has pieces from all over it."""
    pieces = _cut(text)
    step = max(1, len(pieces) // parts)
    return "\n\n".join(piece for first in range(step) for piece in pieces[first::step])
