"""Opening a GGUF file, or all the shards of a split one, as a model."""

from uqff.core.model import Model
from uqff.errors import Findings
from uqff.formats.gguf.splits import merge_views, read_shards
from uqff.storage.folder import Folder


def open_gguf(name: str, folder: Folder, file: str, findings: Findings) -> Model:
    """Open the model that `file` belongs to, and call it `name`.

    The model has no config and no assets. A GGUF stands alone, whatever else its folder holds.
    """
    shards = []
    with findings.guard():
        shards = read_shards(folder, file, findings)
    files = tuple(shard.file for shard in shards)
    return Model(name, "gguf", folder, files, merge_views(shards, findings))
