"""What `save` and `Writer` share: how tensors become entries, what shards are called, and how they take their place."""

import contextlib
import errno
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from uqff import limits
from uqff.core.plan import OutputFile
from uqff.core.tensor import make_view
from uqff.core.view import Outline, View
from uqff.errors import ArgumentError, UqffError, locate_errors
from uqff.execution.fill import fill
from uqff.execution.recipe import name_staged_file
from uqff.execution.workers import choose_thread_count
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.reading import METADATA, read_container
from uqff.formats.safetensors.writing import Entry, drop_own_keys, sort_like_safetensors
from uqff.formats.shard_sizes import parse_size
from uqff.formats.uqff1 import folder as export
from uqff.formats.uqff1.reading import SHARD_COUNT, VERSION_ENTRIES
from uqff.formats.uqff1.writing import (
    SHARD_NBYTES,
    VERSION_METADATA,
    make_layer_entries,
    make_version_entries,
    sort_entries,
)
from uqff.quant.codec import Shape
from uqff.records.families import check_bias
from uqff.storage import disk
from uqff.storage.folder import LocalFolder
from uqff.storage.staging import COMMIT, Staging


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ArgumentError(
            f"{what} holds half of a surrogate pair, which UTF-8 cannot store"
        ) from None


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str] | None:
    if metadata is None:
        return None
    if not isinstance(metadata, Mapping):
        raise TypeError(
            f"metadata maps strings to strings, and cannot be a {type(metadata).__name__}"
        )
    for key, value in metadata.items():
        check_text(key, f"the metadata key {key!r}")
        check_text(value, f"the metadata value of {key!r}")
    return dict(metadata)


def named_view(value: Any, name: str) -> View:
    """Of a thousand values, say which one is no tensor."""
    try:
        return make_view(value, name)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name!r} ({type(value).__name__}) cannot be saved: {error}") from None


def dense_entry(name: str, view: View) -> Entry:
    check_text(name, f"the tensor name {name!r}")
    if name == METADATA:
        raise ArgumentError(
            f"no tensor can be named {METADATA}, where the header keeps its metadata"
        )
    if not view.is_dense:
        remedy = (
            "decode it with numpy(), or save it to a .uqff file under a name that ends in .weight"
        )
        raise ArgumentError(
            f"{name!r} is {view.codec.name}, which only a UQFF layer can hold; {remedy}"
        )
    return Entry.of_view(name, view)


class Destination:
    """A .safetensors file, or its shards with their index."""

    stamped = False
    default_limit = sys.maxsize
    order = staticmethod(sort_like_safetensors)

    def __init__(
        self, path: Path, metadata: Mapping[str, str] | None, max_shard_size: int | str | None
    ) -> None:
        self.path = path
        self.limit = self.default_limit if max_shard_size is None else parse_size(max_shard_size)
        given = checked_metadata(metadata)
        self._metadata = (
            (drop_own_keys(given) or None) if given else given
        )  # huggingface_hub refuses an empty one

    def metadata(self, count: int) -> dict[str, str] | None:
        """That of each of `count` shards."""
        return self._metadata

    def opening_entries(self) -> list[Entry]:
        """What the first shard holds besides tensors. It does not count toward the shard's size."""
        return []

    def _entries(self, name: str, view: View, shapes: Mapping[str, Shape]) -> list[Entry]:
        return [dense_entry(name, view)]

    def entries(self, name: str, view: View, shapes: Mapping[str, Shape]) -> list[Entry]:
        """Check a tensor against those before it, which have `shapes`, and return its entries."""
        check_text(name, f"the tensor name {name!r}")
        if name in shapes:
            raise ArgumentError(f"{self.path} has a tensor named {name!r} already")
        with locate_errors(str(self.path), name):
            entries = self._entries(name, view, shapes)
            for entry in entries:
                limits.NAME_LENGTH.check(len(entry.name))
                limits.check_shape(entry.shape)
        return entries

    def names(self, count: int) -> list[str]:
        return index_file.name_shards(self.path.name, count)

    def index(self, held: Sequence[Iterable[str]], total_size: int) -> list[OutputFile]:
        if len(held) == 1:
            return []
        content = index_file.build_index(
            dict(zip(self.names(len(held)), held, strict=True)), total_size, {}
        )
        return [OutputFile.of_bytes(index_file.name_index(self.path.name), content)]

    def replaced(self, count: int) -> list[str]:
        """The files of an earlier save, which give way to `count` shards."""
        folder = LocalFolder(str(self.path.parent))
        return list(
            filter(folder.has, index_file.find_earlier_save(self.path.name, folder.names()))
        )


