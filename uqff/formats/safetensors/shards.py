"""Sharded safetensors checkpoints, with Hugging Face's file names and index."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from uqff.errors import Findings, InvalidError, MalformedError
from uqff.formats.jsontext import read_object
from uqff.formats.safetensors.reading import Container
from uqff.storage.folder import Folder, check_inside

SUFFIX = ".safetensors"
NUMBERED = re.compile(
    r"(?P<stem>.+)-(?P<number>\d{5,6})-of-(?P<count>\d{5,6})(?P<suffix>(\.[^.]+)?\.safetensors)", re.S
)
INDEX = re.compile(r"(?P<stem>.+)\.safetensors\.index(?P<variant>\.[^.]+)?\.json", re.S)


@dataclass(frozen=True, slots=True)
class Index:
    path: str
    weight_map: Mapping[str, str]
    metadata: Mapping[str, object]

    @property
    def shards(self) -> list[str]:
        return sorted(set(self.weight_map.values()))


def read_index(folder: Folder, name: str) -> Index:
    source = folder.open(name)
    content = read_object(source)
    weight_map, metadata = content.get("weight_map"), content.get("metadata") or {}
    if not isinstance(weight_map, dict) or not isinstance(metadata, dict):
        message = "a shard index needs the object weight_map, and its metadata must be an object"
        raise MalformedError("index-fields", message, file=source.name)
    for shard in weight_map.values():
        check_inside(shard, source.name)
    return Index(source.name, weight_map, metadata)


def numbered_siblings(name: str) -> list[str] | None:
    """All the names of the set that a name like model-00002-of-00003.safetensors belongs to."""
    match = NUMBERED.fullmatch(name)
    if match is None or not 0 < int(match["number"]) <= int(match["count"]):
        return None
    stem, width, count, suffix = match["stem"], len(match["number"]), match["count"], match["suffix"]
    return [f"{stem}-{number:0{width}}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def check_index(index: Index, containers: Sequence[Container], findings: Findings) -> None:
    """Hold the index and the headers to each other. Only a tensor that is nowhere stops the reading."""
    read = {container.name for container in containers}
    holder = {name: container.name for container in containers for name in container.entries}
    for name, shard in index.weight_map.items():
        if shard in read and holder.get(name) != shard:
            where = f"it is in {holder[name]}" if name in holder else "no shard holds it"
            error = InvalidError(
                "index-matches", f"it is listed under {shard}, and {where}", file=index.path, tensor=name
            )
            (findings.tolerate if name in holder else findings.fail)(error)
    for name in sorted(holder.keys() - index.weight_map.keys()):
        message = f"it is in {holder[name]}, and the index does not list it"
        findings.tolerate(InvalidError("index-matches", message, file=index.path, tensor=name))
