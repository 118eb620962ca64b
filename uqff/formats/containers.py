"""Reading the shards of a model whose files are safetensors containers, as UQFF's are too.

Two rules hold for every such set of shards: all of them are present, and no name is in two.
"""

from collections.abc import Collection, Mapping, Sequence

from uqff import limits
from uqff.core.lazy import Lazy
from uqff.errors import Findings, InvalidError
from uqff.formats.safetensors.dcp import check_piece_count
from uqff.formats.safetensors.reading import Container, read_container
from uqff.records.families import Slot
from uqff.storage.folder import Folder


def make_missing_shard_error(folder: Folder, name: str, count: int) -> InvalidError:
    """Return the error for the absent file `name`, which is one of `count` shards."""
    message = (
        f"this shard of the model's {count} shards is missing; download all of them into one folder"
    )
    return InvalidError("shards-complete", message, file=folder.path(name))


def read_containers(folder: Folder, names: Sequence[str], findings: Findings) -> list[Container]:
    """Read the headers of these shards. If `findings` collects, faulty shards are left out."""
    limits.SHARD_COUNT.check(len(names), file=folder.name)
    folder.prefetch(names)
    check_piece_count(folder, names)
    containers = []
    for name in names:
        with findings.guard():
            if not folder.has(name):
                raise make_missing_shard_error(folder, name, len(names))
            containers.append(read_container(folder.open(name), name))
    return containers


def merge_entries(
    containers: Sequence[Container], findings: Findings, repeatable: Collection[str] = ()
) -> Mapping[str, Slot]:
    """Return the entries of all shards. Only the names in `repeatable` may be in more than one."""
    if len(containers) == 1:
        return containers[0].entries
    holders: dict[str, Container] = {}
    for container in containers:
        file = container.source.name
        for name in sorted(holders.keys() & container.entries):
            if name not in repeatable:
                message = f"it is also in {holders[name].source.name}"
                findings.fail(InvalidError("names-unique", message, file=file, tensor=name))
        holders.update(dict.fromkeys(container.entries, container))
    return Lazy(holders, lambda name, container: container.entries[name], keep=False)
