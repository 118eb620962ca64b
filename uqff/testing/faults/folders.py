"""Faults of a model as a whole: files that are missing, in the way, or at odds with each other."""

from uqff.architectures.blueprint import draw_blueprint_of
from uqff.architectures.roles import Role
from uqff.formats.assets import CONFIG
from uqff.formats.jsontext import format_json, read_object
from uqff.formats.safetensors.index_file import INDEX
from uqff.formats.safetensors.reading import FRAME_NBYTES
from uqff.formats.safetensors.writing import frame_header
from uqff.formats.uqff1.report import REPORT
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.testing.faults.fault import (
    CONTAINERS,
    EXPORTS,
    Change,
    Edit,
    FaultTable,
    NoPlaceError,
    Victim,
)

TABLE = FaultTable()

_FILE_WITHOUT_TENSORS = frame_header(b"{}", 2 * FRAME_NBYTES)


def _require_file(victim: Victim, name: str) -> None:
    if not victim.model.folder.has(name):
        raise NoPlaceError(f"a {name}")


def _has_index(victim: Victim) -> bool:
    return any(map(INDEX.fullmatch, victim.model.folder.sources))


@TABLE.add("missing-shard", "shards-complete", ["sharded", "uqff"])
def _remove_shard(victim: Victim) -> Change:
    """A shard is missing."""
    if victim.name == RESIDUAL:
        raise NoPlaceError("a shard")
    if victim.format == "uqff":  # it is what tells that the shard was there
        _require_file(victim, REPORT)
    return Change(victim.name, removes=True)


@TABLE.add("missing-rank", "dcp-gap", ["dcp"])
def _remove_rank(victim: Victim) -> Change:
    """The file of the first rank is missing."""
    if len(victim.model.files) < 2 or victim.name != victim.model.files[0].name:
        raise NoPlaceError("the first of several ranks' files")
    return Change(victim.name, removes=True)


@TABLE.add("missing-residual", "residual-present", EXPORTS)
def _remove_residual(victim: Victim) -> Change:
    """residual.safetensors is missing."""
    _require_file(victim, RESIDUAL)
    _require_file(victim, CONFIG)
    return Change(RESIDUAL, removes=True)


@TABLE.add("missing-tensor", "config-tensors", ["safetensors", *EXPORTS])
def _drop_final_norm(victim: Victim) -> Change:
    """The final norm is missing, though the config calls for it."""
    blueprint = draw_blueprint_of(victim.model)
    for key, place in blueprint.list_places().items() if blueprint else ():
        if place.role == Role.FINAL_NORM and f"{key}.weight" in victim.container.entries:
            return victim.drop_entry(f"{key}.weight")
    raise NoPlaceError("the final norm of a model whose architecture is known")


@TABLE.add("stale-index", "index-matches", ["sharded"])
def _drop_indexed_tensor(victim: Victim) -> Change:
    """The index lists a tensor that its shard does not hold."""
    if not _has_index(victim) or not victim.container.entries:
        raise NoPlaceError("a shard that an index lists")
    return victim.drop_entry(next(iter(victim.container.entries)))


@TABLE.add("stale-report", "report-matches", ["uqff"])
def _miscount_layers(victim: Victim) -> Change:
    """uqff_report.json counts one layer too many."""
    _require_file(victim, REPORT)
    source = victim.model.folder.open(REPORT)
    report = read_object(source)
    for output in report["outputs"]:
        if victim.name in output["shards"]:
            output["layers"] = len(victim.model.layers) + 1
    return Change(REPORT, [Edit(0, source.size, format_json(report))])


@TABLE.add("stray-checkpoint", "residual-alone", EXPORTS)
def _add_checkpoint(victim: Victim) -> Change:
    """A model.safetensors lies beside the residual, and mistral.rs would load it instead."""
    _require_file(victim, RESIDUAL)
    if victim.model.folder.has("model.safetensors"):
        raise NoPlaceError("a folder without a model.safetensors")
    return Change("model.safetensors", [Edit(0, 0, _FILE_WITHOUT_TENSORS)])


@TABLE.add("truncated-config", "json-valid", CONTAINERS)
def _cut_config(victim: Victim) -> Change:
    """config.json ends in the middle."""
    _require_file(victim, CONFIG)
    size = victim.model.folder.open(CONFIG).size
    return Change(CONFIG, [Edit(size // 2, size - size // 2)])
