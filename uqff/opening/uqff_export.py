"""Opening a UQFF export of any version as one model: its shards, its residual and its config.

The shards, named `STEM-0.uqff`, `STEM-1.uqff` and so on, hold the quantized layers. The residual is
an ordinary safetensors file with all the other tensors.
"""

from collections.abc import Sequence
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

_MOST_COUNT_DIGITS = 18  # A longer number does not fit in 64 bits, and is taken for no count.


def is_uqff(container: Container) -> bool:
    """Tell whether a safetensors container holds the layers of UQFF 1.x or the records of 0.x."""
    if has_layers(container):
        return True
    return uqff0.has_numbered_entries(container) and uqff0.starts_with_record(container)


def read_shards(
    folder: Folder, names: tuple[str, ...], given: str | None, findings: Findings
) -> list[Container]:
    """Read the headers of a whole shard set, and report each shard that it lacks.

    Args:
        folder: Where the shards lie.
        names: The shards that were found there.
        given: The file that the caller named, or None if it named the folder.
        findings: Receives the faults.
    """
    # The first look only tells which shards there must be. The second reports any fault.
    present = read_containers(folder, names, Findings(collect=True))
    wanted = _list_wanted_shards(folder, present, names, given)
    if wanted == [container.name for container in present]:
        return present
    return read_containers(folder, wanted, findings)


def complete(
    model: Model, shards: list[Container], findings: Findings, *, allow_newer: bool
) -> Model:
    """Give an empty model the tensors of these shards and of the residual beside them."""
    if uqff0.has_numbered_entries(shards[0]):
        model = _add_records(model, shards, findings)
    else:
        views, layers, version = read_layers(shards, findings, allow_newer=allow_newer)
        model = replace(model, views=views, layers=layers, version=version)
        _check_shard_count(shards, findings)

    files = [shard.file for shard in shards]
    views = dict(model.views)
    if (residual := _read_residual(model, findings)) is not None:
        files.append(residual.file)
        for name, slot in residual.entries.items():
            # Where a tensor is in both, mistral.rs takes the shard's.
            views.setdefault(name, slot.view(name))
    return replace(model, format="uqff", views=dict(sorted(views.items())), files=tuple(files))


def _list_wanted_shards(
    folder: Folder, present: Sequence[Container], names: Sequence[str], given: str | None
) -> list[str]:
    """Return the names that a numbered set must have, judging by the shards that are there."""
    matches = [match for match in map(SHARD.fullmatch, names) if match]
    stems = {match["stem"] for match in matches}
    if len(matches) != len(names) or len(stems) != 1:
        return list(names)
    name_by_number = {int(match["number"]): match[0] for match in matches}

    chosen = given or (names[0] if len(names) == 1 else None)
    for container in present:
        if container.name == chosen and _stands_alone(container, has_zero=0 in name_by_number):
            return [container.name]

    def name_shard(number: int) -> str:
        return f"{matches[0]['stem']}-{number}{matches[0]['suffix']}"

    count = max([max(name_by_number) + 1, *map(_parse_declared_count, present)])
    limits.SHARD_COUNT.check(count, file=folder.path(names[0]))
    if not folder.names():  # A folder that cannot be listed is asked for one name after another.
        while folder.has(name_shard(count)):
            count += 1
    return [name_by_number.get(number) or name_shard(number) for number in range(count)]


def _stands_alone(container: Container, *, has_zero: bool) -> bool:
    """Tell whether a file is a whole model although its name ends in a number.

    model-2024.uqff is not the last of 2,025 shards. Without a declared count, that shows in its
    holding what a first shard holds while no shard numbered 0 lies beside it.
    """
    if declared_count := _get_declared_count(container):
        return declared_count == "1"
    starts_model = VERSION_ENTRIES[0] in container.entries or "0" in container.entries
    return starts_model and not has_zero


def _get_declared_count(container: Container) -> str | None:
    return (container.metadata or {}).get(SHARD_COUNT)


def _parse_declared_count(container: Container) -> int:
    """Return how many shards a shard says that its set has, or 0 if it gives no such number."""
    text = _get_declared_count(container) or ""
    is_number = text.isascii() and text.isdigit() and len(text) <= _MOST_COUNT_DIGITS
    return int(text) if is_number else 0


def _add_records(model: Model, shards: list[Container], findings: Findings) -> Model:
    """Read the numbered records of UQFF 0.x, and give them the names that the config implies."""
    views, version = uqff0.read_records(shards, findings)
    numbers = frozenset(name.partition(".")[0] for name in views)
    return name_records(replace(model, views=views, layers=numbers, version=version), findings)


def _check_shard_count(shards: Sequence[Container], findings: Findings) -> None:
    """Notice a shard that was renamed or moved away from the others."""
    declared = _get_declared_count(shards[0])
    if declared not in (None, "1", str(len(shards))) and not findings.errors:
        message = f"it is one of {declared} shards; keep them all in one folder, under their names"
        findings.fail(InvalidError("shards-complete", message, file=shards[0].source.name))


def _read_residual(model: Model, findings: Findings) -> Container | None:
    """Read the residual's header. Only a shard without a config beside it needs no residual."""
    folder = model.folder
    with findings.guard():
        if folder.has(RESIDUAL):
            return read_container(folder.open(RESIDUAL), RESIDUAL)
        if model.config is not None:
            message = "it is missing, and holds the model's norms; download it into the folder"
            findings.tolerate(InvalidError("residual-present", message, file=folder.path(RESIDUAL)))
    return None
