"""Choosing one model from a folder, or explaining why none can be chosen.

A caller may name a variant. Without one, a UQFF export is preferred, then the checkpoint named
`model` or `pytorch_model`, and then whatever else there is. If that leaves several models, the
caller has to choose.
"""

import errno
import re
from collections import Counter
from contextlib import suppress

from uqff.errors import Findings, InvalidError, UnsupportedError, UqffError, quote
from uqff.formats.containers import read_containers
from uqff.formats.pytorch.identity import USUAL_STEM
from uqff.formats.safetensors.dcp import has_sharding
from uqff.formats.safetensors.index_file import read_index
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.opening.siblings import ShardSet, list_shard_sets
from uqff.quant.names import normalize_type_name
from uqff.storage.folder import Folder, is_url

# The names of checkpoints that we never open, and what to tell the user about each.
_UNREADABLE = {
    r".*\.distcp": (
        "a PyTorch distributed checkpoint in .distcp form, which is pickled; "
        "save it with HuggingFaceStorageWriter, which writes safetensors"
    ),
    r".*\.pkl": (
        "a bare pickle, which is not read; "
        "get the model's safetensors files, or load it with torch and store it with uqff.save"
    ),
}
_USUAL_CHECKPOINTS = (("safetensors", "model"), ("pytorch", USUAL_STEM))
_IMATRIX_STEM = re.compile(r"(.*\.)?imatrix", re.I)  # as `quantize` leaves one beside its output


def _make_no_model_error(folder: Folder) -> Exception:
    names = folder.names()
    if not names and is_url(folder.name):
        message = "the folder is absent or cannot be listed; name a file in it"
        return FileNotFoundError(errno.ENOENT, message, folder.name)
    for pattern, description in _UNREADABLE.items():
        for name in names:
            if re.fullmatch(pattern, name):
                message = f"it is {description}"
                return UnsupportedError("format-known", message, file=folder.path(name))
    if RESIDUAL in names:
        message = (
            f"it holds {RESIDUAL} and none of the .uqff shards that go with it; "
            "download them into it"
        )
        return InvalidError("shards-complete", message, file=folder.name)
    message = "the folder holds no .uqff, .safetensors or .gguf file, nor PyTorch's weights"
    return FileNotFoundError(errno.ENOENT, message, folder.name)


def _select_by_variant(sets: list[ShardSet], variant: str) -> list[ShardSet]:
    """Select the sets that `variant` names, or else those whose variant ends in it as a word."""
    wanted = variant.lower()
    spellings = (wanted, normalize_type_name(wanted))

    def is_named(shard_set: ShardSet, spelling: str) -> bool:
        is_own_file = variant in shard_set.names or variant == shard_set.index
        return is_own_file or shard_set.variant.lower() == spelling

    # The caller's own spelling comes first, since the mix q6_k may lie beside the type q6k.
    for spelling in spellings:
        if named := [shard_set for shard_set in sets if is_named(shard_set, spelling)]:
            return named
    ending = re.compile(rf"[-._]{re.escape(wanted)}$")
    if ending_alike := [each for each in sets if ending.search(each.variant.lower())]:
        return ending_alike

    def ends_in_same_type(shard_set: ShardSet) -> bool:
        last_word = re.split("[-.]", shard_set.variant)[-1]
        return not last_word.isdigit() and normalize_type_name(last_word) in spellings

    return list(filter(ends_in_same_type, sets))


def _select_by_default(sets: list[ShardSet]) -> list[ShardSet]:
    exports = [shard_set for shard_set in sets if shard_set.kind == "uqff"]
    checkpoints = [
        shard_set for shard_set in sets if (shard_set.kind, shard_set.variant) in _USUAL_CHECKPOINTS
    ]
    models = [
        shard_set
        for shard_set in sets
        if shard_set.kind != "gguf" or not _IMATRIX_STEM.fullmatch(shard_set.variant)
    ]
    return exports or checkpoints or models or sets


def _list_choices(sets: list[ShardSet]) -> list[str]:
    """Return what to type for each set: its variant, or one of its files if two share a variant."""
    variant_counts = Counter(shard_set.variant.lower() for shard_set in sets)
    choices = []
    for shard_set in sets:
        if variant_counts[shard_set.variant.lower()] == 1:
            choices.append(shard_set.variant)
        else:
            choices.append(shard_set.index or shard_set.names[0])
    return choices


def list_variants(folder: Folder) -> list[str]:
    """Return, for each model in a folder, the variant that chooses it."""
    # Faults are dropped here. They are reported when a set is opened.
    return _list_choices(list_shard_sets(folder, Findings(collect=True)))


def _list_files(sets: list[ShardSet]) -> tuple[str, ...]:
    return tuple(name for shard_set in sets for name in shard_set.names)


def _are_rank_files(folder: Folder, sets: list[ShardSet]) -> bool:
    """Tell whether these sets are really one distributed checkpoint, whose files have any names."""
    if any(shard_set.index or shard_set.kind not in ("safetensors", "dcp") for shard_set in sets):
        return False
    # Faults are dropped here. They are reported when the chosen set is opened.
    containers = read_containers(folder, _list_files(sets), Findings(collect=True))
    return bool(containers) and all(map(has_sharding, containers))


def choose_set(folder: Folder, variant: str | None, findings: Findings) -> ShardSet:
    """Return the files of the one model that the folder and the variant stand for.

    Raises:
        InvalidError: Several models fit or none does, or the folder has only a residual.
        UnsupportedError: The folder holds only a checkpoint in a form that is not read.
        FileNotFoundError: The folder holds no model at all.
    """
    sets = list_shard_sets(folder, findings)
    if not sets:
        raise _make_no_model_error(folder)
    if variant is None:
        candidates = _select_by_default(sets)
    else:
        candidates = _select_by_variant(sets, str(variant))  # a type may be given by its number
    if len(candidates) == 1:
        return candidates[0]

    # A single file wins over an index of the same name. Sets with an index are listed first.
    if len(candidates) == 2:
        indexed, single = candidates
        if indexed.index and indexed.variant == single.variant and single.kind != "gguf":
            _warn_of_shadowed_index(folder, indexed.index, single.names[0], findings)
            return single
    if variant is None and _are_rank_files(folder, candidates):
        return ShardSet("dcp", "dcp", _list_files(candidates))

    held = "several models" if candidates else f"no model {quote(variant)}"
    choices = quote(_list_choices(candidates or sets), 400)
    message = (
        f"the folder holds {held}; "
        f"name a file in it, or choose with --variant (variant=) from {choices}"
    )
    raise InvalidError("folder-one-model", message, file=folder.name)


def _warn_of_shadowed_index(folder: Folder, index: str, file: str, findings: Findings) -> None:
    """mlx_lm writes an index for a single file too, and nothing is lost by ignoring that."""
    with suppress(UqffError):
        if list(read_index(folder, index).shards) == [file]:
            return
    message = f"it is ignored, as transformers ignores it, because {file} lies beside it"
    findings.warn("index-shadowed", message, file=folder.path(index))
