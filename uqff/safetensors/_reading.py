"""`safe_open`, and the loading that the numpy and torch modules share.

Every tensor is read into writable memory of its own. So it stays valid when the file is closed,
changed or removed.
"""

import contextlib
import errno
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np

from uqff.core.indexing import read_index
from uqff.core.tensor import read_array
from uqff.core.torch_bridge import is_torch, to_torch
from uqff.core.view import ArrayView, View
from uqff.errors import quote
from uqff.execution.workers import Crew, choose_thread_count
from uqff.formats.safetensors.patching import check_whole
from uqff.formats.safetensors.reading import Container, read_container
from uqff.safetensors._errors import (
    SafetensorError,
    WrongIndexError,
    WrongTypeError,
    WrongValueError,
    translate_errors,
)
from uqff.spelling import expand_home
from uqff.storage.buffers import as_bytes
from uqff.storage.folder import LocalFolder
from uqff.storage.source import MemorySource

Reader: TypeAlias = Callable[[View], Any]
"""Reads a view into a tensor of one framework. The reader for numpy is `read_array`."""

_MIN_THREADED_NBYTES = 1 << 20  # With smaller tensors, threads would only take turns at the GIL.
_MAX_THREADS = 8  # This many saturate the memory bus.

_TORCH_DEVICE = re.compile(r"(cpu|cuda|hpu|mlu|mps|musa|npu|xla|xpu)(:[0-9]+)?|[0-9]+")


class safe_open:
    """Open one safetensors file, to read its tensors one by one. Use it in a `with` block.

    Args:
        filename: The file's path.
        framework: "numpy" or "np" for arrays, and "pt", "torch" or "pytorch" for torch tensors.
        device: Where torch tensors are put, such as "cuda:0", 0 or a `torch.device`. For numpy it
            must be "cpu".
        backend: "mmap" or "pread". It changes nothing, since tensors always come in memory of
            their own, and so are always read with pread.

    Raises:
        SafetensorError: The file is faulty, or the framework, device or backend is unknown.
        OSError: The file cannot be opened.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        framework: str,
        device: Any = "cpu",
        *,
        backend: str = "mmap",
    ) -> None:
        _check_string(framework, "the framework")
        _check_string(backend, "the backend")
        if backend not in ("mmap", "pread"):
            raise SafetensorError(f"the backend is 'mmap' or 'pread', not {quote(backend)}")
        self._read = _choose_reader(framework, device)
        self._path = expand_home(filename)
        if os.path.isdir(self._path):
            message = "this is a folder; uqff.open reads those"
            raise IsADirectoryError(errno.EISDIR, message, self._path)
        if "\0" in self._path or os.path.isfile(os.path.dirname(self._path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self._path)
        parent, name = os.path.split(self._path)
        folder = LocalFolder(parent, mapped=False)
        with translate_errors(), contextlib.ExitStack() as cleanup:
            cleanup.callback(folder.close)
            check_whole(folder, name)
            self._container: Container | None = read_container(folder.open(name))
            cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The file closes with the last reference to it. That is this one, unless a slice lives on.
        self._container = None

    def keys(self) -> list[str]:
        """List the tensors' names.

        Returns:
            The names, sorted.

        Raises:
            SafetensorError: The file is closed.
        """
        return sorted(self._get_container().entries)

    def offset_keys(self) -> list[str]:
        """List the tensors' names in the order in which reading them is fastest.

        Returns:
            The names, in the order of their bytes in the file.

        Raises:
            SafetensorError: The file is closed.
        """
        return list(self._get_container().entries)

    def metadata(self) -> dict[str, str] | None:
        """Give the metadata in the file's header.

        Returns:
            A copy of the metadata, or None if the header has none.

        Raises:
            SafetensorError: The file is closed.
        """
        metadata = self._get_container().metadata
        return None if metadata is None else dict(metadata)

    def get_tensor(self, name: str) -> Any:
        """Read one tensor.

        Args:
            name: The tensor's name.

        Returns:
            A numpy array or a torch tensor, according to the framework.

        Raises:
            SafetensorError: There is no such tensor, the framework lacks its dtype, or the file
                is closed or has been cut short.
        """
        with translate_errors():
            return self._read(self._find_view(name))

    def get_tensors(self) -> dict[str, Any]:
        """Read all tensors.

        Returns:
            The tensors by name, in the order of their bytes in the file.

        Raises:
            SafetensorError: The framework lacks a dtype, or the file is closed or has been cut
                short.
        """
        return _read_all(self._get_container(), self._read)

    def get_slice(self, name: str) -> "Slice":
        """Get a tensor without reading it, in order to read a part of it by indexing.

        Args:
            name: The tensor's name.

        Returns:
            An object that has `get_shape` and `get_dtype`, and that can be indexed like the
            tensor, even after the `with` block has ended.

        Raises:
            SafetensorError: There is no such tensor, or the file is closed.
        """
        return Slice(self._find_view(name), self._read)

    def _get_container(self) -> Container:
        if self._container is None:
            raise SafetensorError("the file is closed", file=self._path)
        return self._container

    def _find_view(self, name: str) -> View:
        _check_string(name, "a tensor's name")
        slot = self._get_container().entries.get(name)
        if slot is None:
            message = f"the file does not contain the tensor {quote(name)}"
            raise SafetensorError(message, file=self._path)
        return slot.view(name)


class Slice:
    """A tensor of which indexing reads only the bytes that it needs. It keeps its file open."""

    def __init__(self, view: View, read: Reader) -> None:
        self._view = view
        self._read = read

    def get_shape(self) -> list[int]:
        """Return the shape of the whole tensor."""
        return list(self._view.shape)

    def get_dtype(self) -> str:
        """Return the element type as the file's header spells it, such as "BF16"."""
        return self._view.dtype.name.upper()

    def __getitem__(self, index: Any) -> Any:
        if self._read is not read_array:
            return self._pick(index)
        try:
            return self._pick(index)
        except (IndexError, ValueError, TypeError) as error:
            error_class = WrongIndexError if isinstance(error, IndexError) else WrongValueError
            raise error_class(str(error), file=self._view.file, tensor=self._view.name) from None

    def _pick(self, index: Any) -> Any:
        with translate_errors():
            if self._can_read_in_part(index):
                with contextlib.suppress(IndexError):
                    return self._read_in_part(index)
            # For any other index, the framework picks from the whole tensor or raises its error.
            return self._read(self._view)[index]

    def _can_read_in_part(self, index: Any) -> bool:
        if self._read is read_array:
            return True
        # torch packs types such as F4 into bytes, and its indexes then count those bytes.
        if self._view.dtype.bits < 8:
            return False
        items = index if isinstance(index, tuple) else (index,)
        return not any(is_torch(item) for item in items)

    def _read_in_part(self, index: Any) -> Any:
        array = np.asarray(read_index(self._view, index))
        if self._read is read_array:
            return array
        return self._read(ArrayView(array, self._view.name))


