"""A distributed checkpoint as one model. Its files cannot show that a last rank is lost, so we look for other signs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from uqff.architectures.blueprint import draw_blueprint
from uqff.architectures.settings import QUANTIZATION_KEY
from uqff.core.model import Config, Model
from uqff.core.view import View
from uqff.errors import ArgumentError, Findings, InvalidError, UqffError, quote
from uqff.formats.assets import CONFIG
from uqff.formats.containers import read_containers
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.dcp import RANK_FILE, has_sharding, read_pieces
from uqff.formats.safetensors.joining import join_pieces
from uqff.formats.safetensors.reading import Container
from uqff.formats.safetensors.tiling import format_box
from uqff.quant.codec import Shape
from uqff.storage.folder import Folder

_REMEDY = "put the files of every rank into the folder"
_HEAD = "lm_head.weight"


def holds_pieces(container: Container, *, indexed: bool) -> bool:
    """One rank that saves whole tensors writes sharding info too, and an index."""
    if not indexed or not has_sharding(container):
        return has_sharding(container)
    return any(start for _, piece in read_pieces(container) for start, _ in piece.box)


def _rank_files(folder: Folder, known: Sequence[str], findings: Findings) -> list[Container]:
    """torch reads all the files of a folder. We leave out those that are plainly another model's."""
    present = [name for name in folder.names() if not name.startswith(".")]
    indexes = [
        index_file.read_index(folder, name) for name in present if index_file.INDEX.fullmatch(name)
    ]
    names = {name for name in present if name.endswith(index_file.SUFFIX)}.difference(
        *(i.shards for i in indexes)
    )
    containers = read_containers(folder, sorted(names.union(known)), findings)
    return [
        container for container in containers if container.name in known or has_sharding(container)
    ]


def _check_world_size(
    names: Sequence[str], world_size: int, folder: str, findings: Findings
) -> None:
    matches = [match for name in names if (match := RANK_FILE.fullmatch(name))]
    if len(matches) < len(names):  # other names do not tell the rank
        if len(names) != world_size:
            message = f"it has {len(names)} files, and a world size of {world_size} needs one for each rank"
            findings.fail(InvalidError("dcp-complete", message, file=folder))
        return
    groups = defaultdict(set)
    for match in matches:
        groups[match["group"]].add(int(match["rank"]))
    ranks = set().union(*groups.values())
    if stray := [match[0] for match in matches if not 0 < int(match["rank"]) <= world_size]:
        message = f"{quote(stray[0])} is from none of {world_size} ranks; check the world size"
        findings.fail(InvalidError("dcp-complete", message, file=folder))
    elif absent := next((rank for rank in range(1, world_size + 1) if rank not in ranks), None):
        message = f"it has no file of rank {absent - 1} (shard-{absent:05}-*) of {world_size} ranks; {_REMEDY}"
        findings.fail(InvalidError("dcp-complete", message, file=folder))
    elif short := next((group for group, held in groups.items() if world_size not in held), None):
        message = f"the last rank has no file for {quote(short)}; if it wrote one, tensors come out too small"
        findings.warn("dcp-complete", message, file=folder)


def _doubt(folder: Folder, names: Sequence[str], world_size: int | None) -> str | None:
    """A sign of lost files that proves nothing: a rank or a group without tensors writes none."""
    matches = [match for name in names if (match := RANK_FILE.fullmatch(name))]
    groups = [
        numbered
        for match in matches
        if (numbered := index_file.NUMBERED.fullmatch(match["group"] + index_file.SUFFIX))
    ]
    held = {int(group["number"]) for group in groups}
    if (absent := _first_absent(held)) <= max((int(group["count"]) for group in groups), default=0):
        return f"no rank has a file of group {absent} (*-{absent:05}-of-*); if one was written, its tensors are missing"
    if world_size is not None:
        return None
    ranks = {int(match["rank"]) for match in matches}
    if (absent := _first_absent(ranks)) < max(ranks, default=0):
        return f"it has no file of rank {absent - 1} (shard-{absent:05}-*); if it wrote one, tensors are missing"
    if not any(name.endswith(index_file.SUFFIX) for name in folder.names()):
        return "it is one rank's file, and no others can be seen from here; tensors may be missing or too small"
    return None


def _first_absent(numbers: set[int]) -> int:
    return min(set(range(1, len(numbers) + 2)) - numbers)


def _expected(config: Config, views: Mapping[str, View]) -> dict[str, Shape]:
    """The config's tensors under the checkpoint's names, which a nested state dict gives a prefix."""
    for headless in (False, True):
        if (plan := draw_blueprint(config, views, headless=headless)) is None:
            break
        shapes = plan.list_shapes()
        for anchor in list(shapes)[:16]:
            if name := min(
                (name for name in views if f".{name}".endswith(f".{anchor}")), key=len, default=None
            ):
                return {name.removesuffix(anchor) + key: shape for key, shape in shapes.items()}
    return {}


def _check_config(model: Model, config: Config, findings: Findings) -> None:
    views, folder = model.views, model.folder.name
    try:
        expected = _expected(config, views)
    except UqffError as error:
        findings.warn(
            "dcp-complete",
            f"the shapes cannot be checked: {error.message}",
            file=model.folder.path(CONFIG),
        )
        return
    embedding = next(iter(expected.values()), ())
    tied = {
        name: embedding
        for name in views
        if name.endswith(_HEAD) and expected and name not in expected
    }
    for name, shape in (expected | tied).items():
        view = views.get(name)
        if (
            view is None
            or len(view.shape) != len(shape)
            or (QUANTIZATION_KEY in config and not view.dtype.is_float)
        ):
            continue
        if short := [axis for axis, length in enumerate(shape) if view.shape[axis] < length]:
            region = tuple(
                (view.shape[axis] if axis == short[0] else 0, length)
                for axis, length in enumerate(shape)
            )
            message = f"no piece holds {format_box(region)} of the {list(shape)} that {CONFIG} calls for; {_REMEDY}"
            findings.fail(InvalidError("dcp-complete", message, file=folder, tensor=name))
    # Tensors that we do not expect may stand for those that we miss: stacked experts, say, or another head.
    renamed = not views.keys() <= expected.keys() | tied.keys()
    absent = [
        name for name in expected if name not in views and not (renamed and ".experts." in name)
    ]
    if absent and not findings.errors:
        message = f"{CONFIG} calls for it, and no file holds it ({len(absent):,} missing in all); {_REMEDY}"
        report = findings.tolerate if renamed else findings.fail
        report(InvalidError("dcp-complete", message, file=folder, tensor=absent[0]))


def complete(
    model: Model, names: Sequence[str], world_size: int | None, findings: Findings
) -> Model:
    """Give an empty model the tensors of these files, and of the other ranks' files beside them."""
    if world_size is not None and world_size < 1:
        raise ArgumentError(f"the world size must be at least 1, not {world_size}")
    folder = model.folder
    containers = _rank_files(folder, names, findings)
    views = join_pieces(containers, folder.name, findings)
    model = replace(
        model, format="dcp", views=views, files=tuple(container.file for container in containers)
    )
    names = sorted({*names, *(file.name for file in model.files)})
    if world_size is not None:
        _check_world_size(names, world_size, folder.name, findings)
    if model.config is not None:
        _check_config(model, model.config, findings)
    if not findings.errors and (doubt := _doubt(folder, names, world_size)):
        findings.warn("dcp-complete", doubt, file=folder.name)
    return model
