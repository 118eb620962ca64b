"""`uqff.open` and `uqff.load`."""

from typing import Any, Literal

from uqff.core.model import Checkpoint
from uqff.core.tensor import read_array
from uqff.core.torch_bridge import to_torch
from uqff.errors import ArgumentError
from uqff.models.layout import hf_layout
from uqff.opening.models import Reading, open_model
from uqff.quant.dtypes import find_dtype
from uqff.storage.folder import Location

_FRAMEWORKS = {"numpy": read_array, "np": read_array, "torch": to_torch, "pt": to_torch}


def open(
    source: Location,
    *,
    variant: str | None = None,
    layout: Literal["stored", "hf"] = "stored",
    mmap: bool = True,
    allow_newer: bool = False,
    world_size: int | None = None,
) -> Checkpoint:
    """Open a file, a folder, any one shard, bytes, a binary file or a URL. Only headers are read.

    `variant` picks one of a folder's several models. `layout="hf"` shows what `from_pretrained` expects. `allow_newer`
    tries a UQFF 1.x newer than we know. `world_size` is the number of ranks that wrote a distributed checkpoint.
    """
    if layout not in ("stored", "hf"):
        raise ArgumentError(f"layout is 'stored' or 'hf', not {layout!r}")
    model = open_model(source, Reading(variant, allow_newer, world_size), mapped=mmap)
    try:
        return Checkpoint(hf_layout(model) if layout == "hf" else model)
    except BaseException:
        model.folder.close()
        raise


def load(
    source: Location,
    *,
    dtype: Any = None,
    framework: Literal["numpy", "torch"] = "numpy",
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
) -> dict[str, Any]:
    """Read a whole model into writable arrays under Hugging Face's names. `dtype` applies to the floats only."""
    if framework not in _FRAMEWORKS:
        raise ArgumentError(f"framework is 'numpy' or 'torch', not {framework!r}")
    read, target = _FRAMEWORKS[framework], None if dtype is None else find_dtype(dtype)
    with open_model(source, Reading(variant, allow_newer, world_size)) as model:
        views = hf_layout(model).views
        return {
            name: read(view, target if target and view.dtype.is_float else view.dtype)
            for name, view in views.items()
        }
