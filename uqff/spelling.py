"""The one place that knows how people spell a path, a size or the name of a format.

Every path and format in an argument passes through here, in the library and on the command line.
The names of types are the matter of `quant.names`.
"""

import os
from pathlib import Path

_SIZE_UNITS = (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))
_FORMAT_ALIASES = {"uqff0": "uqff-0", "uqff_0": "uqff-0"}


def normalize_format_name(name: object) -> str:
    """Return our spelling of a format's name: "gguf" for "GGUF" or ".gguf". It need not exist."""
    text = str(name).strip().lower().removeprefix(".")
    return _FORMAT_ALIASES.get(text, text)


def expand_home(path: str | os.PathLike[str]) -> str:
    """Put the home folder in place of a leading `~`, which shells leave alone in `--output=~/x`."""
    text = os.fsdecode(path)
    return text if "\0" in text else os.path.expanduser(text)  # No user's name holds a NUL.


def make_path(path: str | os.PathLike[str]) -> Path:
    """Turn a caller's path into a `Path`, with a leading `~` as the home folder."""
    expanded = Path(expand_home(path))
    # `Path` drops the dot from "./~", which is how a folder that is really named so is given.
    is_ambiguous = expand_home(expanded) != str(expanded)
    return expanded.absolute() if is_ambiguous else expanded


def format_size(nbytes: int) -> str:
    """Write a number of bytes in the largest binary unit that fits, such as "1.5 MiB"."""
    for unit, unit_nbytes in _SIZE_UNITS:
        if nbytes >= unit_nbytes:
            return f"{nbytes / unit_nbytes:.1f} {unit}"
    return f"{nbytes} B"
