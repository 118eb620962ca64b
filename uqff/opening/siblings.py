"""Finding the files that together make up one model.

A folder may hold several models, each in one file or in many. This module groups the files into
*shard sets*, one for each model. It goes by their names, and by a shard index or UQFF report where
there is one. It reads no header, so the format of a set is only a guess until the set is opened.
"""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from uqff.errors import Findings, InvalidError, UqffError, quote
from uqff.formats.gguf import identity as gguf
from uqff.formats.pytorch import identity as pytorch
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.dcp import RANK_FILE
from uqff.formats.uqff1 import folder as export
from uqff.formats.uqff1.report import read_report
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.spelling import expand_home
from uqff.storage.folder import Folder, Location

# These are tried in a folder that cannot be listed, such as one on a plain web server.
_USUAL_NAMES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_USUAL_PYTORCH_NAMES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")


@dataclass(frozen=True, slots=True)
class ShardSet:
    """The files of one model.

    Attributes:
        kind: The format that the names suggest: "safetensors", "uqff", "dcp", "gguf" or "pytorch".
        variant: What tells this model from others in its folder, such as "q4k".
        names: The names of the files. This is empty if `index` lists them.
        index: The name of the shard index, if there is one.
    """

    kind: str
    variant: str
    names: tuple[str, ...]
    index: str | None = None


def _read_report_outputs(folder: Folder, findings: Findings) -> list[Any]:
    """Return what the folder's UQFF report lists. Without a sound one, the names must serve."""
    try:
        report = read_report(folder)
    except UqffError as error:
        findings.tolerate(error)
        return []
    return [] if report is None else list(report["outputs"])


def _find_uqff_sets(folder: Folder, names: list[str], findings: Findings) -> Iterator[ShardSet]:
    reported = set()
    for output in _read_report_outputs(folder, findings):
        reported.update(output["shards"])
        yield ShardSet("uqff", output["quant"], tuple(output["shards"]))

    shards_by_stem: dict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        if name in reported or not name.lower().endswith(export.SUFFIX):
            continue
        if match := export.SHARD.fullmatch(name):
            shards_by_stem[match["stem"]][int(match["number"])] = name
        else:
            yield ShardSet("uqff", export.parse_stem(name), (name,))
    for stem, shards in shards_by_stem.items():
        yield ShardSet("uqff", stem, tuple(shards[number] for number in sorted(shards)))


def _find_safetensors_sets(names: list[str]) -> Iterator[ShardSet]:
    """Yield the sets that have an index, then any distributed checkpoint, and then the rest."""
    sharded_variants = set()
    for name in names:
        if match := index_file.INDEX.fullmatch(name):
            variant = match["stem"] + (match["variant"] or "")
            sharded_variants.add(variant)
            yield ShardSet("safetensors", variant, (), index=name)

    rank_files = tuple(filter(RANK_FILE.fullmatch, names))
    if rank_files:
        yield ShardSet("dcp", "dcp", rank_files)

    suffix_length, present = len(index_file.SUFFIX), set(names)
    numbered_sets = set()
    for name in names:
        if not name.lower().endswith(index_file.SUFFIX) or name in rank_files or name == RESIDUAL:
            continue
        match = index_file.NUMBERED.fullmatch(name)
        if match is None:
            yield ShardSet("safetensors", name[:-suffix_length], (name,))
            continue
        variant = match["stem"] + match["suffix"][:-suffix_length]
        # Two saves with different counts of shards are two models, of which we cannot pick one.
        if variant not in sharded_variants and (variant, match["count"]) not in numbered_sets:
            numbered_sets.add((variant, match["count"]))
            shards = index_file.list_numbered_siblings(name, present.__contains__) or [name]
            yield ShardSet("safetensors", variant, tuple(shards))


def _find_gguf_sets(names: list[str]) -> Iterator[ShardSet]:
    # The count of shards is a part of the key, since a whole file and a split may share a stem.
    shards_by_model: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for name in names:
        if match := gguf.NUMBERED.fullmatch(name):
            shards_by_model[match["stem"], match["count"]].append(name)
        elif name.lower().endswith(gguf.SUFFIX):
            shards_by_model[name[: -len(gguf.SUFFIX)], None].append(name)
    for (stem, _), shards in shards_by_model.items():
        yield ShardSet("gguf", stem, tuple(shards))


def _find_pytorch_shards(name: str, has: Callable[[str], bool]) -> ShardSet:
    """Return the set of a PyTorch file. Its shards are numbered as those of safetensors are."""
    stem, suffix = os.path.splitext(name)

    def restore_suffix(shard: str) -> str:
        return shard.removesuffix(index_file.SUFFIX) + suffix

    alias = stem + index_file.SUFFIX
    match = index_file.NUMBERED.fullmatch(alias)
    shards = index_file.list_numbered_siblings(alias, lambda shard: has(restore_suffix(shard)))
    if not match or not shards:
        return ShardSet("pytorch", stem, (name,))
    variant = match["stem"] + match["suffix"].removesuffix(index_file.SUFFIX)
    return ShardSet("pytorch", variant, tuple(map(restore_suffix, shards)))


def _find_pytorch_sets(names: list[str]) -> Iterator[ShardSet]:
    """Yield the sets that have an index, and then the rest."""
    sharded_variants = set()
    for name in names:
        if match := pytorch.INDEX.fullmatch(name):
            variant = match["stem"] + (match["variant"] or "")
            sharded_variants.add(variant)
            yield ShardSet("pytorch", variant, (), index=name)

    present = set(names)
    taken: set[str] = set()
    for name in filter(pytorch.may_hold_weights, names):
        if name not in taken:
            found = _find_pytorch_shards(name, present.__contains__)
            taken.update(found.names)
            is_shard = os.path.splitext(name)[0] != found.variant
            if not (is_shard and found.variant in sharded_variants):
                yield found


