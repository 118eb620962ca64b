"""Finding where each member of a header's JSON lies, which a JSON parser does not tell.

Only the reporting of faults and the map of a file's bytes need this. The JSON may be broken.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from uqff.errors import UqffError

_DECODER = json.JSONDecoder()
_OPENING = re.compile(r"[ \t\r\n]*\{[ \t\r\n]*")
_COLON = re.compile(r"[ \t\r\n]*:[ \t\r\n]*")
_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*")


class Member(NamedTuple):
    """A key of a JSON object with its value. The positions count bytes."""

    name: str
    start: int  # the opening quote of the key
    value_start: int
    stop: int  # just past the value


def _decode_bytewise(content: bytes) -> str:
    """Give each byte one character. JSON's syntax is ASCII, so this keeps its structure."""
    return content.decode("latin-1")


def list_members(content: bytes, start: int = 0) -> Iterator[Member]:
    """Yield the members of the object at `start`, up to its end or its first fault."""
    text = _decode_bytewise(content)
    separator = _OPENING.match(text, start)
    while separator and text.startswith('"', separator.end()):
        key_start = separator.end()
        try:
            _, key_stop = _DECODER.raw_decode(text, key_start)
            name = json.loads(content[key_start:key_stop].decode(errors="replace"))
            if not (colon := _COLON.match(text, key_stop)):
                return
            _, stop = _DECODER.raw_decode(text, colon.end())
        except (ValueError, RecursionError):
            return
        yield Member(name, key_start, colon.end(), stop)
        separator = _COMMA.match(text, stop)


def _find_syntax_error(content: bytes) -> int:
    try:
        json.loads(_decode_bytewise(content))
    except (ValueError, RecursionError) as error:
        return min(getattr(error, "pos", 0), max(len(content) - 1, 0))
    return 0


def _find_repeated_member(content: bytes) -> int:
    seen = set()
    for member in list_members(content):
        if member.name in seen:
            return member.start
        seen.add(member.name)
    return 0


def find_member(content: bytes, name: str) -> int:
    """Return where the member of this name starts, or 0 if the object has none."""
    return next((member.start for member in list_members(content) if member.name == name), 0)


def find_header_fault(content: bytes, error: UqffError) -> int:
    """Return where in a header's JSON an error lies. 0 stands for the header as a whole."""
    if error.tensor is not None:
        return find_member(content, error.tensor)
    if error.rule == "metadata-strings":
        return find_member(content, "__metadata__")
    if error.rule == "json-valid":
        return _find_syntax_error(content)
    if error.rule == "json-unique-keys":
        return _find_repeated_member(content)
    return 0
