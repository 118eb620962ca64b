"""Sharded safetensors checkpoints, with the file names and the index that Hugging Face uses.

The shards of model.safetensors are named like model-00001-of-00003.safetensors. Their *index*,
model.safetensors.index.json, has a `weight_map` that gives the shard of each tensor.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from uqff.errors import ArgumentError, Findings, InvalidError, MalformedError
from uqff.formats.jsontext import format_json, read_object
from uqff.formats.safetensors.reading import Container
from uqff.storage.folder import Folder, check_inside, is_inside

SUFFIX = ".safetensors"

# Both kinds of name may carry a variant, as do model-00001-of-00002.fp16.safetensors and
# model.safetensors.index.fp16.json.
NUMBERED = re.compile(
    r"(?P<stem>.+)-(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6})(?P<suffix>(\.[^.]+)?\.safetensors)",
    re.S,
)
INDEX = re.compile(r"(?P<stem>.+)\.safetensors\.index(?P<variant>\.[^.]+)?\.json", re.S)


@dataclass(frozen=True, slots=True)
class Index:
    """The content of an index file."""

    path: str
    weight_map: Mapping[str, str]  # the name of each tensor's shard
    metadata: Mapping[str, object]

    @property
    def shards(self) -> list[str]:
        return sorted(set(self.weight_map.values()))


def read_index(folder: Folder, name: str) -> Index:
    """Read an index, and check that none of the shards that it names lies outside the folder."""
    source = folder.open(name)
    content = read_object(source)
    weight_map, metadata = content.get("weight_map"), content.get("metadata")
    if not isinstance(weight_map, dict) or not isinstance(metadata, dict | None):
        message = "a shard index needs the object weight_map, and its metadata must be an object"
        raise MalformedError("index-fields", message, file=source.name)
    for shard in weight_map.values():
        check_inside(shard, source.name)
    return Index(source.name, weight_map, metadata or {})


def list_numbered_siblings(name: str, has: Callable[[str], bool]) -> list[str] | None:
    """Return the names of all the shards in the set of `name`, or None if it is no shard's name.

    Most sets count from 1. Those that count from 0 end below the number after `of`, or else at it,
    as GPT-OSS's do.

    Args:
        name: The name of one file.
        has: Tells whether the folder holds a file.
    """
    match = NUMBERED.fullmatch(name)
    if match is None or not int(match["number"]) <= int(match["count"]) > 0:
        return None
    count, digits = int(match["count"]), len(match["number"])

    def name_shard(number: int, digits: int) -> str:
        return f"{match['stem']}-{number:0{digits}}-of-{match['count']}{match['suffix']}"

    if not match["number"].startswith("0") and has(name_shard(1, 1)):
        digits = 1  # shard 10 does not show whether the numbers are padded
    names = [name_shard(number, digits) for number in range(count + 1)]
    if not has(names[0]):
        return names[1:]
    return names if has(names[-1]) else names[:-1]


def check_index(index: Index, containers: Sequence[Container], findings: Findings) -> None:
    """Compare an index with the headers of its shards.

    A tensor that no shard holds is an error. One that is merely in another shard than the index
    says, or that the index leaves out, can still be read, and is tolerated.
    """

    def make_error(tensor: str, message: str) -> InvalidError:
        return InvalidError("index-matches", message, file=index.path, tensor=tensor)

    readable_shards = {container.name for container in containers}
    holders = {name: container.name for container in containers for name in container.entries}
    for name, listed_shard in index.weight_map.items():
        holder = holders.get(name)
        if holder == listed_shard or listed_shard not in readable_shards:
            continue
        listed = f"it is listed under {listed_shard}"
        if holder is None:
            findings.fail(make_error(name, f"{listed}, and no shard holds it"))
        else:
            findings.tolerate(make_error(name, f"{listed}, and it is in {holder}"))
    for name in sorted(holders.keys() - index.weight_map.keys()):
        message = f"it is in {holders[name]}, and the index does not list it"
        findings.tolerate(make_error(name, message))


def _remove_suffix(name: str) -> str:
    """Remove ".safetensors", in whatever letter case the name has it."""
    return name[: -len(SUFFIX)]


def name_index(name: str) -> str:
    """Return the name of the index that stands for the file `name` when that is sharded."""
    return f"{_remove_suffix(name)}{SUFFIX}.index.json"


def name_shards(name: str, count: int) -> list[str]:
    """Return the names that the file `name` gets as `count` shards. A single one keeps the name."""
    if count == 1:
        return [name]
    if count > 1 and not is_inside(name):
        raise ArgumentError(
            f"no index may list shards of {name!r}; "
            "choose a name without a drive or control characters"
        )
    stem = _remove_suffix(name)
    return [f"{stem}-{number:05}-of-{count:05}{SUFFIX}" for number in range(1, count + 1)]


def find_earlier_save(name: str, present: Iterable[str]) -> list[str]:
    """Return those of the `present` files that a save as `name` may have left, sharded or not."""
    shard_name = re.compile(re.escape(_remove_suffix(name)) + r"-[0-9]{5}-of-[0-9]{5}\.safetensors")
    fixed_names = (name, name_index(name))
    return [file for file in present if file in fixed_names or shard_name.fullmatch(file)]


def build_index(
    shards: Mapping[str, Iterable[str]], total_size: int, metadata: Mapping[str, object]
) -> bytes:
    """Return the content of an index file.

    Args:
        shards: The names of the tensors in each shard.
        total_size: The bytes of all payloads together.
        metadata: Further keys for the index's own metadata.
    """
    placements = [(tensor, shard) for shard, tensors in shards.items() for tensor in tensors]
    index = {
        "metadata": {**metadata, "total_size": total_size},
        "weight_map": dict(sorted(placements)),
    }
    return format_json(index)
