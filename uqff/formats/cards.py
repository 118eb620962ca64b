"""Reading a model card: the README.md whose YAML front matter tells the Hub what a model is."""

import re
from typing import Any

from uqff.errors import UqffError, quote, warn
from uqff.formats.side_files import decode_text, read_side_file
from uqff.storage.folder import Folder

CARD = "README.md"

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(?P<yaml>.*?)^---[ \t]*\r?$", re.S | re.M)
_LONGEST_FRONT_MATTER = 1 << 20  # characters; YAML is slow to parse


def read_front_matter(folder: Folder) -> dict[str, list[str]]:
    """Return the texts in each field of a folder's card. A lone text is a list of one.

    A model runs without its card, so one that cannot be read is passed over with a warning.
    """
    name = next((name for name in folder.names() if name.lower() == CARD.lower()), CARD)
    if not folder.has(name):
        return {}
    import yaml

    try:
        text = decode_text(read_side_file(folder.open(name)), "the file")
        found = _FRONT_MATTER.match(text, endpos=_LONGEST_FRONT_MATTER)
        # This loader leaves every value a text, so that the language `no` does not become False.
        fields = None if found is None else yaml.load(found["yaml"], yaml.BaseLoader)
    except (UqffError, yaml.YAMLError, RecursionError) as error:
        cause = quote(" ".join(str(error).split()))
        warn(f"{folder.path(name)}: its licence and base model cannot be read: {cause}")
        return {}
    if not isinstance(fields, dict):
        return {}
    return {key: texts for key, value in fields.items() if (texts := _list_texts(value))}


def _list_texts(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str) and item.strip() and item.isprintable()]
