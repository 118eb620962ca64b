"""The two ways to read a model: `uqff.open` reads tensors on demand, and `uqff.load` at once."""

import os
from functools import partial
from typing import Any, Literal

from uqff.core.model import Checkpoint, Model
from uqff.core.tensor import read_array
from uqff.core.torch_bridge import to_torch
from uqff.errors import ArgumentError, InvalidError, UnsupportedError
from uqff.opening.models import Reading, open_model
from uqff.quant.dtypes import find_dtype
from uqff.sources.plain import show_as_checkpoint, show_values
from uqff.spelling import make_path
from uqff.storage.folder import Location, is_url

# For each name of a framework, the function that reads a view into one of its arrays.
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
    """Open a model. Only its headers are read, and each tensor is read when it is used.

    Args:
        source: A folder, a file, any one shard, a URL, bytes, or an open binary file.
        variant: Which model to take from a folder that holds several.
        layout: `"stored"` shows the tensors as the files have them. `"hf"` shows the names, the
            order of rows and the config that transformers' `from_pretrained` expects. There a
            matrix of GPTQ, AWQ, MLX or FP8 is one tensor, with its scales applied.
        mmap: Map local files into memory, so that dense tensors need no copy.
        allow_newer: Try a UQFF 1.x file that is newer than 1.2.
        world_size: How many ranks wrote the model, if it is a distributed checkpoint.

    Returns:
        A mapping from names to tensors. Close it, or use it in a `with` statement.

    Raises:
        UqffError: The model is damaged, incomplete, or of an unknown version.
        ValueError: An argument is wrong.
        OSError: A file cannot be read.
    """
    if layout not in ("stored", "hf"):
        raise ArgumentError(f"layout is 'stored' or 'hf', not {layout!r}")
    reading = Reading(variant, allow_newer, world_size)
    model = _open_in_layout(source, reading, layout, mmap)
    if not isinstance(source, str | os.PathLike):
        return Checkpoint(model)
    location = model.folder.pinned(os.fsdecode(source))
    if not is_url(location):
        location = str(make_path(location).absolute())  # The working folder may change.
    reopen = partial(_reopen, location, reading, layout, mmap, _list_identities(model))
    return Checkpoint(model, reopen)


def _open_in_layout(source: Location, reading: Reading, layout: str, mapped: bool) -> Model:
    model = open_model(source, reading, mapped=mapped)
    try:
        return _show_as_hf(model) if layout == "hf" else model
    except BaseException:
        model.folder.close()
        raise


def _show_as_hf(model: Model) -> Model:
    """Codes that are not decoded here stay as they are stored, as transformers has them."""
    model = show_as_checkpoint(model)
    try:
        return show_values(model)
    except UnsupportedError:
        return model


def _list_identities(model: Model) -> dict[str, str | None]:
    return {name: source.identity for name, source in model.folder.sources.items()}


def _reopen(
    location: str, reading: Reading, layout: str, mapped: bool, identities: dict[str, str | None]
) -> Model:
    """Open the model of a checkpoint that was pickled, if its files are still the same."""
    model = _open_in_layout(location, reading, layout, mapped)
    if _list_identities(model) != identities:
        model.folder.close()
        message = "its files have changed since the checkpoint was opened and pickled"
        raise InvalidError("source-stable", message, file=model.name)
    return model


def load(
    source: Location,
    *,
    dtype: Any = None,
    framework: Literal["numpy", "torch"] = "numpy",
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
) -> dict[str, Any]:
    """Read a whole model into memory, under Hugging Face's names. Quantized weights are decoded.

    Args:
        source: A folder, a file, any one shard, a URL, bytes, or an open binary file.
        dtype: The dtype for all floats. With one, a checkpoint of GPTQ, AWQ, MLX or FP8 is decoded
            too. By default dense tensors keep theirs, decoded ones are float32, and the codes and
            scales of such a checkpoint come as they are stored.
        framework: `"numpy"` or `"torch"`.
        variant: Which model to take from a folder that holds several.
        allow_newer: Try a UQFF 1.x file that is newer than 1.2.
        world_size: How many ranks wrote the model, if it is a distributed checkpoint.

    Returns:
        A writable array or torch tensor for each name.

    Raises:
        UqffError: The model is damaged, incomplete, or of an unknown version. Or a dtype is given,
            and the model is quantized with a method that is not decoded.
        ValueError: An argument is wrong.
        OSError: A file cannot be read.
    """
    if framework not in _FRAMEWORKS:
        raise ArgumentError(f"framework is 'numpy' or 'torch', not {framework!r}")
    read = _FRAMEWORKS[framework]
    float_dtype = None if dtype is None else find_dtype(dtype)
    arrays = {}
    with open_model(source, Reading(variant, allow_newer, world_size)) as model:
        show = show_as_checkpoint if dtype is None else show_values
        for name, view in show(model).views.items():
            wanted_dtype = float_dtype if view.dtype.is_float else None
            arrays[name] = read(view, wanted_dtype or view.dtype)
    return arrays