def list_shard_sets(folder: Folder, findings: Findings) -> list[ShardSet]:
    """Return one set for each model in the folder. Hidden files are left out.

    PyTorch's files count only where there is no other model. Elsewhere they are a second copy of
    the weights, or no weights at all.
    """
    listed = [name for name in folder.names() if not name.startswith(".")]
    names = listed or list(filter(folder.has, _USUAL_NAMES))
    sets = [
        *_find_uqff_sets(folder, names, findings),
        *_find_safetensors_sets(names),
        *_find_gguf_sets(names),
    ]
    return sets or list(_find_pytorch_sets(listed or [*filter(folder.has, _USUAL_PYTORCH_NAMES)]))


def _list_names_with(folder: Folder, name: str) -> list[str]:
    """Return the folder's names, with `name` among them even if the folder cannot be listed."""
    return sorted({name, *folder.names()})


def _find_rank_set(folder: Folder, name: str, findings: Findings) -> ShardSet:
    if not folder.names():
        message = (
            "its folder cannot be listed, so the other ranks' files cannot be found; "
            "download them all"
        )
        findings.fail(InvalidError("dcp-complete", message, file=folder.path(name)))
    rank_files = filter(RANK_FILE.fullmatch, _list_names_with(folder, name))
    return ShardSet("dcp", "dcp", tuple(rank_files))


def _find_safetensors_set(folder: Folder, name: str) -> ShardSet:
    match = index_file.NUMBERED.fullmatch(name)
    shards = index_file.list_numbered_siblings(name, folder.has)
    if not match or not shards:
        return ShardSet("safetensors", name.rpartition(".")[0], (name,))
    stem = match["stem"]
    variant_suffix = match["suffix"].removesuffix(index_file.SUFFIX)  # such as ".fp16"
    index = f"{stem}.safetensors.index{variant_suffix}.json"
    if folder.has(index) and name in index_file.read_index(folder, index).shards:
        return ShardSet("safetensors", stem, (), index=index)
    return ShardSet("safetensors", stem, tuple(shards))


def _find_pytorch_set(folder: Folder, name: str) -> ShardSet:
    files = _find_pytorch_shards(name, folder.has)
    index = f"{files.variant}.bin.index.json"
    is_shard = len(files.names) > 1
    if is_shard and folder.has(index) and name in index_file.read_index(folder, index).shards:
        return ShardSet("pytorch", files.variant, (), index=index)
    return files


def replace_stale_index(folder: Folder, files: ShardSet, findings: Findings) -> ShardSet:
    """If an index names only absent files, take the one whole set of shards that lies beside it."""
    if files.index is None:
        return files
    listed = index_file.read_index(folder, files.index).shards
    if any(map(folder.has, listed)):
        return files
    shards = list(filter(index_file.NUMBERED.fullmatch, folder.names()))
    whole_sets = [
        found
        for found in _find_safetensors_sets(shards)
        if found.variant == files.variant and set(found.names) <= set(shards)
    ]
    if len(whole_sets) != 1:
        return files
    message = (
        "it is ignored, as none of the files that it names is there, and a whole set of shards is, "
        f"from {quote(whole_sets[0].names[0])} on; remove it"
    )
    findings.warn("index-shadowed", message, file=folder.path(files.index))
    return whole_sets[0]


def find_set_of_file(folder: Folder, name: str, findings: Findings) -> ShardSet:
    """Return the set that one file belongs to.

    A GGUF file comes back as a single safetensors file. It is told by its content afterwards, and
    finds its own siblings through its keys.
    """
    if index_file.INDEX.fullmatch(name):
        return ShardSet("safetensors", name.partition(".")[0], (), index=name)
    if pytorch.INDEX.fullmatch(name):
        return ShardSet("pytorch", name.partition(".")[0], (), index=name)
    if name.lower().endswith(pytorch.SUFFIXES):
        return _find_pytorch_set(folder, name)
    if name.lower().endswith(export.SUFFIX):
        sets = _find_uqff_sets(folder, _list_names_with(folder, name), findings)
        return next(shard_set for shard_set in sets if name in shard_set.names)
    if RANK_FILE.fullmatch(name):
        return _find_rank_set(folder, name, findings)
    return _find_safetensors_set(folder, name)


def resolve_sharded_name(location: Location) -> Location:
    """Let the path that a model was saved to stand for its shards.

    After a sharded save no file has that name. So model.safetensors and pytorch_model.bin resolve
    to their index, model.uqff to model-0.uqff, and model.gguf to its first part. Any other location
    is returned as it is.
    """
    if not isinstance(location, str | os.PathLike):
        return location
    path = expand_home(location)
    if os.path.lexists(path):
        return location
    stem, suffix = os.path.splitext(path)
    if suffix.lower() == index_file.SUFFIX:
        substitute = index_file.name_index(path)
    elif suffix == ".bin":
        substitute = f"{path}.index.json"
    elif suffix.lower() == export.SUFFIX:
        substitute = f"{stem}-0{suffix}"
    elif suffix.lower() == gguf.SUFFIX:
        first_parts = glob.glob(f"{glob.escape(stem)}-00001-of-{'[0-9]' * 5}{gguf.SUFFIX}")
        substitute = first_parts[0] if len(first_parts) == 1 else path
    else:
        return location
    return substitute if os.path.isfile(substitute) else location
