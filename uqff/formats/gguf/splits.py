"""Reading a GGUF model that is split into shards.

Each shard is a complete GGUF file. The shards find each other by name, as in
model-00002-of-00003.gguf, and each repeats its number and their count in its `split.*` keys. The
messages here call a shard a "part".
"""

from collections.abc import Iterable, Sequence

from uqff import limits
from uqff.core.view import View
from uqff.errors import Findings, InvalidError, quote
from uqff.formats.containers import make_missing_shard_error
from uqff.formats.gguf.identity import NUMBERED, SUFFIX
from uqff.formats.gguf.reading import Gguf, read_gguf
from uqff.formats.gguf.schemas import SPLIT_COUNT, SPLIT_NUMBER, SPLIT_TENSORS
from uqff.storage.folder import Folder


def name_shard(stem: str, index: int, count: int, suffix: str = SUFFIX) -> str:
    """Return the file name of a shard. `index` counts from 0, and the name from 1."""
    return f"{stem}-{index + 1:05}-of-{count:05}{suffix}"


def find_earlier_save(name: str, present: Iterable[str]) -> list[str]:
    """Return those of the `present` files that a save as `name` may have left, split or not."""
    stem = name[: -len(SUFFIX)]

    def is_part(file: str) -> bool:
        match = NUMBERED.fullmatch(file)
        return match is not None and match["stem"] == stem

    return [file for file in present if file == name or is_part(file)]


def _read_count(shard: Gguf, key: str, default: int) -> int:
    value = shard.metadata.get(key, default)
    if type(value) is not int or value < 0:
        message = f"{key} is {quote(value)}, not a count"
        raise InvalidError("gguf-split", message, file=shard.source.name)
    return value


def _list_shard_names(shard: Gguf) -> list[str]:
    """Return the names of all the shards of the model that this one belongs to."""
    file = shard.source.name
    count = _read_count(shard, SPLIT_COUNT, default=1)
    if count <= 1:  # when llama.cpp merges shards, it leaves the key behind with a count of 0
        return [shard.name]
    limits.SHARD_COUNT.check(count, file=file)
    match = NUMBERED.fullmatch(shard.name)
    if match is None:
        example = name_shard("model", 0, count)
        message = f"it is one of {count} parts; keep them all in one folder, named like {example}"
        raise InvalidError("shards-complete", message, file=file)
    if int(match["count"]) != count or not 0 < int(match["number"]) <= count:
        message = (
            f"its name does not fit its {SPLIT_COUNT} of {count}; "
            "give the parts their own names back"
        )
        raise InvalidError("gguf-split", message, file=file)
    return [name_shard(match["stem"], index, count, match["suffix"]) for index in range(count)]


def _check_position(shard: Gguf, index: int, count: int) -> None:
    """Check that a shard's keys give it the same place in the set as its name does."""
    declared_index = _read_count(shard, SPLIT_NUMBER, default=0)
    declared_count = _read_count(shard, SPLIT_COUNT, default=1)
    if (declared_index, declared_count) != (index, count):
        message = (
            f"its keys make it part {declared_index + 1} of {declared_count}, "
            f"and its name {index + 1} of {count}"
        )
        raise InvalidError("gguf-split", message, file=shard.source.name)


def _check_tensor_count(shards: Sequence[Gguf], findings: Findings) -> None:
    total = sum(len(shard.views) for shard in shards)
    for shard in shards:
        with findings.guard():
            declared = _read_count(shard, SPLIT_TENSORS, default=total)
            if declared != total:
                message = (
                    f"it counts {declared} tensors, and the parts hold {total}; "
                    "are they from one model?"
                )
                raise InvalidError("gguf-split", message, file=shard.source.name)


def read_shards(folder: Folder, name: str, findings: Findings) -> list[Gguf]:
    """Read all the shards of the model that the file `name` belongs to, in their order.

    A model that is not split gives one shard. If `findings` collects, faulty shards are left out.
    """
    given = read_gguf(folder.open(name), name, findings)
    shard_names = _list_shard_names(given)
    if len(shard_names) == 1:
        return [given]
    folder.prefetch(shard_names)
    shards = []
    for index, shard_name in enumerate(shard_names):
        with findings.guard():
            if not folder.has(shard_name):
                raise make_missing_shard_error(folder, shard_name, len(shard_names))
            if shard_name == name:
                shard = given
            else:
                shard = read_gguf(folder.open(shard_name), shard_name, findings)
            _check_position(shard, index, len(shard_names))
            shards.append(shard)
    if len(shards) == len(shard_names):
        _check_tensor_count(shards, findings)
    return shards


def merge_views(shards: Sequence[Gguf], findings: Findings) -> dict[str, View]:
    """Return the tensors of all shards, and report any name that is in more than one."""
    views: dict[str, View] = {}
    for shard in shards:
        file = shard.source.name
        for name in sorted(views.keys() & shard.views.keys()):
            message = f"it is also in {views[name].file}"
            findings.fail(InvalidError("names-unique", message, file=file, tensor=name))
        views.update(shard.views)
    return views
