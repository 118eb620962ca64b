"""In place of `safetensors.numpy`."""

import os
from collections.abc import Mapping

from uqff.safetensors._reading import load_bytes, safe_open
from uqff.safetensors._writing import save_bytes, save_path
from uqff.storage.buffers import Array

__all__ = ["load", "load_file", "save", "save_file"]


def save(tensor_dict: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
    """Return a file's bytes. The arrays may have any strides and byte order."""
    return save_bytes(tensor_dict, metadata)


def save_file(
    tensor_dict: Mapping[str, Array],
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a file, replacing any other of that name at once and keeping its mode."""
    save_path(tensor_dict, filename, metadata)


def load(data: bytes) -> dict[str, Array]:
    """Read a file's bytes into writable arrays."""
    return load_bytes(data, "numpy")


def load_file(filename: str | os.PathLike[str], *, backend: str = "mmap") -> dict[str, Array]:
    """Read a file into writable arrays."""
    with safe_open(filename, "numpy", backend=backend) as file:
        return file.get_tensors()
