"""Opening a distributed checkpoint as one model.

Each rank of a training job saves its own pieces of the tensors. The files cannot show that the last
rank is lost: the tensors would just come out smaller. So other signs are looked for, in the files'
names (`dcp_ranks`) and in the config (`dcp_config`).
"""

from collections.abc import Sequence
from dataclasses import replace

from uqff.core.model import Model
from uqff.errors import ArgumentError, Findings
from uqff.formats.containers import read_containers
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.dcp import has_sharding, read_pieces
from uqff.formats.safetensors.joining import join_pieces
from uqff.formats.safetensors.reading import Container
from uqff.opening.dcp_config import check_against_config
from uqff.opening.dcp_ranks import check_world_size, find_sign_of_loss
from uqff.storage.folder import Folder


def holds_pieces(container: Container, *, indexed: bool) -> bool:
    """Tell whether a file is one rank's share of a distributed checkpoint.

    A single rank that saves whole tensors writes sharding info too, and an index. So a file that is
    `indexed` counts only if one of its pieces starts inside a tensor.
    """
    if not has_sharding(container):
        return False
    if not indexed:
        return True
    return any(start > 0 for _, piece in read_pieces(container) for start, _ in piece.box)


def complete(
    model: Model, names: Sequence[str], world_size: int | None, findings: Findings
) -> Model:
    """Give an empty model the tensors of some files, and of the other ranks' files beside them.

    Args:
        model: Has the folder and the config, and no tensors yet.
        names: The files that are known to belong to the checkpoint.
        world_size: How many ranks wrote it, if the caller knows.
        findings: Receives the faults.
    """
    if world_size is not None and world_size < 1:
        raise ArgumentError(f"the world size must be at least 1, not {world_size}")
    folder = model.folder
    containers = _read_rank_files(folder, names, findings)
    views = join_pieces(containers, folder.name, findings)
    files = tuple(container.file for container in containers)
    model = replace(model, format="dcp", views=views, files=files)

    all_names = sorted({*names, *(file.name for file in files)})
    if world_size is not None:
        check_world_size(all_names, world_size, folder.name, findings)
    if model.config is not None:
        check_against_config(model, model.config, findings)
    if not findings.errors and (sign := find_sign_of_loss(folder, all_names, world_size)):
        findings.warn("dcp-complete", sign, file=folder.name)
    return model


def _read_rank_files(folder: Folder, known: Sequence[str], findings: Findings) -> list[Container]:
    """Read the headers of the `known` files and of all others that may be a rank's.

    torch reads every file of a folder. We leave out those that are plainly another model's, because
    an index lists them or because they have no sharding info.
    """
    visible = [name for name in folder.names() if not name.startswith(".")]
    candidates = {name for name in visible if name.endswith(index_file.SUFFIX)}
    for name in filter(index_file.INDEX.fullmatch, visible):
        candidates.difference_update(index_file.read_index(folder, name).shards)
    containers = read_containers(folder, sorted(candidates.union(known)), findings)
    return [
        container for container in containers if container.name in known or has_sharding(container)
    ]
