"""Reading and writing JSON objects.

Reading is stricter than Python's own. A repeated key is an error, where Python would silently keep
the last value, and every failure is a `UqffError`.
"""

import json
from collections import Counter
from typing import Any

from uqff import limits
from uqff.errors import MalformedError, quote
from uqff.formats.side_files import decode_text, explain_failure, read_side_file
from uqff.storage.source import Source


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


def parse_object(text: str | bytes, what: str, **options: Any) -> dict[str, Any]:
    """Parse a JSON object.

    Args:
        text: The JSON. Bytes may be in any encoding that `decode_text` takes.
        what: How an error message refers to the text, such as "the header".
        options: Passed on to `json.loads`. A hook refuses a value by raising `ValueError`.

    Raises:
        MalformedError: The text is not a JSON object, or it repeats a key.
        LimitError: It is nested too deeply for Python's parser.
    """
    if not isinstance(text, str):
        text = decode_text(text, what, "surrogatepass")  # as lenient as `json.loads` is with bytes
    try:
        value = json.loads(text, object_pairs_hook=_refuse_repeated_keys, **options)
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
        value = parse_object(content, "the file")
        check_nesting(value)
    return value


def format_json(value: Any) -> bytes:
    """Return the content of a JSON file as we write it: indented, and ending in a newline."""
    return (json.dumps(value, indent=2) + "\n").encode()
