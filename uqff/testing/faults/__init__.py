"""Named faults, and `damage`, which applies one to a file or a model.

To add a fault, write a function that plans its change in one of the modules here, and enter it
with `TABLE.add`. The tests then hold `verify` to its rule, in each of its formats.
"""

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from uqff.core.model import Model
from uqff.errors import ArgumentError, Findings, quote
from uqff.opening.models import Reading, open_model
from uqff.spelling import make_path
from uqff.storage.buffers import allocate
from uqff.storage.folder import is_url
from uqff.storage.source import MemorySource
from uqff.testing.faults import containers, exports, files, folders, gguf
from uqff.testing.faults.fault import Change, Fault, NoPlaceError, Victim, stream_edited

FAULTS: Mapping[str, Fault] = MappingProxyType(
    {
        fault.name: fault
        for module in (files, containers, exports, gguf, folders)
        for fault in module.TABLE
    }
)
"""Every fault, by its name."""


@dataclass(frozen=True, slots=True)
class Damage:
    """What `damage` has done.

    Attributes:
        fault: The name of the fault.
        rule: The ID of the rule that `verify` now reports.
        file: The path of the file that was changed, added or removed.
    """

    fault: str
    rule: str
    file: str


def find_fault(fault: str | Fault) -> Fault:
    """Return the fault of this name, in any letter case, or raise an `ArgumentError`."""
    if isinstance(fault, Fault):
        return fault
    found = FAULTS.get(str(fault).lower().replace("_", "-"))
    if found is None:
        raise ArgumentError(f"unknown fault {quote(fault)}; choose from {', '.join(FAULTS)}")
    return found


def check_applicable(fault: Fault, format: str) -> None:
    """Raise an `ArgumentError` unless a fault is one for this format."""
    if format not in fault.formats:
        fitting = [other.name for other in FAULTS.values() if format in other.formats]
        raise ArgumentError(
            f"the fault {fault.name} is for {', '.join(fault.formats)}; "
            f"for {format} choose from {', '.join(fitting)}"
        )


def _plan_change(model: Model, given: str | None, fault: Fault) -> Change:
    """Plan the fault in the given file, or else in the model's first file that has room for it."""
    names = [file.name for file in model.files if given in (None, file.name)]
    check_applicable(fault, Victim(model, names[0]).format)
    lack = ""
    for name in names:
        try:
            change = fault.plan(Victim(model, name))
        except NoPlaceError as error:
            lack = lack or str(error)
            continue
        if given not in (None, change.name):
            raise ArgumentError(f"the fault {fault.name} is about {change.name}; name the folder")
        return change
    raise ArgumentError(f"the fault {fault.name} needs {lack}, and {model.name} has none")


def _write_changed(model: Model, change: Change, target: Path) -> None:
    exists = model.folder.has(change.name)
    source = model.folder.open(change.name) if exists else MemorySource(allocate(0))
    with target.open("wb") as stream:
        stream.writelines(stream_edited(source, change.edits, 0, source.size))
    if exists:
        shutil.copymode(source.name, target)


def damage(
    path: str | os.PathLike[str], fault: str | Fault, *, variant: str | None = None
) -> Damage:
    """Apply a fault to a file or a model, in place. Give it a copy of anything that you need.

    The damaged file is written beside the old one and then takes its name. So a link is replaced,
    and the file that it leads to, such as one in the Hugging Face cache, stays as it is.

    Args:
        path: A safetensors, UQFF or GGUF file, of which only that file is changed. Or a model's
            folder, in which the fault chooses a file.
        fault: A name in `FAULTS`, or one of its values.
        variant: Which model to take from a folder that holds several.

    Returns:
        The fault, the rule that `verify` reports for it, and the file that was changed.

    Raises:
        ValueError: The fault is unknown, or the file has no place for it. Nothing is changed.
        UqffError: The file is so damaged already that its header cannot be read.
        OSError: The file cannot be read or replaced.
    """
    chosen = find_fault(fault)
    if is_url(os.fsdecode(path)):
        raise ArgumentError("only a local file or folder can be damaged")
    location = str(make_path(path))
    given = None if os.path.isdir(location) else os.path.basename(location)
    findings = Findings(collect=True)
    with open_model(location, Reading(variant), findings) as model:
        if not any(given in (None, file.name) for file in model.files):
            no_tensor_file = ArgumentError(f"{location} is no tensor file; name one, or the folder")
            raise findings.errors[0] if findings.errors else no_tensor_file
        change = _plan_change(model, given, chosen)
        target = Path(model.folder.path(change.name))
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
            changed = Path(scratch, "changed")
            if not change.removes:
                _write_changed(model, change, changed)
            model.folder.close()  # Windows cannot replace a file that is open
            if change.removes:
                target.unlink()
            else:
                changed.replace(target)
    return Damage(chosen.name, chosen.rule, str(target))
