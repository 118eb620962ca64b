"""A model in several GGUF files. Each is whole, and they find each other by name."""

import re
from collections.abc import Sequence

from uqff import limits
from uqff.core.view import View
from uqff.errors import Findings, InvalidError, quote
from uqff.formats.containers import make_missing_shard_error
from uqff.formats.gguf.reading import Gguf, read_gguf
from uqff.formats.gguf.schemas import SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS
from uqff.storage.folder import Folder

SUFFIX = ".gguf"
NUMBERED = re.compile(
    r"(?P<stem>.+)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<suffix>\.gguf)", re.S | re.I
)


def part_name(stem: str, index: int, count: int, suffix: str = SUFFIX) -> str:
    return f"{stem}-{index + 1:05}-of-{count:05}{suffix}"


def _number(part: Gguf, key: str, otherwise: int) -> int:
    value = part.metadata.get(key, otherwise)
    if type(value) is not int or value < 0:
        raise InvalidError(
            "gguf-split", f"{key} is {quote(value)}, not a count", file=part.source.name
        )
    return value


def _names(given: Gguf) -> list[str]:
    count = _number(given, SPLIT_COUNT, 1)
    if count <= 1:  # merging leaves the keys behind, with a count of 0
        return [given.name]
    limits.SHARD_COUNT.check(count, file=given.source.name)
    match = NUMBERED.fullmatch(given.name)
    if match is None:
        message = f"it is one of {count} parts; keep them all in one folder, named like {part_name('model', 0, count)}"
        raise InvalidError("shards-complete", message, file=given.source.name)
    if int(match["count"]) != count or not 0 < int(match["number"]) <= count:
        message = f"its name does not fit its {SPLIT_COUNT} of {count}; give the parts their own names back"
        raise InvalidError("gguf-split", message, file=given.source.name)
    return [part_name(match["stem"], index, count, match["suffix"]) for index in range(count)]


def read_parts(folder: Folder, name: str, findings: Findings) -> list[Gguf]:
    """The set that one file belongs to. While findings are collected, the result leaves out parts that fail."""
    given = read_gguf(folder.open(name), name, findings)
    if len(names := _names(given)) == 1:
        return [given]
    folder.prefetch(names)
    parts = []
    for index, other in enumerate(names):
        with findings.guard():
            if not folder.has(other):
                raise make_missing_shard_error(folder, other, len(names))
            part = given if other == name else read_gguf(folder.open(other), other, findings)
            number, count = _number(part, SPLIT_NUMBER, 0), _number(part, SPLIT_COUNT, 1)
            if (number, count) != (index, len(names)):
                message = f"its keys make it part {number + 1} of {count}, and its name {index + 1} of {len(names)}"
                raise InvalidError("gguf-split", message, file=part.source.name)
            parts.append(part)
    held = sum(len(part.views) for part in parts)
    for part in parts if len(parts) == len(names) else ():
        with findings.guard():
            if (declared := _number(part, SPLIT_TENSORS, held)) != held:
                message = f"it counts {declared} tensors, and the parts hold {held}; are they from one model?"
                raise InvalidError("gguf-split", message, file=part.source.name)
    return parts


def merge_parts(parts: Sequence[Gguf], findings: Findings) -> dict[str, View]:
    views: dict[str, View] = {}
    for part in parts:
        for name in sorted(views.keys() & part.views.keys()):
            message = f"it is also in {views[name].file}"
            findings.fail(InvalidError("names-unique", message, file=part.source.name, tensor=name))
        views.update(part.views)
    return views
