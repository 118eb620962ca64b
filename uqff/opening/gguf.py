"""A GGUF file, or all the parts of a split one, as a model."""

from uqff.core.model import Model
from uqff.errors import Findings
from uqff.formats.gguf.splits import merge_parts, read_parts
from uqff.storage.folder import Folder


def open_gguf(name: str, folder: Folder, file: str, findings: Findings) -> Model:
    """It has no config and no assets: a GGUF stands alone, whatever else its folder holds."""
    parts = []
    with findings.guard():
        parts = read_parts(folder, file, findings)
    return Model(
        name, "gguf", folder, tuple(part.file for part in parts), merge_parts(parts, findings)
    )
