"""A UQFF export of any version as one model: its shards, its residual and its config."""

from dataclasses import replace

from uqff import limits
from uqff.core.model import Model
from uqff.errors import Findings, InvalidError
from uqff.formats import uqff0
from uqff.formats.containers import read_containers
from uqff.formats.safetensors.reading import Container, read_container
from uqff.formats.uqff1.folder import SHARD
from uqff.formats.uqff1.reading import SHARD_COUNT, VERSION_ENTRIES, has_layers, read_layers
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.opening.record_names import name_records
from uqff.storage.folder import Folder


def is_uqff(container: Container) -> bool:
    return has_layers(container) or (
        uqff0.has_numbered_entries(container) and uqff0.starts_with_record(container)
    )


def all_shards(
    folder: Folder, present: list[Container], names: tuple[str, ...], given: str | None
) -> list[str]:
    """The names that a numbered set must have, from those that are there."""
    matches = [match for name in names if (match := SHARD.fullmatch(name))]
    if len(matches) != len(names) or len({match["stem"] for match in matches}) != 1:
        return list(names)
    numbered = {int(match["number"]): match[0] for match in matches}
    stem, suffix = matches[0]["stem"], matches[0]["suffix"]
    counts = {
        container.name: (container.metadata or {}).get(SHARD_COUNT, "") for container in present
    }
    # A name may end in a number without being a later shard's, as model-2024.uqff does.
    for container in present:
        is_first = VERSION_ENTRIES[0] in container.entries or "0" in container.entries
        alone = counts[container.name] == "1" or (
            is_first and 0 not in numbered and not counts[container.name]
        )
        if alone and container.name == (given or names[0]) and (given or len(names) == 1):
            return [container.name]
    count = max(
        [
            max(numbered) + 1,
            *(int(n) for n in counts.values() if n.isascii() and n.isdigit() and len(n) < 19),
        ]
    )
    limits.SHARD_COUNT.check(count, file=folder.path(names[0]))
    while not folder.names() and folder.has(
        f"{stem}-{count}{suffix}"
    ):  # a folder that cannot be listed
        count += 1
    return [numbered.get(number, f"{stem}-{number}{suffix}") for number in range(count)]


def complete(
    model: Model, shards: list[Container], findings: Findings, *, allow_newer: bool
) -> Model:
    """Give an empty model the tensors of these shards and of the residual beside them."""
    folder = model.folder
    if uqff0.has_numbered_entries(shards[0]):
        views, version = uqff0.read_records(shards, findings)
        layers = frozenset(name.partition(".")[0] for name in views)
        model = name_records(replace(model, views=views, layers=layers, version=version), findings)
    else:
        views, layers, version = read_layers(shards, findings, allow_newer=allow_newer)
        model = replace(model, views=views, layers=layers, version=version)
        declared = (shards[0].metadata or {}).get(SHARD_COUNT, "1")
        if declared not in ("1", str(len(shards))) and not findings.errors:
            message = (
                f"it is one of {declared} shards; keep them all in one folder, under their names"
            )
            findings.fail(InvalidError("shards-complete", message, file=shards[0].source.name))
    residual = []
    with findings.guard():
        if folder.has(RESIDUAL):
            residual.append(read_container(folder.open(RESIDUAL), RESIDUAL))
        elif model.config is not None:
            message = "it is missing, and holds the model's norms; download it into the folder"
            findings.tolerate(InvalidError("residual-present", message, file=folder.path(RESIDUAL)))
    # Where a tensor is in both, the engine takes the shard's.
    rest = {
        name: slot.view(name) for container in residual for name, slot in container.entries.items()
    }
    views = dict(sorted({**rest, **model.views}.items()))
    return replace(
        model, format="uqff", views=views, files=tuple(c.file for c in (*shards, *residual))
    )


def read_shards(
    folder: Folder, names: tuple[str, ...], given: str | None, findings: Findings
) -> list[Container]:
    # A first look, whose faults the second reports.
    present = read_containers(folder, names, Findings(collect=True))
    wanted = all_shards(folder, present, names, given)
    return (
        present
        if wanted == [c.name for c in present]
        else read_containers(folder, wanted, findings)
    )
