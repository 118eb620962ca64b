"""From a location to a `Model`: tell the format, find the siblings, read the headers."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from uqff.core.lazy import Lazy
from uqff.core.model import Model
from uqff.errors import Findings, InvalidError
from uqff.formats import uqff0
from uqff.formats.assets import make_asset_lister, read_config
from uqff.formats.containers import merge_entries, read_containers
from uqff.formats.gguf.header import is_gguf
from uqff.formats.safetensors.index_file import check_index, read_index
from uqff.opening import dcp, uqff_export
from uqff.opening.gguf import open_gguf
from uqff.opening.siblings import (
    ShardSet,
    check_headers_whole,
    check_published,
    choose_set,
    find_set_of_file,
    resolve_sharded_name,
)
from uqff.storage.folder import Folder, Location
from uqff.storage.locating import locate


@dataclass(frozen=True, slots=True)
class Reading:
    """The options of every call that reads a model."""

    variant: str | None = None
    allow_newer: bool = False
    world_size: int | None = None


@dataclass(frozen=True, slots=True)
class Opening:
    """What a format's opener is given."""

    name: str
    folder: Folder
    given: str | None  # the file that was named, if it was not the folder
    files: ShardSet
    options: Reading
    findings: Findings

    def empty_model(self, format: str) -> Model:
        """A model with the folder's config and assets, and no tensors yet."""
        config = None
        with self.findings.guard():
            config = read_config(self.folder)
        assets = make_asset_lister(self.folder)
        return Model(
            self.name,
            format,
            self.folder,
            (),
            {},
            variant=self.files.variant,
            config=config,
            assets=assets,
        )


def _open_dcp(opening: Opening) -> Model:
    return dcp.complete(
        opening.empty_model("dcp"),
        opening.files.names,
        opening.options.world_size,
        opening.findings,
    )


def _open_safetensors(opening: Opening) -> Model:
    folder, files, findings = opening.folder, opening.files, opening.findings
    index = read_index(folder, files.index) if files.index else None
    if files.kind == "uqff":
        containers = uqff_export.read_shards(folder, files.names, opening.given, findings)
    else:
        containers = read_containers(folder, index.shards if index else files.names, findings)
    model = opening.empty_model(
        "uqff" if files.kind == "uqff" and not containers else "safetensors"
    )
    named_so = files.kind == "uqff" and (
        len(containers) > 1 or any(map(uqff0.has_numbered_entries, containers))
    )
    if containers and (named_so or any(map(uqff_export.is_uqff, containers))):
        return uqff_export.complete(
            model, containers, findings, allow_newer=opening.options.allow_newer
        )
    if files.kind == "uqff" and containers:
        message = "it is a plain safetensors file, without UQFF's version entries and layers"
        findings.tolerate(InvalidError("version-entries", message, file=containers[0].source.name))
    if any(dcp.holds_pieces(container, indexed=index is not None) for container in containers):
        return dcp.complete(
            model,
            [container.name for container in containers],
            opening.options.world_size,
            findings,
        )
    entries = merge_entries(containers, findings)
    if index is not None:
        check_index(index, containers, findings)
    views = Lazy(entries, lambda name, slot: slot.view(name), sort=True)
    return replace(model, views=views, files=tuple(container.file for container in containers))


def _open_gguf(opening: Opening) -> Model:
    return open_gguf(
        opening.name, opening.folder, opening.given or opening.files.names[0], opening.findings
    )


_OPENERS: dict[str, Callable[[Opening], Model]] = {
    "safetensors": _open_safetensors,
    "uqff": _open_safetensors,
    "dcp": _open_dcp,
    "gguf": _open_gguf,
}


def _by_content(folder: Folder, files: ShardSet, given: str | None) -> ShardSet:
    name = given or next(iter(files.names), None)
    if files.index or name is None or not folder.has(name):
        return files
    if is_gguf(folder.open(name)):
        return files if files.kind == "gguf" else replace(files, kind="gguf", names=(name,))
    return replace(files, kind="safetensors") if files.kind == "gguf" else files


def open_model(
    location: Location,
    options: Reading | None = None,
    findings: Findings | None = None,
    *,
    mapped: bool = False,
) -> Model:
    """Open a model in its stored layout. With collecting `findings`, it holds what could be read."""
    options, findings = options or Reading(), findings or Findings()
    folder, given = locate(resolve_sharded_name(location), mapped=mapped)
    try:
        check_published(folder, given)
        files = (
            choose_set(folder, options.variant, findings)
            if given is None
            else find_set_of_file(folder, given, findings)
        )
        check_headers_whole(folder, given, files)
        files = _by_content(folder, files, given)
        name = folder.name if given is None else folder.path(given)
        return _OPENERS[files.kind](Opening(name, folder, given, files, options, findings))
    except BaseException:
        folder.close()
        raise
