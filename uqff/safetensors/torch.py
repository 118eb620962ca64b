"""In place of `safetensors.torch`."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from uqff.safetensors._reading import load_bytes, safe_open
from uqff.safetensors._writing import save_bytes, save_path

__all__ = ["load", "load_file", "load_model", "save", "save_file", "save_model"]


def save(tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> bytes:
    """Return a file's bytes. The tensors may have any strides; those that share memory are each stored in full."""
    return save_bytes(tensors, metadata)


def save_file(
    tensors: Mapping[str, Any],
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write a file, replacing any other of that name at once and keeping its mode."""
    save_path(tensors, filename, metadata)


def load(data: bytes) -> dict[str, Any]:
    """Read a file's bytes into tensors."""
    return load_bytes(data, "pt")


def load_file(
    filename: str | os.PathLike[str], device: Any = "cpu", *, backend: str = "mmap"
) -> dict[str, Any]:
    """Read a file into tensors on `device`."""
    with safe_open(filename, "pt", device, backend=backend) as file:
        return file.get_tensors()


def _tied(state: Mapping[str, Any], preferred: Collection[str] = ()) -> dict[str, str]:
    """The names that need not be stored, each with that of the tensor which covers all its memory."""
    sharing = defaultdict(list)
    for name in sorted(state, key=lambda name: (name not in preferred, name)):
        if state[name].numel() and (address := state[name].untyped_storage().data_ptr()):
            sharing[state[name].device, address].append(name)
    tied: dict[str, str] = {}
    for names in sharing.values():
        nbytes = state[names[0]].untyped_storage().nbytes()
        if whole := [
            name for name in names if state[name].is_contiguous() and state[name].nbytes == nbytes
        ]:
            tied |= {name: whole[0] for name in names if name != whole[0]}
    return tied


def save_model(
    model: Any,
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Save a module's state, with tied tensors once. Any strides will do, so `force_contiguous` changes nothing."""
    state = model.state_dict()
    tied = _tied(state)
    kept = {name: tensor for name, tensor in state.items() if name not in tied}
    save_path(kept, filename, {**tied, **(metadata or {})} if tied else metadata)


def load_model(
    model: Any,
    filename: str | os.PathLike[str],
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Load what `save_model` wrote into a module, and return the missing and the unexpected names."""
    stored = load_file(filename, device, backend=backend)
    tied = _tied(model.state_dict(), stored)
    absent, extra = model.load_state_dict(stored, strict=False)
    missing, unexpected = (
        set(absent) - tied.keys(),
        [*extra, *(name for name in tied if name in stored)],
    )
    if strict and (missing or unexpected):
        faults = {"Missing": missing, "Unexpected": unexpected}
        listed = "; ".join(
            f"{kind} key(s): {sorted(names)}" for kind, names in faults.items() if names
        )
        raise RuntimeError(
            f"{os.fspath(filename)} does not fit the state_dict of {type(model).__name__}. {listed}"
        )
    return missing, unexpected
