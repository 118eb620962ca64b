"""Describes a job before it runs: its arguments, the inputs that it opens, and its fingerprint.

A `Recipe` plans its output files from the headers of its inputs alone. Planning is cheap, and
gives the same plan in any process. Dry runs, resuming and Ray's workers all rely on that.
"""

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
from uqff.quant.revision import ENCODER_REVISION
from uqff.storage.folder import Folder, Location
from uqff.storage.locating import locate
from uqff.storage.source import Source

R = TypeVar("R")
"""The type of the result that a job returns to its caller."""

_SINGLE_FILE_SUFFIXES = (".gguf", ".safetensors")
_PLACEHOLDER_DIGEST = "0" * 64


class Inputs:
    """Opens everything that a job reads, and closes it at the end of a `with` block.

    A recipe must open all of its inputs through this. Then they count toward the job's
    fingerprint, and a change to any of them during the job is noticed.

    Attributes:
        pins: For each location, a spelling that leads to the very same files again, such as one
            commit on the Hub. A worker is given the pins of the process that began the job.
        locations: The path or URL of each input, or None for what exists only in this process.
    """

    def __init__(self, pins: Mapping[str, str] | None = None) -> None:
        self.pins = dict(pins or {})
        self.locations: list[str | None] = []
        self._folders: list[Folder] = []
        self._borrowed: list[Folder] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close every input. Closing twice is harmless."""
        for folder in self._folders:
            folder.close()

    def model(
        self, location: Location, reading: Reading | None = None, findings: Findings | None = None
    ) -> Model:
        """Open a model in any format."""
        model = open_model(self._apply_pin(location), reading, findings)
        self._track(location, model.folder)
        return model

    def file(self, location: Location) -> Source:
        """Open a single file that is not a model, such as an importance matrix."""
        folder, name = self.folder(location)
        if name is None:
            message = "this is a folder, and a file is needed"
            raise IsADirectoryError(errno.EISDIR, message, folder.name)
        return folder.open(name)

    def folder(self, location: Location) -> tuple[Folder, str | None]:
        """Open the folder that a location is or lies in. Return it, and the file's name or None."""
        folder, name = locate(self._apply_pin(location), mapped=False)
        self._track(location, folder)
        return folder, name

    def borrow(self, folder: Folder) -> None:
        """Count the files of a folder that the job's caller has opened, and will close."""
        self._borrowed.append(folder)
        self.locations.append(None)

    @property
    def sources(self) -> list[Source]:
        """Every file that has been opened so far, in an order that is the same in each run."""
        folders = [*self._borrowed, *self._folders]
        return [source for folder in folders for _, source in sorted(folder.sources.items())]

    def _apply_pin(self, location: Location) -> Location:
        if isinstance(location, str | os.PathLike):
            return self.pins.get(os.fsdecode(location), location)
        return location

    def _track(self, location: Location, folder: Folder) -> None:
        self._folders.append(folder)
        if isinstance(location, str | os.PathLike):
            given = os.fsdecode(location)
            self.locations.append(self.pins.setdefault(given, folder.pinned(given)))
        else:
            self.locations.append(None)


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC, Generic[R]):
    """The arguments of a job. Each kind of job is a subclass that adds its own, and `plan`.

    The `repr` goes into the job's fingerprint. So it must show every option that shapes the
    bytes, and should show nothing else. A recipe must also pickle, to be sent to Ray's workers.

    Attributes:
        source: The model to read.
        output: The file or folder to write.
        force: Whether existing files may be replaced.
        reading: How to open the source.
        max_shard_size: The size in bytes above which the output is split into shards.
    """

    source: Location = field(repr=False)
    output: Path = field(repr=False)
    force: bool = field(default=False, repr=False)
    reading: Reading = field(default_factory=Reading)
    max_shard_size: int | None = None

    @property
    def file(self) -> str | None:
        """The output's name if it is a file, perhaps with shards beside it. None for a folder."""
        return self.output.name if self.output.suffix.lower() in _SINGLE_FILE_SUFFIXES else None

    @property
    def folder(self) -> Path:
        """The folder in which the output's files appear."""
        return self.output.parent if self.file else self.output

    @abstractmethod
    def plan(self, inputs: Inputs) -> tuple[Outputs, R]:
        """Open the inputs, and return the layout of the output files and the job's result."""


def compute_fingerprint(recipe: Recipe[R], inputs: Inputs) -> str | None:
    """Return a text that is equal for two runs only if they write the same bytes.

    The result is None if some input cannot be told from a changed version of itself.
    """
    identities = [source.identity for source in inputs.sources]
    if None in identities:
        return None
    facts = __version__, ENCODER_REVISION, recipe, identities
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def name_staged_file(file: OutputFile, job_id: str = "") -> str:
    """Return a file's name in the staging folder, which no program would take for a model's.

    With a job's fingerprint as `job_id`, the name stands for exactly one content. The file's
    layout then counts too, so that a journal is never applied to other units than it counted.
    """
    digest = hashlib.sha256(os.fsencode(file.name))
    if job_id:
        layout = [
            (placements, view.codec.name, view.list_units())
            for view, placements in file.placements.items()
        ]
        digest.update(ascii((job_id, file.nbytes, layout)).encode())
        for _, content in file.constants:
            digest.update(content)
        digest.update(file.header(dict.fromkeys(file.hashed, _PLACEHOLDER_DIGEST)))
    return digest.hexdigest()[:32] + ".part"
