"""Reading and writing JSON objects.

Reading is stricter than Python's own. A key that is repeated with another value is an error, where
Python would silently keep the last, and every failure is a `UqffError`. Python also reads and
writes `Infinity` and `NaN`, which JSON lacks. We read them, and never write them.
"""

import json
import math
import re
from collections import Counter
from typing import Any

from uqff import limits
from uqff.errors import MalformedError, quote
from uqff.formats.side_files import decode_text, explain_failure, read_side_file
from uqff.storage.source import Source

# In indented JSON, a line can end like this only outside a string.
_BARE_INFINITY = re.compile(r"Infinity(?=,?$)", re.MULTILINE)
_BARE_NAN = re.compile(r"NaN(?=,?$)", re.MULTILINE)


def _refuse_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if value is not members[key] and value != members[key]:
                message = f"the key {quote(key)} appears more than once, with different values"
                raise MalformedError("json-unique-keys", message)
    return members


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise MalformedError("json-unique-keys", f"the key {quote(key)} appears more than once")
    return members


def check_nesting(value: Any) -> None:
    """Refuse a parsed value that is nested so deeply that recursive code could not walk it."""
    collections = [value] if isinstance(value, dict | list) else []
    depth = 0
    while collections:
        depth += 1
        limits.NESTING.check(depth)
        collections = [
            member
            for collection in collections
            for member in (collection.values() if isinstance(collection, dict) else collection)
            if isinstance(member, dict | list)
        ]


def parse_object(
    text: str | bytes, what: str, *, is_side_file: bool = False, **options: Any
) -> dict[str, Any]:
    """Parse a JSON object.

    Args:
        text: The JSON. Bytes may be in any encoding that `decode_text` takes.
        what: How an error message refers to the text, such as "the header".
        is_side_file: People edit such files, so a key may be repeated with the same value.
        options: Passed on to `json.loads`. A hook refuses a value by raising `ValueError`.

    Raises:
        MalformedError: The text is not a JSON object, or it repeats a key.
        LimitError: It is nested too deeply for Python's parser.
    """
    if not isinstance(text, str):
        text = decode_text(text, what, "surrogatepass")  # as lenient as `json.loads` is with bytes
    make_object = _refuse_conflicting_keys if is_side_file else _refuse_repeated_keys
    try:
        value = json.loads(text, object_pairs_hook=make_object, **options)
    except RecursionError:
        raise limits.NESTING.make_error() from None
    except ValueError as error:
        raise MalformedError("json-valid", f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise MalformedError("json-valid", f"{what} is {quote(value, 40)}, not a JSON object")
    return value


def read_object(source: Source) -> dict[str, Any]:
    """Read a file that holds one JSON object, such as a config, a shard index or a report."""
    content = read_side_file(source)
    with explain_failure(content, source.name):
        value = parse_object(content, "the file", is_side_file=True)
        check_nesting(value)
    return value


def format_json(value: Any) -> bytes:
    """Return the content of a JSON file as we write it: indented, and ending in a newline.

    Infinity becomes a number too large for a float, which Python reads as infinity again.
    """
    text = _BARE_INFINITY.sub("1e999", json.dumps(value, indent=2))
    return (_BARE_NAN.sub('{"__float__": "NaN"}', text) + "\n").encode()


def tag_non_finite(value: Any) -> Any:
    """Spell infinities and NaN as transformers 5 does, for a reader that refuses even 1e999."""
    if isinstance(value, dict):
        return {key: tag_non_finite(member) for key, member in value.items()}
    if isinstance(value, list):
        return [tag_non_finite(member) for member in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}
    return value


def list_non_finite_keys(content: dict[str, Any]) -> list[str]:
    """Return the keys of an object whose values hold an infinity or NaN, at any depth."""
    return [key for key, value in content.items() if tag_non_finite(value) != value]
