"""The side files of a model folder: its config, tokenizer and the like. Templates among them are never rendered."""

import functools
import json
from collections.abc import Callable, Iterator

from uqff.core.model import Assets, Config
from uqff.errors import MalformedError
from uqff.formats.impostors import diagnose_impostor
from uqff.formats.jsontext import read_object
from uqff.formats.side_files import read_side_file
from uqff.storage.folder import Folder, check_inside

CONFIG = "config.json"
_MODULES = "modules.json"
NAMES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "merges.txt",
    _MODULES,
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tekken.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)


def read_config(folder: Folder) -> Config | None:
    return read_object(folder.open(CONFIG)) if folder.has(CONFIG) else None


def _read(folder: Folder, name: str) -> bytes:
    """A side file as it is, except that text becomes UTF-8 without a byte-order mark: engines take no other."""
    source = folder.open(name)
    content = read_side_file(source)
    if content.startswith(b"version https://git-lfs") and (
        error := diagnose_impostor(content[:64], source.name)
    ):
        raise error
    if not name.endswith((".json", ".jinja", ".txt")):
        return content
    try:
        text = content.decode(json.detect_encoding(content))
        if name.endswith(".json"):
            json.loads(text)
        return text.encode()
    except (ValueError, RecursionError) as error:
        cause = (
            "is not UTF-8 text; save it as UTF-8"
            if isinstance(error, UnicodeError)
            else "is not valid JSON"
        )
        fallback = MalformedError("json-valid", f"the file {cause} ({error})", file=source.name)
        raise diagnose_impostor(content[:64], source.name) or fallback from None


def _module_files(folder: Folder) -> Iterator[str]:
    """The files of an embedding model's pooling and dense modules."""
    modules = json.loads(_read(folder, _MODULES))
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and module.get("path"):
            path = check_inside(module["path"], folder.path(_MODULES))
            yield from (f"{path}/{name}" for name in (CONFIG, "model.safetensors"))


def make_asset_lister(folder: Folder) -> Callable[[], Assets]:
    def listing() -> Assets:
        names = [*NAMES, *(_module_files(folder) if folder.has(_MODULES) else ())]
        return {name: functools.partial(_read, folder, name) for name in names if folder.has(name)}

    return listing
