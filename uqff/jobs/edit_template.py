"""Replacing the chat template of a model that keeps it in side files, such as a UQFF export."""

import contextlib
import os
from pathlib import Path
from typing import Any

from uqff.errors import ArgumentError, locate_errors, quote
from uqff.formats.assets import TEMPLATE, TOKENIZER_CONFIG
from uqff.formats.jsontext import format_json
from uqff.formats.side_files import decode_text, read_side_file
from uqff.formats.templates import find_syntax_error
from uqff.opening.models import open_model
from uqff.sources.side_files import SideFiles
from uqff.spelling import expand_home
from uqff.storage import disk
from uqff.storage.source import FileSource
from uqff.storage.staging import Staging

_KEY = "chat_template"
_FILES_WITH_KEY = (TOKENIZER_CONFIG, "chat_template.json", "processor_config.json")


def read_template(path: str | os.PathLike[str]) -> str:
    """Read a chat template from a file of Jinja.

    Raises:
        ArgumentError: The file is empty, or does not parse.
    """
    with (
        contextlib.closing(FileSource(expand_home(path), mapped=False)) as source,
        locate_errors(source.name),
    ):
        # Jinja reads every kind of line ending as a newline, and not every runtime does.
        template = decode_text(read_side_file(source), "the file").replace("\r\n", "\n")
    if not template.strip() or Path(path).suffix.lower() == ".json":
        raise ArgumentError(f"{path} is no chat template; give a file with the Jinja text alone")
    if error := find_syntax_error(template):
        raise ArgumentError(f"the chat template in {path} does not parse: {quote(error)}")
    return template


def replace_template(file: str, template: str) -> bool:
    """Make a template the default one of the model that a file belongs to. Tell if it was not.

    Runtimes differ in where they look first, so every file that holds a template gets the new one.

    Raises:
        ArgumentError: The file has no config beside it, and so is no part of a model's folder.
    """
    folder = Path(file).parent
    with Staging(folder) as stage:
        with open_model(file) as model:
            if model.config is None:
                raise ArgumentError(f"{file} has no config.json beside it, and so no chat template")
            contents = _list_changed_files(SideFiles(model), template)
        if contents:
            stage.adopt(None)
            for name, content in contents.items():
                disk.write_file(stage.path / f"{name}.part", content)
            stage.publish({f"{name}.part": name for name in contents})
    return bool(contents)


def _list_changed_files(files: SideFiles, template: str) -> dict[str, bytes]:
    contents = {}
    for name in _FILES_WITH_KEY:
        old = files.read(name).get(_KEY)
        if old is not None and (new := _replace_default(old, template)) != old:
            contents[name] = format_json(files.read(name) | {_KEY: new})
    # A new file would hide the named templates that lie beside the default one in the config.
    needs_file = TEMPLATE in files or files.read(TOKENIZER_CONFIG).get(_KEY) is None
    if needs_file and (TEMPLATE not in files or files.read_bytes(TEMPLATE) != template.encode()):
        contents[TEMPLATE] = template.encode()
    return contents


def _replace_default(templates: Any, template: str) -> Any:
    if isinstance(templates, dict):
        return templates | {"default": template}
    if not isinstance(templates, list):
        return template
    named = [item for item in templates if isinstance(item, dict) and item.get("name") != "default"]
    return [{"name": "default", "template": template}, *named]
