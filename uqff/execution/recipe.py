"""What a job is before it runs: a recipe, and the plan that follows from it and from the inputs' headers."""

import errno
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Self, TypeVar

from uqff._version import __version__
from uqff.core.model import Model
from uqff.core.plan import OutputFile, Outputs
from uqff.errors import Findings
from uqff.opening.models import Reading, open_model
from uqff.storage.folder import Folder, Location
from uqff.storage.locating import locate
from uqff.storage.source import Source

R = TypeVar("R")


class Inputs:
    """Opens all that a job reads, and so knows when any of it is not what it was.

    `pins` leads each location to the very files that another process found there, such as one commit on the Hub.
    """

    def __init__(self, pins: Mapping[str, str] | None = None) -> None:
        self.pins = dict(pins or {})
        self.locations: list[str | None] = []  # None for bytes or a file object
        self._folders: list[Folder] = []

    def _pinned(self, location: Location) -> Location:
        return self.pins.get(location, location) if isinstance(location, str) else location

    def _hold(self, location: Location, folder: Folder) -> None:
        self._folders.append(folder)
        self.locations.append(
            os.fsdecode(location) if isinstance(location, str | os.PathLike) else None
        )
        if isinstance(location, str):
            self.pins.setdefault(location, folder.pinned(location))

    def model(
        self, location: Location, reading: Reading | None = None, findings: Findings | None = None
    ) -> Model:
        model = open_model(self._pinned(location), reading, findings)
        self._hold(location, model.folder)
        return model

    def file(self, location: Location) -> Source:
        folder, name = locate(self._pinned(location), mapped=False)
        self._hold(location, folder)
        if name is None:
            raise IsADirectoryError(
                errno.EISDIR, "this is a folder, and a file is needed", folder.name
            )
        return folder.open(name)

    @property
    def sources(self) -> list[Source]:
        return [source for folder in self._folders for _, source in sorted(folder.sources.items())]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for folder in self._folders:
            folder.close()


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC, Generic[R]):
    """A job's arguments. Its `repr` holds all that shapes the bytes, apart from the inputs themselves."""

    source: Location = field(repr=False)
    output: Path = field(repr=False)
    force: bool = field(default=False, repr=False)
    reading: Reading = field(default_factory=Reading)
    max_shard_size: int | None = None

    @property
    def file(self) -> str | None:
        """The output's name if it is a file, which may have shards beside it."""
        return self.output.name if self.output.suffix.lower() in (".gguf", ".safetensors") else None

    @property
    def folder(self) -> Path:
        return self.output.parent if self.file else self.output

    @abstractmethod
    def plan(self, inputs: Inputs) -> tuple[Outputs, R]:
        """Lay out the files and describe the outcome. The same inputs give the same plan in any process."""


def name_staged_file(file: OutputFile, mark: str = "") -> str:
    """A name that no program takes for a model. With a job's fingerprint as `mark`, it stands for one content.

    The layout then goes in too, so that a journal is never read against other units than it counted.
    """
    digest = hashlib.sha256(os.fsencode(file.name))
    if mark:
        units = [
            (placed, view.codec.name, view.list_units()) for view, placed in file.placements.items()
        ]
        digest.update(ascii((mark, file.nbytes, units)).encode())
        for _, content in file.constants:
            digest.update(content)
        digest.update(file.header(dict.fromkeys(file.hashed, "0" * 64)))
    return digest.hexdigest()[:32] + ".part"


def compute_fingerprint(recipe: Recipe[R], inputs: Inputs) -> str | None:
    """Equal for two runs that write the same bytes. None if an input cannot be told from a changed one."""
    identities = [source.identity for source in inputs.sources]
    if None in identities:
        return None
    return hashlib.sha256(ascii((__version__, recipe, identities)).encode()).hexdigest()
