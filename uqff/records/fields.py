"""The building blocks of the record schemas: named fields, payloads, and records that describe
themselves.

All of them parse and build on any stream, as construct's own classes do. Our own streams have a few
more methods, through which they learn where each field lies and avoid reading the payloads.
"""

import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import construct as cs

from uqff.core.plan import PartOf, measure_piece

_HELP_WIDTH = 88


class Field(cs.Renamed):  # type: ignore[misc]
    """A named field, with a sentence on what it holds.

    A stream that has `enter_field` and `leave_field` is told when its parsing begins and ends.
    """

    def __init__(self, name: str, schema: Any, meaning: str) -> None:
        super().__init__(schema, newname=name, newdocs=meaning)

    def _parse(self, stream: Any, context: Any, path: str) -> Any:
        if not hasattr(stream, "enter_field"):
            return super()._parse(stream, context, path)
        stream.enter_field(self.name)
        value = super()._parse(stream, context, path)
        stream.leave_field(value)
        return value


class Payload(cs.Construct):  # type: ignore[misc]
    """A run of bytes that may be very long. `length` computes its length from the other fields.

    On an ordinary stream this acts like `construct.Bytes`. Our own streams have `take_payload` or
    `put_payload`, and then only a reference to the bytes is passed, so that none are read.
    """

    def __init__(self, length: Any) -> None:
        super().__init__()
        self.length = length

    def _parse(self, stream: Any, context: Any, path: str) -> Any:
        if hasattr(stream, "take_payload"):
            return stream.take_payload(self.length(context))
        return cs.stream_read(stream, self.length(context), path)

    def _build(self, obj: Any, stream: Any, context: Any, path: str) -> Any:
        if hasattr(stream, "put_payload"):
            stream.put_payload(obj)
        else:
            cs.stream_write(stream, bytes(obj), self.length(context), path)
        return obj


def measure_payload(payload: Any) -> int:
    """Return the length of what is given to `Payload` to build."""
    return measure_piece(payload) if isinstance(payload, PartOf) else len(bytes(payload))


class Record(cs.Struct):  # type: ignore[misc]
    """A sequence of fields, which `help` lists.

    Args:
        summary: A sentence on what the record is.
        fields: Its fields, in the order of their bytes.
        check: Is given the values before they are built, and raises if they do not fit together.
    """

    def __init__(
        self, summary: str, *fields: Field, check: Callable[[Mapping[str, Any]], None] | None = None
    ) -> None:
        super().__init__(*fields)
        self._check = check
        self.__doc__ = _describe_record(summary, fields)

    def _build(self, obj: Any, stream: Any, context: Any, path: str) -> Any:
        # A stream that takes references is given the parts of views, which fit by construction.
        if self._check is not None and not hasattr(stream, "put_payload"):
            self._check(obj)
        return super()._build(obj, stream, context, path)


def _describe_record(summary: str, fields: tuple[Field, ...]) -> str:
    lines = [summary, "", "Fields, little-endian and without padding:"]
    for field in fields:
        entry = f"{field.name}: {field.docs}"
        lines += textwrap.wrap(
            entry, _HELP_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8
        )
    lines += ["", "`parse(data)` gives a dict of the fields, and `build(fields)` gives the bytes."]
    return "\n".join(lines)
