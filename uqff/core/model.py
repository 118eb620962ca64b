"""`Model`, which every reader returns and every job takes, and `Checkpoint`, its public face."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from uqff.core.tensor import Tensor
from uqff.core.view import View
from uqff.storage.folder import Folder

Version: TypeAlias = tuple[int, int, int]
Config: TypeAlias = dict[str, Any]
Assets: TypeAlias = Mapping[str, Callable[[], bytes]]


@dataclass(frozen=True, slots=True)
class File:
    """One file of a checkpoint that holds tensors."""

    name: str  # within its folder
    path: str  # as `Tensor.file` gives it
    nbytes: int
    metadata: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Model:
    name: str  # the path or URL that was opened
    format: str
    folder: Folder
    files: tuple[File, ...]
    views: Mapping[str, View]
    version: Version | None = None
    variant: str | None = None  # the name of the shard set
    config: Config | None = None
    assets: Callable[[], Assets] = (
        dict  # lists the tokenizer and other side files, config.json aside
    )
    layers: frozenset[str] = field(
        default_factory=frozenset
    )  # the keys that UQFF shards hold, without ".weight"

    @property
    def has_records(self) -> bool:
        """Whether it is UQFF 0.x."""
        return self.version is not None and self.version[0] == 0

    @property
    def metadata(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        disputed = set()
        for file in self.files:
            disputed |= {
                key
                for key, value in file.metadata.items()
                if key in merged and merged[key] != value
            }
            merged |= file.metadata
        return {key: value for key, value in merged.items() if key not in disputed}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.folder.close()


class Checkpoint(Mapping[str, Tensor]):
    """An open model: a read-only mapping from names to lazy tensors. It serves many threads at once."""

    def __init__(self, model: Model, /) -> None:
        self._model = model

    @property
    def format(self) -> str:
        """One of "uqff", "safetensors", "dcp" and "gguf"."""
        return self._model.format

    @property
    def version(self) -> Version | None:
        """Major, minor and patch for UQFF, else None."""
        return self._model.version

    @property
    def config(self) -> Config | None:
        """The content of config.json, where there is one."""
        return self._model.config

    @property
    def files(self) -> tuple[File, ...]:
        return self._model.files

    @property
    def metadata(self) -> dict[str, Any]:
        """The keys on which the files do not disagree."""
        return self._model.metadata

    def __getitem__(self, name: str) -> Tensor:
        return Tensor(self._model.views[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.views)

    def __len__(self) -> int:
        return len(self._model.views)

    def close(self) -> None:
        """Close the files. Arrays already handed out stay valid."""
        self._model.folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<uqff.Checkpoint {self._model.name!r}: {self.format}, {len(self)} tensors>"
