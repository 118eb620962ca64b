"""What differs between saving to a .safetensors file and to a .uqff file.

`uqff.save` and `uqff.Writer` both ask a `Destination` which entries a tensor becomes, what the
shards are called, and which files of an earlier save they replace. A destination writes nothing.
"""

import contextlib
import errno
import itertools
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from uqff import limits
from uqff.core.plan import OutputFile
from uqff.core.view import Outline, View
from uqff.errors import ArgumentError, UqffError, locate_errors
from uqff.execution.arguments import check_metadata, check_text, make_dense_entry
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.reading import read_container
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
from uqff.spelling import make_path
from uqff.storage.folder import LocalFolder


class Destination:
    """A .safetensors file, or its shards with their index.

    Attributes:
        path: The file that the caller named.
        max_shard_nbytes: How many bytes of tensors a shard may hold.
        stamped: Whether each header also gets this library's own keys, such as the digests.
    """

    stamped = False
    default_shard_nbytes = sys.maxsize

    def __init__(
        self, path: Path, metadata: Mapping[str, str] | None, max_shard_size: int | str | None
    ) -> None:
        self.path = path
        self.max_shard_nbytes = self.default_shard_nbytes
        if max_shard_size is not None:
            self.max_shard_nbytes = parse_size(max_shard_size)
        self._metadata = check_metadata(metadata)
        if self._metadata:
            # If no key is left, there is no metadata: huggingface_hub refuses an empty one.
            self._metadata = drop_own_keys(self._metadata) or None

    def make_metadata(self, shard_count: int) -> dict[str, str] | None:
        """Return the metadata that each of `shard_count` shards gets."""
        return self._metadata

    def make_opening_entries(self) -> list[Entry]:
        """Return what the first shard holds besides tensors. It does not count toward its size."""
        return []

    def make_entries(self, name: str, view: View, earlier: Mapping[str, Shape]) -> list[Entry]:
        """Check a tensor, also against the shapes of the `earlier` ones, and return its entries."""
        check_text(name, f"the tensor name {name!r}")
        if name in earlier:
            raise ArgumentError(f"{self.path} has a tensor named {name!r} already")
        with locate_errors(str(self.path), name):
            entries = self._convert_tensor(name, view, earlier)
            for entry in entries:
                limits.NAME_LENGTH.check(len(entry.name))
                limits.check_shape(entry.shape)
        return entries

    def _convert_tensor(self, name: str, view: View, earlier: Mapping[str, Shape]) -> list[Entry]:
        return [make_dense_entry(name, view)]

    def order_entries(self, entries: list[Entry]) -> list[Entry]:
        """Put a shard's entries in the order in which the format stores them."""
        return sort_like_safetensors(entries)

    def name_shards(self, shard_count: int) -> list[str]:
        """Return the names of the shards. A single one has the name that the caller gave."""
        return index_file.name_shards(self.path.name, shard_count)

    def plan_index(self, entry_names: Sequence[Iterable[str]], nbytes: int) -> list[OutputFile]:
        """Plan the index, if one is needed, from each shard's entry names and the total size."""
        if len(entry_names) == 1:
            return []
        names_by_shard = dict(zip(self.name_shards(len(entry_names)), entry_names, strict=True))
        content = index_file.build_index(names_by_shard, nbytes, {})
        return [OutputFile.of_bytes(index_file.name_index(self.path.name), content)]

    def find_replaced_files(self, shard_count: int) -> list[str]:
        """List the files of an earlier save to this path, which give way to the new shards."""
        folder = LocalFolder(str(self.path.parent))
        candidates = index_file.find_earlier_save(self.path.name, folder.names())
        return [name for name in candidates if folder.has(name)]


class UqffDestination(Destination):
    """A .uqff file, or shards that are numbered from 0 and need no index.

    A tensor named `KEY.weight` becomes the layer `KEY`, which may be quantized.
    """

    stamped = True
    default_shard_nbytes = SHARD_NBYTES

    def make_metadata(self, shard_count: int) -> dict[str, str]:
        return {**(self._metadata or {}), **VERSION_METADATA, SHARD_COUNT: str(shard_count)}

    def make_opening_entries(self) -> list[Entry]:
        return make_version_entries()

    def _convert_tensor(self, name: str, view: View, earlier: Mapping[str, Shape]) -> list[Entry]:
        # A layer's weight and bias may come in either order, so the later one checks the fit.
        key, _, role = name.rpartition(".")
        if key and role == "weight":
            if f"{key}.bias" in earlier:
                check_bias(view, earlier[f"{key}.bias"])
            return make_layer_entries(key, view)
        if name in VERSION_ENTRIES or key.endswith(".weight"):
            raise ArgumentError(f"UQFF keeps the name {name!r} for its own fields")
        if role == "bias" and f"{key}.weight" in earlier:
            check_bias(Outline(earlier[f"{key}.weight"], view.codec), view.shape)
        return [make_dense_entry(name, view)]

    def order_entries(self, entries: list[Entry]) -> list[Entry]:
        return sort_entries(entries)

    def name_shards(self, shard_count: int) -> list[str]:
        if shard_count == 1:
            return [self.path.name]
        return [self._name_shard(number) for number in range(shard_count)]

    def _name_shard(self, number: int) -> str:
        return f"{self.path.stem.removesuffix('-0')}-{number}{self.path.suffix}"

    def plan_index(self, entry_names: Sequence[Iterable[str]], nbytes: int) -> list[OutputFile]:
        return []

    def find_replaced_files(self, shard_count: int) -> list[str]:
        """List the files of an earlier save, and refuse to let a shard replace any other file."""
        numbered_names = (self._name_shard(number) for number in itertools.count())
        earlier = [self.path.name, *itertools.takewhile(self._is_shard, numbered_names)]
        for name in self.name_shards(shard_count):
            path = self.path.with_name(name)
            if name not in earlier and os.path.lexists(path):
                message = (
                    f"a shard of {self.path.name} needs this name, "
                    "and the file is no part of an earlier save"
                )
                raise FileExistsError(errno.EEXIST, message, str(path))
        return [name for name in earlier if self.path.with_name(name).is_file()]

    def _is_shard(self, name: str) -> bool:
        """Return whether a file is one of several. step-1.uqff may also be a whole model."""
        with contextlib.closing(LocalFolder(str(self.path.parent))) as folder:
            if not folder.has(name):
                return False
            try:
                metadata = read_container(folder.open(name)).metadata or {}
            except UqffError:
                return False
        return metadata.get(SHARD_COUNT) != "1"


_DESTINATION_OF_SUFFIX = {index_file.SUFFIX: Destination, export.SUFFIX: UqffDestination}


def make_destination(
    path: str | os.PathLike[str],
    metadata: Mapping[str, str] | None,
    max_shard_size: int | str | None,
) -> Destination:
    """Check a caller's arguments, and return the destination that the path's suffix calls for."""
    file = make_path(path).absolute()  # The working folder may change while a `Writer` is open.
    destination_class = _DESTINATION_OF_SUFFIX.get(file.suffix.lower())
    if destination_class is None:
        suffixes = " or ".join(_DESTINATION_OF_SUFFIX)
        raise ArgumentError(
            f"the name {file.name!r} must end in {suffixes}, which tells the format"
        )
    return destination_class(file, metadata, max_shard_size)