def load_bytes(data: bytes, framework: str) -> dict[str, Any]:
    """Read all tensors from the bytes of a file."""
    with translate_errors():
        container = read_container(MemorySource(as_bytes(data)))
        return _read_all(container, _choose_reader(framework, "cpu"))


def _check_string(value: object, description: str) -> None:
    if not isinstance(value, str):
        raise WrongTypeError(f"{description} must be a string, not {type(value).__name__}")


def _parse_torch_device(device: Any) -> str | int:
    """Refuse anything but a device. `Tensor.to` would also take a dtype, and cast to it."""
    if device is None:
        return "cpu"
    text = str(device)
    if not _TORCH_DEVICE.fullmatch(text) or (isinstance(device, str) and text.isdigit()):
        raise WrongValueError(f"the device {quote(device)} is invalid")
    return int(text) if text.isdigit() else text


def _read_to_device(device: str | int, view: View) -> Any:
    tensor = to_torch(view, view.dtype)
    try:
        return tensor.to(device)
    except AssertionError as error:  # This is how torch says that it was built without CUDA.
        raise RuntimeError(str(error)) from None


def _choose_reader(framework: str, device: Any) -> Reader:
    if framework in ("pt", "torch", "pytorch"):
        return partial(_read_to_device, _parse_torch_device(device))
    if framework not in ("np", "numpy"):
        raise SafetensorError(f"the framework is 'numpy' or 'pt', not {quote(framework)}")
    if device is not None and str(device) != "cpu":
        raise SafetensorError(f"numpy has no device {quote(device)}")
    return read_array


def _read_all(container: Container, read: Reader) -> dict[str, Any]:
    """Read every tensor of a file. Large numpy arrays are read on several threads."""
    entries = container.entries
    tensors = dict.fromkeys(entries)  # This fixes their order, whichever is read first.

    def load(name: str) -> int:
        tensors[name] = read(entries[name].view(name))
        return 0

    with translate_errors():
        # torch keeps its default device and its modes for each thread, so it stays on the caller's.
        if read is read_array:
            large = [name for name in entries if entries[name].span.nbytes >= _MIN_THREADED_NBYTES]
            Crew(large, load).run(min(choose_thread_count(None), len(large), _MAX_THREADS))
        for name in entries:
            if tensors[name] is None:
                load(name)
    return tensors
