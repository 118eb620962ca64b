"""A drop-in replacement for `safetensors.torch`, which saves and loads tensors and modules."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from uqff.safetensors._reading import load_bytes, safe_open
from uqff.safetensors._writing import save_bytes, save_path

__all__ = ["load", "load_file", "load_model", "save", "save_file", "save_model"]


def save(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """Turn tensors into the bytes of a safetensors file.

    Args:
        tensors: The tensors by name. They may have any strides. Those that share memory are each
            stored in full.
        metadata: Strings to store in the header.

    Returns:
        The file's bytes.

    Raises:
        TypeError: A name or the metadata is not made of strings, or a value is no tensor.
        ValueError: `tensors` is no mapping, a name is reserved, or a tensor is sparse.
        SafetensorError: The file would break a limit of the format.
    """
    return save_bytes(tensors, metadata, "torch")


def save_file(
    tensors: Mapping[str, Any],
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write tensors to a safetensors file.

    Args:
        tensors: The tensors by name. They may have any strides. Those that share memory are each
            stored in full.
        filename: The file to write, in a folder that exists. An earlier file of that name is
            replaced in one step, and passes on its mode.
        metadata: Strings to store in the header.

    Raises:
        TypeError: A name or the metadata is not made of strings, or a value is no tensor.
        ValueError: `tensors` is no mapping, a name is reserved, or a tensor is sparse.
        SafetensorError: The file would break a limit of the format, or writing failed. In the
            latter case the error is an `OSError` too.
    """
    save_path(tensors, filename, metadata, "torch")


def load(data: bytes) -> dict[str, Any]:
    """Read all tensors from the bytes of a safetensors file.

    Args:
        data: The file's bytes.

    Returns:
        The tensors by name, on the CPU.

    Raises:
        SafetensorError: The bytes are not a valid safetensors file, or torch lacks a dtype.
    """
    return load_bytes(data, "pt")


def load_file(
    filename: str | os.PathLike[str], device: Any = "cpu", *, backend: str = "mmap"
) -> dict[str, Any]:
    """Read all tensors from a safetensors file.

    Args:
        filename: The file's path.
        device: Where the tensors are put, such as "cuda:0", 0 or a `torch.device`.
        backend: "mmap" or "pread". Both read in the same way.

    Returns:
        The tensors by name.

    Raises:
        SafetensorError: The file is faulty, torch lacks a dtype, or the device or backend is
            unknown.
        OSError: The file cannot be read.
    """
    with safe_open(filename, "pt", device, backend=backend) as file:
        return file.get_tensors()


def save_model(
    model: Any,
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Write a module's state to a safetensors file, and store tied weights only once.

    Args:
        model: A `torch.nn.Module`.
        filename: The file to write, as for `save_file`.
        metadata: Strings to store in the header. Each name that is left out is added as a key,
            with the name of the tensor that holds its values.
        force_contiguous: It changes nothing, since tensors with any strides can be stored.

    Raises:
        TypeError: As for `save_file`.
        ValueError: As for `save_file`.
        SafetensorError: As for `save_file`.
    """
    state = model.state_dict()
    tied = _find_tied_names(state)
    kept = {name: tensor for name, tensor in state.items() if name not in tied}
    if tied:
        metadata = {**tied, **(metadata or {})}
    save_path(kept, filename, metadata, "torch")


def load_model(
    model: Any,
    filename: str | os.PathLike[str],
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Load a file that `save_model` wrote into a module.

    Args:
        model: A `torch.nn.Module`, whose weights are tied as they were when it was saved.
        filename: The file's path.
        strict: Whether a missing or unexpected name is an error.
        device: Where the tensors are put before they are copied into the module.
        backend: "mmap" or "pread". Both read in the same way.

    Returns:
        The names that the module has and the file lacks, and the names that the file has and the
        module does not expect. A name that is tied to a stored one is not missing.

    Raises:
        RuntimeError: A shape differs, or `strict` is set and a name is missing or unexpected.
        SafetensorError: As for `load_file`.
        OSError: The file cannot be read.
    """
    stored = load_file(filename, device, backend=backend)
    tied = _find_tied_names(model.state_dict(), preferred=stored)
    not_loaded, not_used = model.load_state_dict(stored, strict=False)
    missing = set(not_loaded) - tied.keys()
    stored_twice = [name for name in tied if name in stored]
    unexpected = [*not_used, *stored_twice]
    if strict and (missing or unexpected):
        faults = []
        if missing:
            faults.append(f"Missing key(s): {sorted(missing)}")
        if unexpected:
            faults.append(f"Unexpected key(s): {sorted(unexpected)}")
        raise RuntimeError(
            f"{os.fspath(filename)} does not fit the state_dict of {type(model).__name__}. "
            + "; ".join(faults)
        )
    return missing, unexpected


def _find_tied_names(state: Mapping[str, Any], preferred: Collection[str] = ()) -> dict[str, str]:
    """Map each name that need not be stored to the name of a tensor that covers all its memory.

    Of several tensors that could be kept, it is a `preferred` one, and then the first by name.
    """
    names_by_storage = defaultdict(list)
    for name in sorted(state, key=lambda name: (name not in preferred, name)):
        tensor = state[name]
        # An empty tensor, or one on the meta device, has no memory that it could share.
        address = tensor.untyped_storage().data_ptr() if tensor.numel() else 0
        if address:
            names_by_storage[tensor.device, address].append(name)

    tied: dict[str, str] = {}
    for names in names_by_storage.values():
        kept = next((name for name in names if _covers_storage(state[name])), None)
        if kept is not None:
            tied |= {name: kept for name in names if name != kept}
    return tied


def _covers_storage(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes())
