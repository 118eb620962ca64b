"""A model's JSON side files and chat templates, read once and repaired in memory."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from uqff.core.model import Model
from uqff.errors import MalformedError, locate_errors, quote
from uqff.formats.assets import TEMPLATE, TEMPLATE_FOLDER, TOKENIZER, TOKENIZER_CONFIG
from uqff.formats.jsontext import check_nesting, format_json, list_non_finite_keys, parse_object

GENERATION_CONFIG = "generation_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
SETTINGS_FILES = (
    GENERATION_CONFIG,
    "preprocessor_config.json",
    "processor_config.json",
    SPECIAL_TOKENS,
    TOKENIZER_CONFIG,
)


class SideFiles:
    """The side files of one model. A file that nobody changes keeps its bytes."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._assets = dict(model.assets())
        self._objects: dict[str, dict[str, Any]] = {}
        self._changed: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._assets

    def read_bytes(self, name: str) -> bytes:
        """Return a file as the source has it."""
        content = self._assets[name]()
        self._assets[name] = _hold(content)
        return content

    def read(self, name: str) -> dict[str, Any]:
        """Return a file's object as Python reads it. It is empty if there is no such object."""
        if name not in self._objects:
            content = json.loads(self.read_bytes(name)) if name in self else {}
            if name != TOKENIZER:  # it is large, and no code walks it
                with locate_errors(self.model.folder.path(name)):
                    check_nesting(content)
            self._objects[name] = content if isinstance(content, dict) else {}
        return self._objects[name]

    def update(self, name: str, keys: dict[str, Any], change: str) -> None:
        """Set some keys of a file, and note that as a repair."""
        self.read(name).update(keys)
        self._changed.add(name)
        self.model = self.model.note_repair(name, change)

    def finish(self) -> Model:
        """Return the model with the changed files, and with the repairs noted."""
        assets = dict(self._assets)
        for name in self._changed:
            format = _format_compactly if name == TOKENIZER else format_json
            assets[name] = _hold(format(self._objects[name]))
        return replace(self.model, assets=lambda: assets)

    def list_templates(self) -> dict[str, str]:
        """Return the chat templates by name. The one for ordinary chats is named `default`."""
        templates: dict[str, str] = {}
        for name in ("processor_config.json", "chat_template.json", TOKENIZER_CONFIG):
            templates |= _name_templates(self.read(name).get("chat_template"))
        for name in list(self._assets):
            if name == TEMPLATE:
                templates["default"] = self.read_bytes(name).decode()
            elif name.startswith(f"{TEMPLATE_FOLDER}/"):
                stem = name.removeprefix(f"{TEMPLATE_FOLDER}/").removesuffix(".jinja")
                templates[stem] = self.read_bytes(name).decode()
        return templates


def _hold(content: bytes) -> Callable[[], bytes]:
    return lambda: content


def _format_compactly(content: dict[str, Any]) -> bytes:
    # Half a surrogate pair has no UTF-8, and its backslash form is JSON's own escape.
    return json.dumps(content, ensure_ascii=False).encode(errors="backslashreplace")


def _name_templates(value: Any) -> dict[str, str]:
    """A key holds one template, a list of named ones, or an object that maps names to them."""
    if isinstance(value, list):
        entries = [entry for entry in value if isinstance(entry, dict)]
        value = {str(entry.get("name")): entry.get("template") for entry in entries}
    named = value if isinstance(value, dict) else {"default": value}
    return {name: text for name, text in named.items() if isinstance(text, str) and text}


def make_json_strict(files: SideFiles) -> None:
    """Write again the files of settings that hold what Python reads and other parsers refuse."""
    for name in SETTINGS_FILES:
        if name not in files or not files.read(name):
            continue
        try:
            parse_object(files.read_bytes(name), name, parse_constant=_refuse_constant)
        except MalformedError as error:
            keys = list_non_finite_keys(files.read(name))
            cause = f"{quote(keys)} held no finite number" if keys else error.message
            files.update(name, {}, f"put it in strict JSON, as {cause}")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is no number")
