"""Which files make up the model that a folder, or one file in it, stands for."""

import errno
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from uqff.errors import Findings, InvalidError, UnsupportedError, UqffError, quote
from uqff.formats.containers import read_containers
from uqff.formats.gguf import splits
from uqff.formats.jsontext import read_object
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.dcp import RANK_FILE, has_sharding
from uqff.formats.safetensors.patching import check_whole
from uqff.formats.uqff1 import folder as export
from uqff.formats.uqff1.report import read_report
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.quant.names import normalize_type_name
from uqff.storage import staging
from uqff.storage.folder import Folder, Location, is_url

_USUAL = ("model.safetensors", "model.safetensors.index.json")
_UNREADABLE = {
    r".*\.distcp": "a PyTorch distributed checkpoint in .distcp form, which is pickled; save it with "
    "HuggingFaceStorageWriter, which writes safetensors",
    r".*\.(bin|pt|pth|ckpt|pkl)": "a pickle checkpoint, which can run code when loaded and is never opened here; get "
    "the model's safetensors files, or load it with torch and store it with uqff.save",
}


@dataclass(frozen=True, slots=True)
class ShardSet:
    kind: str  # by the names; the content has the last word
    variant: str
    names: tuple[str, ...]  # empty if an index gives them
    index: str | None = None


def _uqff_sets(folder: Folder, names: list[str], findings: Findings) -> Iterator[ShardSet]:
    try:
        outputs = (read_report(folder) or {}).get("outputs", [])
    except UqffError as error:
        findings.tolerate(error)
        outputs = []
    yield from (ShardSet("uqff", output["quant"], tuple(output["shards"])) for output in outputs)
    listed = {shard for output in outputs for shard in output["shards"]}
    numbered: dict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        if name.lower().endswith(export.SUFFIX) and name not in listed:
            if match := export.SHARD.fullmatch(name):
                numbered[match["stem"]][int(match["number"])] = name
            else:
                yield ShardSet("uqff", export.parse_stem(name), (name,))
    for stem, present in numbered.items():
        yield ShardSet("uqff", stem, tuple(present[number] for number in sorted(present)))


def _safetensors_sets(names: list[str]) -> Iterator[ShardSet]:
    indexed = set()
    for name in names:
        if match := index_file.INDEX.fullmatch(name):
            indexed.add(variant := match["stem"] + (match["variant"] or ""))
            yield ShardSet("safetensors", variant, (), name)
    if pieces := tuple(filter(RANK_FILE.fullmatch, names)):
        yield ShardSet("dcp", "dcp", pieces)
    for name in names:
        if not name.lower().endswith(index_file.SUFFIX) or name in pieces or name == RESIDUAL:
            continue
        match = index_file.NUMBERED.fullmatch(name)
        variant = (match["stem"] + match["suffix"] if match else name)[: -len(index_file.SUFFIX)]
        if match is None:
            yield ShardSet("safetensors", variant, (name,))
        elif variant not in indexed:
            indexed.add(variant)
            yield ShardSet(
                "safetensors", variant, tuple(index_file.list_numbered_siblings(name) or [name])
            )


def _gguf_sets(names: list[str]) -> Iterator[ShardSet]:
    parts = defaultdict(list)
    for name in names:
        if name.lower().endswith(splits.SUFFIX):
            match = splits.NUMBERED.fullmatch(name)
            parts[
                (match["stem"], match["count"]) if match else (name[: -len(splits.SUFFIX)], "")
            ].append(name)
    return (ShardSet("gguf", stem, tuple(found)) for (stem, _), found in parts.items())


def list_shard_sets(folder: Folder, findings: Findings) -> list[ShardSet]:
    names = [name for name in folder.names() if not name.startswith(".")] or list(
        filter(folder.has, _USUAL)
    )
    return [*_uqff_sets(folder, names, findings), *_safetensors_sets(names), *_gguf_sets(names)]


def _nothing_here(folder: Folder) -> Exception:
    names = folder.names()
    if not names and is_url(folder.name):
        return FileNotFoundError(
            errno.ENOENT, "the folder is absent or cannot be listed; name a file in it", folder.name
        )
    for pattern, cause in _UNREADABLE.items():
        if name := next((name for name in names if re.fullmatch(pattern, name)), None):
            return UnsupportedError("format-known", f"it is {cause}", file=folder.path(name))
    if RESIDUAL in names:
        message = f"it holds {RESIDUAL} and none of the .uqff shards that go with it; download them into it"
        return InvalidError("shards-complete", message, file=folder.name)
    return FileNotFoundError(
        errno.ENOENT, "the folder holds no .uqff, .safetensors or .gguf file", folder.name
    )


def _matching(sets: list[ShardSet], variant: str) -> list[ShardSet]:
    wanted = variant.lower()
    exact = [
        s
        for s in sets
        if s.variant.lower() in (wanted, normalize_type_name(wanted))
        or variant in (*s.names, s.index)
    ]
    return exact or [s for s in sets if re.search(rf"[-._]{re.escape(wanted)}$", s.variant.lower())]


