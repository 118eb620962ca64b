"""Saving a figure as a PNG, SVG or PDF file. This needs the extra `plot`."""

import errno
import io
import os
import warnings
from collections.abc import Callable
from typing import Any

from uqff import extras
from uqff.errors import ArgumentError
from uqff.spelling import make_path
from uqff.storage import disk

# Each format, with the metadata that removes its time stamp, so that a figure always has the same
# bytes.
_METADATA_BY_SUFFIX = {".png": {}, ".svg": {"Date": None}, ".pdf": {"CreationDate": None}}
_STYLE = {
    "text.parse_math": False,  # names come from files, and must never be read as markup
    "svg.fonttype": "none",
    "svg.hashsalt": "uqff",
    "font.size": 9,
}


def import_matplotlib(module: str) -> Any:
    """Import a module of matplotlib, or say how to install it."""
    return extras.require(f"matplotlib.{module}", "plot", "drawing a picture")


def check_drawable(path: str | os.PathLike[str]) -> None:
    """Check that a picture can be written to `path`, before any time goes into the comparison.

    Raises:
        ArgumentError: The name does not end in one of the three formats.
        FileNotFoundError: Its folder does not exist.
        ModuleNotFoundError: matplotlib is not installed.
    """
    file = make_path(path)
    if file.suffix.lower() not in _METADATA_BY_SUFFIX:
        suffixes = ", ".join(_METADATA_BY_SUFFIX)
        raise ArgumentError(f"a picture's name ends in {suffixes}, and {file.name!r} does not")
    if not file.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "no such folder", str(file.parent))
    import_matplotlib("figure")


def draw(build_figure: Callable[[], Any], path: str | os.PathLike[str]) -> None:
    """Build a figure in our style, and save it in a file that has passed `check_drawable`."""
    file = make_path(path)
    suffix = file.suffix.lower()
    content = io.BytesIO()
    with import_matplotlib("style").context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # such a character is drawn as a box
        build_figure().savefig(
            content,
            format=suffix.removeprefix("."),
            bbox_inches="tight",
            metadata=_METADATA_BY_SUFFIX[suffix],
        )
    disk.write_file(file, content.getvalue())
