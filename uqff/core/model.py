"""`Model`, which every reader returns and every job takes, and `Checkpoint`, its public face.

A model is a set of named views, with the files that they lie in and the config and side files that
came with them. It is the same whatever format it was read from, and it holds no weights in memory.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Self, TypeAlias

from uqff.core.lazy import Lazy
from uqff.core.tensor import Tensor
from uqff.core.view import View
from uqff.storage.folder import Folder

Version: TypeAlias = tuple[int, int, int]
"""A version of UQFF: major, minor and patch."""

Config: TypeAlias = dict[str, Any]
"""The content of a config.json."""

Assets: TypeAlias = Mapping[str, Callable[[], bytes]]
"""Side files such as the tokenizer's, by name, each with a function that reads it."""


@dataclass(frozen=True, slots=True)
class File:
    """One of the files that hold a checkpoint's tensors.

    Attributes:
        name: Its name within its folder.
        path: Its path or URL, as `Tensor.file` gives it.
        nbytes: Its size.
        metadata: The keys and values in its header.
    """

    name: str
    path: str
    nbytes: int
    metadata: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Repair:
    """A change that lets the runtime compute from the output what the source means.

    Attributes:
        subject: What was changed: the name of a file, such as "config.json", or "tensors".
        change: What was done to it, and why.
    """

    subject: str
    change: str


class Layout(Enum):
    """Whose names and conventions a model's tensors follow."""

    CHECKPOINT = auto()  # transformers'
    UQFF = auto()  # mistral.rs's: stacked experts, and quirks of the release that wrote it
    GGUF = auto()  # llama.cpp's: other names, and for some tensors other values


_STORED_LAYOUTS = {"uqff": Layout.UQFF, "gguf": Layout.GGUF}


@dataclass(frozen=True, slots=True)
class Model:
    """An open checkpoint of any format. As a context manager, it closes its files at the end.

    Attributes:
        name: The path or URL that was opened.
        format: One of "uqff", "safetensors", "dcp", "pytorch" and "gguf".
        folder: The folder that the files lie in, which keeps them open.
        files: The files that hold the tensors.
        views: The tensors, by name.
        version: The version of UQFF, or None for another format.
        variant: The name of the set of UQFF shards that was opened, such as "q4k".
        config: The model's config, if it has one.
        assets: A function that lists the side files, except for config.json.
        layers: The names of the layers that UQFF shards hold, without ".weight".
        is_converted: Whether the tensors have been brought into a checkpoint's layout.
        dropped: The tensors of the files that have been left out, each with the reason.
        restored: The tensors that the files lack, and that came from the original checkpoint.
        repairs: The exact repairs that have been made to it, which a job lists in its result.
    """

    name: str
    format: str
    folder: Folder
    files: tuple[File, ...]
    views: Mapping[str, View]
    version: Version | None = None
    variant: str | None = None
    config: Config | None = None
    assets: Callable[[], Assets] = dict
    layers: frozenset[str] = field(default_factory=frozenset)
    is_converted: bool = False
    dropped: Mapping[str, str] = field(default_factory=dict)
    restored: tuple[str, ...] = ()
    repairs: tuple[Repair, ...] = ()

    def note_repair(self, subject: str, change: str) -> Self:
        """Return the model with one more entry in `repairs`. See `Repair` for the arguments."""
        return replace(self, repairs=(*self.repairs, Repair(subject, change)))

    @property
    def layout(self) -> Layout:
        """The layout that the tensors have now. `format` says only where they came from."""
        if self.is_converted:
            return Layout.CHECKPOINT
        return _STORED_LAYOUTS.get(self.format, Layout.CHECKPOINT)

    @property
    def has_records(self) -> bool:
        """Whether this is UQFF 0.x, which stores each layer as one binary record."""
        return self.version is not None and self.version[0] == 0

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata of all the files, without the keys on which any two of them disagree."""
        merged: dict[str, Any] = {}
        disputed = set()
        for file in self.files:
            for key, value in file.metadata.items():
                if key in merged and merged[key] != value:
                    disputed.add(key)
                merged[key] = value
        return {key: value for key, value in merged.items() if key not in disputed}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.folder.close()


class Checkpoint(Mapping[str, Tensor]):
    """An open model, as a read-only mapping from names to tensors.

    `uqff.open` makes one. No weights are read until a `Tensor` is asked for its values, and many
    threads may read at once. Use it in a `with` statement, or call `close` when you are done.

    A checkpoint of a path or URL can be pickled, as for a worker process. The copy opens the files
    when it is first used, and raises an `InvalidError` if they are no longer the same.
    """

    def __init__(self, model: Model | None, reopen: Callable[[], Model] | None = None, /) -> None:
        self._open_model = model
        self._reopen = reopen  # It can be pickled, which open files cannot.

    @property
    def _model(self) -> Model:
        # Unpickling opens nothing, since an error at that point leaves a pool of workers hanging.
        if self._open_model is None:
            assert self._reopen is not None
            self._open_model = self._reopen()
        return self._open_model

    def __reduce__(self) -> tuple[Any, ...]:
        if self._reopen is None:
            raise TypeError(
                "a checkpoint of bytes or a file object cannot be pickled; open it by its path or "
                "URL, or send its tensors, which then take their bytes along"
            )
        return Checkpoint, (None, self._reopen)

    def _find_view(self, name: str) -> View:
        # Keeping every view of a long listing would give the garbage collector ever more to walk.
        views = self._model.views
        return views.peek(name) if isinstance(views, Lazy) else views[name]

    @property
    def format(self) -> str:
        """The format of the files: "uqff", "safetensors", "dcp", "pytorch" or "gguf"."""
        return self._model.format

    @property
    def version(self) -> Version | None:
        """The major, minor and patch version of UQFF, or None for another format."""
        return self._model.version

    @property
    def config(self) -> Config | None:
        """The content of config.json, or None if there is none."""
        return self._model.config

    @property
    def files(self) -> tuple[File, ...]:
        """The files that hold the tensors, each with `name`, `path`, `nbytes` and `metadata`."""
        return self._model.files

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata of all the files, without the keys on which any two of them disagree."""
        return self._model.metadata

    def __getitem__(self, name: str) -> Tensor:
        """Look a tensor up, without reading its values.

        Args:
            name: The tensor's name.

        Returns:
            The tensor.

        Raises:
            KeyError: The checkpoint has no tensor of that name.
        """
        find_view = partial(self._find_view, name)
        return Tensor(find_view(), find_view if self._reopen else None)

    def __iter__(self) -> Iterator[str]:
        return iter(self._model.views)

    def __len__(self) -> int:
        return len(self._model.views)

    def close(self) -> None:
        """Close the files. Arrays that have been handed out stay valid."""
        if self._open_model is not None:
            self._open_model.folder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<uqff.Checkpoint {self._model.name!r}: {self.format}, {len(self)} tensors>"