def _labels(sets: list[ShardSet]) -> list[str]:
    """What chooses each set: its variant, or one of its files where two share that."""
    counts = Counter(s.variant.lower() for s in sets)
    return [
        s.variant if counts[s.variant.lower()] == 1 else s.index or next(iter(s.names), s.variant)
        for s in sets
    ]


def _are_ranks(folder: Folder, sets: list[ShardSet]) -> bool:
    """Whether what look like several models are the files of one distributed checkpoint, which may have any names."""
    if any(s.index or s.kind not in ("safetensors", "dcp") for s in sets):
        return False
    containers = read_containers(
        folder, [name for s in sets for name in s.names], Findings(collect=True)
    )
    return bool(containers) and all(map(has_sharding, containers))


def choose_set(folder: Folder, variant: str | None, findings: Findings) -> ShardSet:
    sets = list_shard_sets(folder, findings)
    if not sets:
        raise _nothing_here(folder)
    if variant is not None:
        chosen = _matching(sets, str(variant))  # a type may be given by its number
    else:
        usual = [s for s in sets if s.kind == "safetensors" and s.variant == "model"]
        chosen = [s for s in sets if s.kind == "uqff"] or usual or sets
    if (
        len(chosen) == 2
        and chosen[0].index
        and chosen[0].variant == chosen[1].variant
        and chosen[1].kind != "gguf"
    ):
        message = f"it is ignored, as transformers ignores it, because {chosen[1].names[0]} lies beside it"
        findings.warn("index-shadowed", message, file=folder.path(chosen[0].index))
        return chosen[1]
    if len(chosen) > 1 and variant is None and _are_ranks(folder, chosen):
        return ShardSet("dcp", "dcp", tuple(name for s in chosen for name in s.names))
    if len(chosen) != 1:
        cause = "several models" if chosen else f"no model {quote(variant)}"
        offer = quote(_labels(chosen or sets), 400)
        message = f"the folder holds {cause}; name a file in it, or choose with --variant (variant=) from {offer}"
        raise InvalidError("folder-one-model", message, file=folder.name)
    return chosen[0]


def find_set_of_file(folder: Folder, name: str, findings: Findings) -> ShardSet:
    """The set that one file belongs to."""
    if index_file.INDEX.fullmatch(name):
        return ShardSet("safetensors", name.partition(".")[0], (), name)
    if name.lower().endswith(export.SUFFIX):
        return next(
            s
            for s in _uqff_sets(folder, sorted({name, *folder.names()}), findings)
            if name in s.names
        )
    if RANK_FILE.fullmatch(name):
        if not folder.names():
            message = "its folder cannot be listed, so the other ranks' files cannot be found; download them all"
            findings.fail(InvalidError("dcp-complete", message, file=folder.path(name)))
        return ShardSet(
            "dcp", "dcp", tuple(filter(RANK_FILE.fullmatch, sorted({name, *folder.names()})))
        )
    if (match := index_file.NUMBERED.fullmatch(name)) and (
        siblings := index_file.list_numbered_siblings(name)
    ):
        index = f"{match['stem']}.safetensors.index{match['suffix'].removesuffix(index_file.SUFFIX)}.json"
        if folder.has(index) and name in index_file.read_index(folder, index).shards:
            return ShardSet("safetensors", match["stem"], (), index)
        return ShardSet("safetensors", match["stem"], tuple(siblings))
    return ShardSet("safetensors", name.rpartition(".")[0], (name,))


def resolve_sharded_name(location: Location) -> Location:
    """A path that was saved to in shards names no file. It stands for their index, or for the first of them."""
    if not isinstance(location, str | os.PathLike) or os.path.lexists(location):
        return location
    stem, suffix = os.path.splitext(os.fsdecode(location))
    other = {
        index_file.SUFFIX: index_file.name_index(stem + suffix),
        export.SUFFIX: f"{stem}-0{suffix}",
    }.get(suffix.lower())
    return other if other is not None and os.path.isfile(other) else location


def check_published(folder: Folder, name: str | None) -> None:
    """Refuse a folder that is between the renames of one write: its files may be a mix of old and new."""
    for stage in folder.names():
        if stage.endswith(staging.SUFFIX) and folder.has(commit := f"{stage}/{staging.COMMIT}"):
            listing = read_object(folder.open(commit))
            if name is None or name in staging.list_affected_names(listing):
                message = "a write was interrupted while its files were being renamed; run it again to finish"
                raise InvalidError(
                    "publish-complete", message, file=folder.path(name) if name else folder.name
                )


def check_headers_whole(folder: Folder, name: str | None, files: ShardSet) -> None:
    """Refuse a model with a file whose header an edit has left half-written."""
    present = set(folder.names())
    if any(other.endswith(staging.SUFFIX) for other in present):
        for other in sorted(
            present if name is None or files.index else {*files.names, RESIDUAL} & present
        ):
            check_whole(folder, other)
