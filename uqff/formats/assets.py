"""A model's config, and its assets: the side files that are copied along with its weights.

Assets are the tokenizer, the chat template and the like. They are read only when they are asked
for. No code among them is ever run.
"""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator

from uqff.core.model import Assets, Config
from uqff.errors import MalformedError, UqffError
from uqff.formats.impostors import diagnose_impostor
from uqff.formats.jsontext import read_object
from uqff.formats.side_files import decode_text, explain_failure, read_side_file
from uqff.storage.folder import Folder, check_inside, is_inside

CONFIG = "config.json"
MODULES = "modules.json"  # lists the subfolders of a sentence-transformers model
TEMPLATE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

_USUAL_TEMPLATES = ("rag.jinja", "tool_use.jinja")  # tried where a subfolder cannot be listed
_LICENCE = re.compile(
    r"((MODEL[-_])?LICEN[CS]E([-_][\w.-]+)?|NOTICE|COPYING|USE_POLICY)(\.(md|txt|pdf))?", re.I
)
_OTHER_VOCABULARY = re.compile(r"[\w-]+\.tiktoken|tiktoken\.model|tokenizer\.model\.v\w+")
_FILES_WITH_AUTO_MAP = (
    CONFIG,
    "preprocessor_config.json",
    "processor_config.json",
    TOKENIZER_CONFIG,
    "video_preprocessor_config.json",
)
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from +\.(?:(\w+) +import| +import +(\w+))", re.MULTILINE)
_TEXT_SUFFIXES = (".json", ".jinja", ".txt")
_LFS_POINTER = b"version https://git-lfs"
_MODEL_KEYS = ("model_type", "architectures", "hidden_size")
_CONFIG_HEAD_NBYTES = 64 << 10

NAMES = (
    "added_tokens.json",
    "audio_tokenizer_config.json",
    TEMPLATE,
    "chat_template.json",
    "config_sentence_transformers.json",
    "generation_config.json",
    "merges.txt",
    MODULES,
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "spm.model",
    "tekken.json",
    TOKENIZER,
    "tokenizer.model",
    TOKENIZER_CONFIG,
    "video_preprocessor_config.json",
    "vocab.json",
    "vocab.txt",
)
"""The files in a model's folder that count as its assets, and have fixed names."""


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
    if not name.endswith(_TEXT_SUFFIXES) or _LICENCE.fullmatch(name):
        return content
    with explain_failure(content, source.name):
        text = decode_text(content, "the file")
        if name.endswith(".json"):
            _check_json(text)
    return text.encode()


def _list_module_files(folder: Folder) -> Iterator[str]:
    """Yield the files that the pooling and dense modules of an embedding model may have."""
    if not folder.has(MODULES):
        return
    modules = json.loads(_read_asset(folder, MODULES))
    if not isinstance(modules, list):
        return
    for module in modules:
        if isinstance(module, dict) and module.get("path"):
            subfolder = check_inside(module["path"], folder.path(MODULES))
            yield f"{subfolder}/{CONFIG}"
            yield f"{subfolder}/model.safetensors"


def _list_named_templates(folder: Folder) -> Iterator[str]:
    """Yield the chat templates beside the default one. Unlisted, they are sought only with that."""
    if TEMPLATE_FOLDER in folder.names() or (not folder.names() and folder.has(TEMPLATE)):
        for name in folder.names_in(TEMPLATE_FOLDER) or _USUAL_TEMPLATES:
            if name.endswith(".jinja") and not name.startswith(".") and is_inside(name):
                yield f"{TEMPLATE_FOLDER}/{name}"


def _list_mapped_modules(folder: Folder, name: str) -> Iterator[str]:
    """Yield the modules that a file's `auto_map` names, as in `modeling_mine.MineModel`."""
    content = None
    with contextlib.suppress(UqffError):  # whoever reads the file itself reports its faults
        content = json.loads(_read_asset(folder, name))
    mapping = content.get("auto_map") if isinstance(content, dict) else None
    for entry in mapping.values() if isinstance(mapping, dict) else [mapping]:
        for reference in entry if isinstance(entry, list) else [entry]:
            module = str(reference).rpartition(".")[0]
            if re.fullmatch(r"\w{1,200}", module):  # else it is in another repository
                yield module


def _list_code_files(folder: Folder) -> list[str]:
    """Return the Python files that `auto_map` names, and those that they import in turn."""
    configs = filter(folder.has, _FILES_WITH_AUTO_MAP)
    waiting = [module for name in configs for module in _list_mapped_modules(folder, name)]
    found: list[str] = []
    while waiting:
        name = f"{waiting.pop()}.py"
        if name not in found and folder.has(name):
            found.append(name)
            imports = _RELATIVE_IMPORT.findall(read_side_file(folder.open(name)))
            waiting += [(module or member).decode() for module, member in imports]
    return sorted(found)


def _list_by_pattern(folder: Folder) -> list[str]:
    """A licence counts only beside a config. Elsewhere it may be that of anything else."""
    patterns = [_OTHER_VOCABULARY, _LICENCE] if folder.has(CONFIG) else []
    return [name for pattern in patterns for name in filter(pattern.fullmatch, folder.names())]


def make_asset_lister(folder: Folder) -> Callable[[], Assets]:
    """Return a function that lists the folder's assets, each with a function that reads it."""

    @functools.cache
    def list_assets() -> Assets:
        candidates = [
            *NAMES,
            *_list_module_files(folder),
            *_list_named_templates(folder),
            *_list_code_files(folder),
            *_list_by_pattern(folder),
        ]
        present = filter(folder.has, candidates)
        return {name: functools.partial(_read_asset, folder, name) for name in present}

    return list_assets
