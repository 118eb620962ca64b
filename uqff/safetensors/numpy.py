"""A drop-in replacement for `safetensors.numpy`, which saves and loads numpy arrays."""

import os
from collections.abc import Mapping

from uqff.safetensors._reading import load_bytes, safe_open
from uqff.safetensors._writing import save_bytes, save_path
from uqff.storage.buffers import Array

__all__ = ["load", "load_file", "save", "save_file"]


def save(tensor_dict: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> bytes:
    """Turn arrays into the bytes of a safetensors file.

    Args:
        tensor_dict: The arrays by name. They may have any strides and byte order.
        metadata: Strings to store in the header.

    Returns:
        The file's bytes.

    Raises:
        TypeError: A name or the metadata is not made of strings, or a value is no array.
        ValueError: `tensor_dict` is no mapping, a name is reserved, or a value cannot be stored.
        SafetensorError: The file would break a limit of the format.
    """
    return save_bytes(tensor_dict, metadata, "numpy")


def save_file(
    tensor_dict: Mapping[str, Array],
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write arrays to a safetensors file.

    Args:
        tensor_dict: The arrays by name. They may have any strides and byte order.
        filename: The file to write, in a folder that exists. An earlier file of that name is
            replaced in one step, and passes on its mode.
        metadata: Strings to store in the header.

    Raises:
        TypeError: A name or the metadata is not made of strings, or a value is no array.
        ValueError: `tensor_dict` is no mapping, a name is reserved, or a value cannot be stored.
        SafetensorError: The file would break a limit of the format, or writing failed. In the
            latter case the error is an `OSError` too.
    """
    save_path(tensor_dict, filename, metadata, "numpy")


def load(data: bytes) -> dict[str, Array]:
    """Read all arrays from the bytes of a safetensors file.

    Args:
        data: The file's bytes.

    Returns:
        The arrays by name, each in writable memory of its own.

    Raises:
        SafetensorError: The bytes are not a valid safetensors file.
    """
    return load_bytes(data, "numpy")


def load_file(filename: str | os.PathLike[str], *, backend: str = "mmap") -> dict[str, Array]:
    """Read all arrays from a safetensors file.

    Args:
        filename: The file's path.
        backend: "mmap" or "pread". Both read in the same way.

    Returns:
        The arrays by name, each in writable memory of its own.

    Raises:
        SafetensorError: The file is faulty, or the backend is unknown.
        OSError: The file cannot be read.
    """
    with safe_open(filename, "numpy", backend=backend) as file:
        return file.get_tensors()
