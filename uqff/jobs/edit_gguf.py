"""Changing the keys of a GGUF. Its header has no room to spare, so the file is always rewritten."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from uqff import limits
from uqff.errors import locate_errors, warn
from uqff.formats.gguf.header import read_header
from uqff.formats.gguf.schemas import ALIGNMENT, DEFAULT_ALIGNMENT, Metadata
from uqff.formats.gguf.writing import encode_header
from uqff.opening.models import open_model
from uqff.storage.buffers import padded
from uqff.storage.source import FileSource, Span
from uqff.storage.staging import Staging
from uqff.targets.llama_cpp.labelling import change_keys
from uqff.targets.llama_cpp.obstacles import find_gguf_obstacles


class EditedKeys(NamedTuple):
    """All the keys after an edit, and whether they differ from those before it."""

    metadata: Metadata
    changed: bool


def edit_gguf(
    file: Path, changes: Mapping[str, Any], copy: Callable[[bytes, Span, Path], None]
) -> EditedKeys:
    """Change the keys of a file, and warn of what then keeps llama.cpp from running it.

    Args:
        file: A whole GGUF, or the first part of a split one.
        changes: Each key's new value, or None to remove it.
        copy: Writes a header, and the payloads after it, to a new file.
    """
    with locate_errors(str(file)), Staging(file.parent, file.name) as stage:
        stage.adopt(None)
        staged_path = stage.path / f"{stage.run_id}.part"
        with contextlib.closing(FileSource(str(file), mapped=False)) as source:
            header = read_header(source)
            metadata, rows = header.metadata, [tensor[:4] for tensor in header.tensors]
            old_front = encode_header(metadata, rows, header.order)
            change_keys(metadata, changes)
            front = encode_header(metadata, rows, header.order)
            if front == old_front:
                return EditedKeys(metadata, changed=False)
            limits.HEADER_NBYTES.check(len(front))

            # The tensors' offsets count from the start of the payloads, so they stay as they are.
            alignment = metadata.get(ALIGNMENT, DEFAULT_ALIGNMENT)
            start = min(padded(header.nbytes, alignment), source.size)
            front = front.ljust(padded(len(front), alignment), b"\0")
            copy(front, Span(source, start, source.size - start), staged_path)
        stage.publish({staged_path.name: file.name})
    return EditedKeys(metadata, changed=True)


def warn_of_obstacles(file: Path) -> None:
    """Tell what keeps llama.cpp from running a GGUF."""
    with open_model(file) as model:
        for cause, _, _ in find_gguf_obstacles(model.files[0].metadata, model.views):
            warn(f"{file}: {cause}")
