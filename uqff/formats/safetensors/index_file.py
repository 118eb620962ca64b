"""Sharded safetensors checkpoints, with Hugging Face's file names and index."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from uqff.errors import ArgumentError, Findings, InvalidError, MalformedError
from uqff.formats.jsontext import format_json, read_object
from uqff.formats.safetensors.reading import Container
from uqff.storage.folder import Folder, check_inside, is_inside

SUFFIX = ".safetensors"
NUMBERED = re.compile(
    r"(?P<stem>.+)-(?P<number>\d{5,6})-of-(?P<count>\d{5,6})(?P<suffix>(\.[^.]+)?\.safetensors)",
    re.S,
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
    weight_map, metadata = content.get("weight_map"), content.get("metadata")
    if not isinstance(weight_map, dict) or not isinstance(metadata, dict | None):
        message = "a shard index needs the object weight_map, and its metadata must be an object"
        raise MalformedError("index-fields", message, file=source.name)
    for shard in weight_map.values():
        check_inside(shard, source.name)
    return Index(source.name, weight_map, metadata or {})


def list_numbered_siblings(name: str) -> list[str] | None:
    """All the names of the set that a name like model-00002-of-00003.safetensors belongs to."""
    match = NUMBERED.fullmatch(name)
    if match is None or not 0 < int(match["number"]) <= int(match["count"]):
        return None
    stem, width, count, suffix = (
        match["stem"],
        len(match["number"]),
        match["count"],
        match["suffix"],
    )
    return [f"{stem}-{number:0{width}}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def check_index(index: Index, containers: Sequence[Container], findings: Findings) -> None:
    """Hold the index and the headers to each other. Only a tensor that is nowhere stops the reading."""
    read = {container.name for container in containers}
    holder = {name: container.name for container in containers for name in container.entries}
    for name, shard in index.weight_map.items():
        if shard in read and holder.get(name) != shard:
            where = f"it is in {holder[name]}" if name in holder else "no shard holds it"
            error = InvalidError(
                "index-matches",
                f"it is listed under {shard}, and {where}",
                file=index.path,
                tensor=name,
            )
            (findings.tolerate if name in holder else findings.fail)(error)
    for name in sorted(holder.keys() - index.weight_map.keys()):
        message = f"it is in {holder[name]}, and the index does not list it"
        findings.tolerate(InvalidError("index-matches", message, file=index.path, tensor=name))


def name_index(name: str) -> str:
    """The index that stands for the file `name` when that is cut into shards."""
    return f"{name[: -len(SUFFIX)]}{SUFFIX}.index.json"


def name_shards(name: str, count: int) -> list[str]:
    """What the file `name` is called when it is cut into `count` shards."""
    stem = name[: -len(SUFFIX)]
    if count > 1 and not is_inside(name):
        raise ArgumentError(
            f"no index may list shards of {name!r}; choose a name without a drive or control characters"
        )
    return (
        [name]
        if count == 1
        else [f"{stem}-{number:05}-of-{count:05}{SUFFIX}" for number in range(1, count + 1)]
    )


def find_earlier_save(name: str, present: Iterable[str]) -> list[str]:
    """Those of a folder's files that a save as `name` may have left, with any number of shards."""
    shard = re.compile(rf"{re.escape(name[: -len(SUFFIX)])}-[0-9]{{5}}-of-[0-9]{{5}}\.safetensors")
    return [
        other for other in present if other in (name, name_index(name)) or shard.fullmatch(other)
    ]


def build_index(
    shards: Mapping[str, Iterable[str]], total_size: int, metadata: Mapping[str, object]
) -> bytes:
    """The index of shards that hold these tensors, whose payloads add up to `total_size`."""
    weight_map = sorted((tensor, shard) for shard, tensors in shards.items() for tensor in tensors)
    return format_json(
        {"metadata": {**metadata, "total_size": total_size}, "weight_map": dict(weight_map)}
    )
