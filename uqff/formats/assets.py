"""A model's config, and its assets: the side files that are copied along with its weights.

Assets are the tokenizer, the chat template and the like. They are read only when they are asked
for, and a template among them is never rendered.
"""

import functools
import json
from collections.abc import Callable, Iterator

from uqff.core.model import Assets, Config
from uqff.errors import MalformedError
from uqff.formats.impostors import diagnose_impostor
from uqff.formats.jsontext import read_object
from uqff.formats.side_files import decode_text, explain_failure, read_side_file
from uqff.storage.folder import Folder, check_inside

CONFIG = "config.json"
_MODULES = "modules.json"  # lists the subfolders of a sentence-transformers model
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")
_LFS_POINTER = b"version https://git-lfs"
_MODEL_KEYS = ("model_type", "architectures", "hidden_size")
_CONFIG_HEAD_NBYTES = 64 << 10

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
"""The files in a model's folder that count as its assets."""


def read_config(folder: Folder) -> Config | None:
    """Read the folder's config.json, or return None if it has none."""
    return read_object(folder.open(CONFIG)) if folder.has(CONFIG) else None


def mentions_model(folder: Folder) -> bool:
    """Tell whether a config.json that cannot be parsed starts like a model's all the same."""
    source = folder.open(CONFIG)
    head = source.read_bytes(0, min(source.size, _CONFIG_HEAD_NBYTES))
    text = head.decode(json.detect_encoding(head), "replace")
    return head.startswith(_LFS_POINTER) or any(f'"{key}"' in text for key in _MODEL_KEYS)


def _check_json(text: str) -> None:
    """Check the syntax only. An asset is copied, so it need not meet our stricter rules."""
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MalformedError("json-valid", f"the file is not valid JSON ({error})") from None


def _read_asset(folder: Folder, name: str) -> bytes:
    """Read an asset. Text becomes UTF-8 without a byte-order mark, as the runtimes require."""
    source = folder.open(name)
    content = read_side_file(source)
    # A Git LFS pointer would pass for plain text or for a binary file, so it is looked for first.
    if content.startswith(_LFS_POINTER) and (error := diagnose_impostor(content, source.name)):
        raise error
    if not name.endswith(_TEXT_SUFFIXES):
        return content
    with explain_failure(content, source.name):
        text = decode_text(content, "the file")
        if name.endswith(".json"):
            _check_json(text)
    return text.encode()


def _list_module_files(folder: Folder) -> Iterator[str]:
    """Yield the files that the pooling and dense modules of an embedding model may have."""
    if not folder.has(_MODULES):
        return
    modules = json.loads(_read_asset(folder, _MODULES))
    if not isinstance(modules, list):
        return
    for module in modules:
        if isinstance(module, dict) and module.get("path"):
            subfolder = check_inside(module["path"], folder.path(_MODULES))
            yield f"{subfolder}/{CONFIG}"
            yield f"{subfolder}/model.safetensors"


def make_asset_lister(folder: Folder) -> Callable[[], Assets]:
    """Return a function that lists the folder's assets, each with a function that reads it."""

    def list_assets() -> Assets:
        candidates = [*NAMES, *_list_module_files(folder)]
        present = filter(folder.has, candidates)
        return {name: functools.partial(_read_asset, folder, name) for name in present}

    return list_assets
