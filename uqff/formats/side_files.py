"""Reading side files: the small files, such as a config or a tokenizer, that lie beside weights.

This is the one place where their bytes become text.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from uqff import limits
from uqff.errors import MalformedError, locate_errors
from uqff.formats.impostors import diagnose_impostor
from uqff.storage.source import Source


def read_side_file(source: Source) -> bytes:
    """Read a whole side file, unless it is too large to be one."""
    limits.JSON_NBYTES.check(source.size, file=source.name)
    return source.read_bytes(0, source.size)


def decode_text(content: bytes, what: str, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop the byte-order mark if there is one.

    Args:
        content: The bytes of the file.
        what: How an error message refers to the content, such as "the file".
        errors: The error handler, as for `bytes.decode`.

    Raises:
        MalformedError: The bytes are not text in any of these encodings.
    """
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeError as error:
        message = f"{what} is not UTF-8 text ({error}); save it as UTF-8"
        raise MalformedError("json-valid", message) from None


@contextmanager
def explain_failure(content: bytes, file: str) -> Iterator[None]:
    """Name the file in any error from parsing `content`.

    If the content is something else altogether, such as a web page, the error says that instead.
    """
    try:
        with locate_errors(file):
            yield
    except MalformedError as error:
        raise diagnose_impostor(content, file) or error from None