class UqffDestination(Destination):
    """A .uqff file, or shards numbered from 0. Each `K.weight` is a layer."""

    stamped = True
    default_limit = SHARD_NBYTES
    order = staticmethod(sort_entries)

    def metadata(self, count: int) -> dict[str, str]:
        return {**(self._metadata or {}), **VERSION_METADATA, SHARD_COUNT: str(count)}

    def opening_entries(self) -> list[Entry]:
        return make_version_entries()

    def _entries(self, name: str, view: View, shapes: Mapping[str, Shape]) -> list[Entry]:
        key, _, role = name.rpartition(".")
        if key and role == "weight":
            if f"{key}.bias" in shapes:
                check_bias(view, shapes[f"{key}.bias"])
            return make_layer_entries(key, view)
        if name in VERSION_ENTRIES or key.endswith(".weight"):
            raise ArgumentError(f"UQFF keeps the name {name!r} for its own fields")
        if role == "bias" and f"{key}.weight" in shapes:
            check_bias(Outline(shapes[f"{key}.weight"], view.codec), view.shape)
        return [dense_entry(name, view)]

    def _shard(self, number: int) -> str:
        stem, suffix = self.path.stem, self.path.suffix
        return f"{stem.removesuffix('-0')}-{number}{suffix}"

    def names(self, count: int) -> list[str]:
        return [self.path.name] if count == 1 else list(map(self._shard, range(count)))

    def index(self, held: Sequence[Iterable[str]], total_size: int) -> list[OutputFile]:
        return []

    def _is_shard(self, name: str) -> bool:
        """Whether the file is one of several. step-1.uqff may be a whole model, saved under that name."""
        folder = LocalFolder(str(self.path.parent))
        with contextlib.closing(folder), contextlib.suppress(UqffError):
            return (
                folder.has(name)
                and (read_container(folder.open(name)).metadata or {}).get(SHARD_COUNT) != "1"
            )
        return False

    def replaced(self, count: int) -> list[str]:
        earlier = [
            self.path.name,
            *itertools.takewhile(self._is_shard, map(self._shard, itertools.count())),
        ]
        for name in self.names(count):
            if name not in earlier and os.path.lexists(other := self.path.with_name(name)):
                message = f"a shard of {self.path.name} needs this name, and the file is no part of an earlier save"
                raise FileExistsError(errno.EEXIST, message, str(other))
        return [name for name in earlier if self.path.with_name(name).is_file()]


_DESTINATIONS = {index_file.SUFFIX: Destination, export.SUFFIX: UqffDestination}


def destination(
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str | None,
) -> Destination:
    file = Path(path).absolute()  # the working folder may change while a `Writer` is open
    if file.suffix.lower() not in _DESTINATIONS:
        raise ArgumentError(
            f"the name {file.name!r} must end in {' or '.join(_DESTINATIONS)}, which tells the format"
        )
    return _DESTINATIONS[file.suffix.lower()](file, metadata, max_shard_size)


@contextlib.contextmanager
def staged(path: Path, *, sync: bool = True) -> Iterator[Staging]:
    """An empty staging folder for a write that cannot be resumed, and so should leave nothing behind."""
    stage = Staging(path.parent, path.name, sync=sync)
    try:
        with stage:
            stage.adopt(None)
            yield stage
    except BaseException:
        # After the commit some old files may be gone, so the way out is forward: entering finishes the renames.
        with contextlib.suppress(OSError, UqffError):
            if (stage.path / COMMIT).exists():
                with Staging(path.parent, path.name, sync=sync):
                    pass
        raise


def fill_all(files: Sequence[OutputFile], stage: Staging, *, sync: bool = True) -> dict[str, str]:
    """Stage planned files, and return the moves that publish them."""
    for file in files:
        path = stage.path / name_staged_file(file)
        disk.reserve(path, file.nbytes)
        fill(file, path, threads=choose_thread_count(None), sync=sync)
    return {name_staged_file(file): file.name for file in files}
