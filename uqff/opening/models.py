"""Opening a location as a `Model`.

`open_model` takes three steps: it finds the files of one model, tells their format from their
content, and has that format's opener read the headers. Tensors keep the names and the layout that
they are stored in, and their values are read later, on demand.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from uqff.core.lazy import Lazy
from uqff.core.model import Config, Model
from uqff.errors import Findings, InvalidError, UqffError, warn
from uqff.formats import uqff0
from uqff.formats.assets import make_asset_lister, mentions_model, read_config
from uqff.formats.containers import merge_entries, read_containers
from uqff.formats.gguf.identity import is_gguf
from uqff.formats.pytorch.identity import is_zip
from uqff.formats.safetensors.index_file import check_index, read_index
from uqff.formats.safetensors.reading import Container
from uqff.opening import dcp, uqff_export
from uqff.opening.interrupted import check_headers_whole, check_published
from uqff.opening.siblings import (
    ShardSet,
    find_set_of_file,
    replace_stale_index,
    resolve_sharded_name,
)
from uqff.opening.variants import choose_set
from uqff.storage.folder import Folder, Location
from uqff.storage.locating import locate


@dataclass(frozen=True, slots=True)
class Reading:
    """The options that every call that reads a model has.

    Attributes:
        variant: Which model to take from a folder that holds several.
        allow_newer: Whether to try a UQFF 1.x file that is newer than 1.2.
        world_size: How many ranks wrote a distributed checkpoint, if that is known.
    """

    variant: str | None = None
    allow_newer: bool = False
    world_size: int | None = None


@dataclass(frozen=True, slots=True)
class _Request:
    """All that a format's opener needs to know."""

    name: str  # how messages refer to the model
    folder: Folder
    given_file: str | None  # the file that the caller named, or None if that was the folder
    files: ShardSet
    options: Reading
    findings: Findings


def _read_config(request: _Request) -> Config | None:
    """Read the config. Beside a file that was named, it may be another program's config.json."""
    try:
        return read_config(request.folder)
    except PermissionError as error:
        if request.given_file is None:
            raise
        warn(f"{error.filename}: it is ignored, as it cannot be read: {error.strerror}")
        return None
    except UqffError as error:
        if request.given_file is None or mentions_model(request.folder):
            raise
        message = f"it is ignored, as it seems to be no model's config: {error.message}"
        request.findings.warn(error.rule, message, file=error.file)
        return None


def _make_empty_model(request: _Request, format: str) -> Model:
    """Make a model that has the folder's config and assets, but no tensors yet."""
    config = None
    with request.findings.guard():
        config = _read_config(request)
    return Model(
        request.name,
        format,
        request.folder,
        files=(),
        views={},
        variant=request.files.variant,
        config=config,
        assets=make_asset_lister(request.folder),
    )


def _open_dcp(request: _Request) -> Model:
    model = _make_empty_model(request, "dcp")
    return dcp.complete(model, request.files.names, request.options.world_size, request.findings)


def _is_uqff_export(containers: list[Container], named_as_uqff: bool) -> bool:
    """Tell whether these files are UQFF shards. Files named .uqff need less proof than others."""
    if named_as_uqff and (len(containers) > 1 or any(map(uqff0.has_numbered_entries, containers))):
        return True
    return any(map(uqff_export.is_uqff, containers))


def _open_containers(request: _Request) -> Model:
    """Open safetensors files, which may hold UQFF, a distributed checkpoint or plain tensors."""
    folder, files, findings = request.folder, request.files, request.findings
    named_as_uqff = files.kind == "uqff"
    index = read_index(folder, files.index) if files.index else None
    if named_as_uqff:
        containers = uqff_export.read_shards(folder, files.names, request.given_file, findings)
    else:
        containers = read_containers(folder, index.shards if index else files.names, findings)

    # If no shard could be read, only the names can tell the format.
    format = "uqff" if named_as_uqff and not containers else "safetensors"
    model = _make_empty_model(request, format)

    if _is_uqff_export(containers, named_as_uqff):
        allow_newer = request.options.allow_newer
        return uqff_export.complete(model, containers, findings, allow_newer=allow_newer)
    if named_as_uqff and containers:
        message = "it is a plain safetensors file, without UQFF's version entries and layers"
        findings.tolerate(InvalidError("version-entries", message, file=containers[0].source.name))

    if any(dcp.holds_pieces(container, indexed=index is not None) for container in containers):
        names = [container.name for container in containers]
        return dcp.complete(model, names, request.options.world_size, findings)

    entries = merge_entries(containers, findings)
    if index is not None:
        check_index(index, containers, findings)
    views = Lazy(entries, lambda name, slot: slot.view(name), sort=True)
    return replace(model, views=views, files=tuple(container.file for container in containers))


def _open_gguf(request: _Request) -> Model:
    from uqff.opening.gguf import open_gguf  # its schemas take long to import

    file = request.given_file or request.files.names[0]
    return open_gguf(request.name, request.folder, file, request.findings)


def _open_pytorch(request: _Request) -> Model:
    from uqff.opening import pytorch  # few models need its parsers

    return pytorch.complete(_make_empty_model(request, "pytorch"), request.files, request.findings)


_OPENERS: dict[str, Callable[[_Request], Model]] = {
    "safetensors": _open_containers,
    "uqff": _open_containers,
    "dcp": _open_dcp,
    "gguf": _open_gguf,
    "pytorch": _open_pytorch,
}


def _correct_kind(folder: Folder, files: ShardSet, given_file: str | None) -> ShardSet:
    """Let a file's first bytes decide whether it is GGUF or a zip, whatever its name suggests."""
    name = given_file or next(iter(files.names), None)
    if files.index or name is None or not folder.has(name):
        return files
    source = folder.open(name)
    if is_gguf(source):
        return files if files.kind == "gguf" else replace(files, kind="gguf", names=(name,))
    if files.kind != "uqff" and is_zip(source):
        return replace(files, kind="pytorch")
    return replace(files, kind="safetensors") if files.kind in ("gguf", "pytorch") else files


def open_model(
    location: Location,
    options: Reading | None = None,
    findings: Findings | None = None,
    *,
    mapped: bool = False,
) -> Model:
    """Open a model in its stored layout. The caller must close it.

    Args:
        location: A folder or any one of the model's files, as a path or a URL, or the content of a
            file, as bytes or a stream.
        options: How to choose and read the model.
        findings: Where faults are reported. By default the first error is raised. If it collects
            them instead, the model holds whatever could be read.
        mapped: Whether local files are mapped into memory.
    """
    options = options or Reading()
    findings = findings or Findings()
    folder, given_file = locate(resolve_sharded_name(location), mapped=mapped)
    try:
        check_published(folder, given_file)
        if given_file is None:
            name = folder.name
            files = choose_set(folder, options.variant, findings)
            files = replace_stale_index(folder, files, findings)
        else:
            name = folder.path(given_file)
            files = find_set_of_file(folder, given_file, findings)
        check_headers_whole(folder, given_file, files)
        files = _correct_kind(folder, files, given_file)
        return _OPENERS[files.kind](_Request(name, folder, given_file, files, options, findings))
    except BaseException:
        folder.close()
        raise
