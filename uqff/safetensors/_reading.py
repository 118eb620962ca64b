"""`safe_open`, and the loading that both frameworks share."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeAlias

import numpy as np

from uqff.core.indexing import read_index
from uqff.core.tensor import read_array
from uqff.core.torch_bridge import is_torch, to_torch
from uqff.core.view import ArrayView, View
from uqff.errors import UqffError, quote
from uqff.execution.workers import Crew, choose_thread_count
from uqff.formats.safetensors.patching import check_whole
from uqff.formats.safetensors.reading import Container, read_container
from uqff.storage.buffers import as_bytes
from uqff.storage.folder import LocalFolder
from uqff.storage.source import MemorySource

Reader: TypeAlias = Callable[[View], Any]

_THREAD_NBYTES = (
    1 << 20
)  # for smaller tensors, threads would only take turns at the interpreter's lock
_MOST_THREADS = 8  # enough to saturate the memory bus


class SafetensorError(UqffError):
    """A bad file, an unknown name or a closed handle. Only a bad file has a `rule`."""

    def __init__(
        self, message: str, *, rule: str = "", file: str | None = None, tensor: str | None = None
    ) -> None:
        super().__init__(rule, message, file=file, tensor=tensor)
        self.args = (message,)


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except UqffError as error:
        raise SafetensorError(
            error.message, rule=error.rule, file=error.file, tensor=error.tensor
        ) from None


def _reader(framework: str, device: Any) -> Reader:
    if framework in ("pt", "torch", "pytorch"):
        return lambda view: to_torch(view, view.dtype).to("cpu" if device is None else device)
    if framework not in ("np", "numpy"):
        raise SafetensorError(f"the framework is 'numpy' or 'pt', not {quote(framework)}")
    if device not in ("cpu", None):
        raise SafetensorError(f"numpy has no device {quote(device)}")
    return read_array


def _read_all(container: Container, read: Reader) -> dict[str, Any]:
    views = {name: slot.view(name) for name, slot in container.entries.items()}
    tensors = dict.fromkeys(views)

    def load(name: str) -> int:
        tensors[name] = read(views[name])
        return 0

    large = [name for name, slot in container.entries.items() if slot.span.nbytes >= _THREAD_NBYTES]
    with translated():
        # torch keeps its default device and its modes for each thread, so it stays on the caller's.
        if read is read_array:
            Crew(large, load).run(min(choose_thread_count(None), len(large), _MOST_THREADS))
        for name in views:
            if tensors[name] is None:
                load(name)
    return tensors


def load_bytes(data: bytes, framework: str) -> dict[str, Any]:
    with translated():
        return _read_all(read_container(MemorySource(as_bytes(data))), _reader(framework, "cpu"))


class Slice:
    """A tensor that reads only what an index needs. It keeps its file open."""

    def __init__(self, view: View, read: Reader) -> None:
        self._view, self._read = view, read

    def get_shape(self) -> list[int]:
        return list(self._view.shape)

    def get_dtype(self) -> str:
        return self._view.dtype.name.upper()

    def __getitem__(self, index: Any) -> Any:
        view, in_numpy = self._view, self._read is read_array
        items = index if isinstance(index, tuple) else (index,)
        with translated():
            # torch's indexes into F4 count bytes. What we cannot read in part, the framework picks from the whole.
            if in_numpy or (view.dtype.bits >= 8 and not any(map(is_torch, items))):
                with contextlib.suppress(IndexError):
                    array = np.asarray(read_index(view, index))
                    return array if in_numpy else self._read(ArrayView(array, view.name))
            return self._read(view)[index]


class safe_open:
    """One open safetensors file. Tensors come in writable memory of their own, so both backends read with pread."""

    def __init__(
        self,
        filename: str | os.PathLike[str],
        framework: str,
        device: Any = "cpu",
        *,
        backend: str = "mmap",
    ) -> None:
        if backend not in ("mmap", "pread"):
            raise SafetensorError(f"the backend is 'mmap' or 'pread', not {quote(backend)}")
        self._read, self._path = _reader(framework, device), os.fsdecode(filename)
        if os.path.isdir(self._path):
            raise IsADirectoryError(
                errno.EISDIR, "this is a folder; uqff.open reads those", self._path
            )
        parent, name = os.path.split(self._path)
        folder = LocalFolder(parent, mapped=False)
        with translated(), contextlib.ExitStack() as undo:
            undo.callback(folder.close)
            check_whole(folder, name)
            self._container: Container | None = read_container(folder.open(name))
            undo.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container = None  # the file closes now, or else with the last slice of it

    def _open(self) -> Container:
        if self._container is None:
            raise SafetensorError("the file is closed", file=self._path)
        return self._container

    def _view(self, name: str) -> View:
        if (slot := self._open().entries.get(name)) is None:
            raise SafetensorError(
                f"the file does not contain the tensor {quote(name)}", file=self._path
            )
        return slot.view(name)

    def keys(self) -> list[str]:
        return sorted(self._open().entries)

    def offset_keys(self) -> list[str]:
        """The names in the order of their payloads."""
        return list(self._open().entries)

    def metadata(self) -> dict[str, str] | None:
        found = self._open().metadata
        return None if found is None else dict(found)

    def get_tensor(self, name: str) -> Any:
        with translated():
            return self._read(self._view(name))

    def get_tensors(self) -> dict[str, Any]:
        return _read_all(self._open(), self._read)

    def get_slice(self, name: str) -> Slice:
        return Slice(self._view(name), self._read)
