"""JSON, more strictly than Python reads it: a repeated key is an error, not a silent choice."""

import json
from collections import Counter
from typing import Any

from uqff import limits
from uqff.errors import MalformedError, locate_errors, quote
from uqff.formats.impostors import diagnose_impostor
from uqff.formats.side_files import read_side_file
from uqff.storage.source import Source


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise MalformedError("json-unique-keys", f"the key {quote(key)} appears more than once")
    return result


def check_nesting(value: Any) -> None:
    level, depth = [value], 0
    while level := [inner for inner in level if isinstance(inner, dict | list)]:
        depth += 1
        limits.NESTING.check(depth)
        level = [
            inner
            for outer in level
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]


def parse_object(text: str | bytes, what: str, **options: Any) -> dict[str, Any]:
    """Parse a JSON object. Bytes may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        value = json.loads(text, object_pairs_hook=unique_keys, **options)
    except RecursionError:
        raise limits.NESTING.make_error() from None
    except UnicodeError as error:
        raise MalformedError(
            "json-valid", f"{what} is not UTF-8 text ({error}); save it as UTF-8"
        ) from None
    except ValueError as error:
        raise MalformedError("json-valid", f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise MalformedError("json-valid", f"{what} is {quote(value, 40)}, not a JSON object")
    return value


def read_object(source: Source) -> dict[str, Any]:
    """Read a config, an index or a report."""
    content = read_side_file(source)
    try:
        with locate_errors(source.name):
            value = parse_object(content, "the file")
            check_nesting(value)
    except MalformedError as error:
        raise diagnose_impostor(content[:64], source.name) or error from None
    return value


def format_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()
