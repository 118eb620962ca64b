"""The files of a UQFF 1.2 export, and how they join those that the folder holds already.

A folder may hold several variants of one model. Each has its own shards, and all share the
residual, the config, the tokenizer and the report that lists them. So a variant joins others only
if nothing shows that it comes from another source.
"""

import contextlib
import errno
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from uqff.architectures.tying import TIE_KEY, is_tied
from uqff.core.model import Config, Model
from uqff.core.plan import OutputFile, Outputs
from uqff.core.view import UNIT, View
from uqff.errors import InvalidError, UqffError, quote, warn_of_fault
from uqff.formats.assets import CONFIG, read_config
from uqff.formats.safetensors.reading import read_container
from uqff.formats.uqff1.folder import SHARD, SUFFIX, parse_stem
from uqff.formats.uqff1.report import (
    REPORT,
    RequestedType,
    build_report,
    describe_output,
    read_report,
)
from uqff.formats.uqff1.writing import RESIDUAL, LayerViews, plan_residual_file, plan_shard_files
from uqff.quant.dense import Dense
from uqff.quant.dtypes import F32
from uqff.quant.floats import split_range
from uqff.quant.types import TYPES
from uqff.sources.fingerprint import Fingerprint, read_fingerprint
from uqff.sources.labels import read_encoding_labels
from uqff.sources.uqff_export import ROPE_LAYOUT
from uqff.storage.folder import Folder, LocalFolder
from uqff.targets.files import (
    collect_metadata,
    list_present_files,
    make_source_metadata,
    plan_side_files,
)
from uqff.targets.mistralrs.common import name_shard_set
from uqff.targets.replacing import find_stale_side_files, is_loaded, list_foreign_side_files
from uqff.targets.target import Request, Variant

_TRACES_OF_SAVING = ("dtype", "torch_dtype", "transformers_version", "_name_or_path")


def plan_export(request: Request, model: Model, variants: Sequence[Variant]) -> Outputs:
    """Lay out the variants' shards, and those shared files that the folder must get."""
    output = request.output
    metadata, residual = collect_metadata(request, model), variants[0].residual
    residual_file = plan_residual_file(residual, metadata)
    files, descriptions, needed = [], [], []
    for variant in variants:
        stem = name_shard_set(request, model, variant)
        shards = _plan_shards(request, model, variant)
        descriptions.append(_describe_variant(stem, shards, variant))
        needed.append([*shards, residual_file])
        files += shards
    side_files = plan_side_files(model)

    stems, present = {entry["quant"] for entry in descriptions}, list_present_files(output)
    present_shards = [name for name in present if name.endswith(SUFFIX)]
    replaced = {name for name in present_shards if parse_stem(name) in stems}
    others = [name for name in present_shards if name not in replaced]
    report, stale_side_files = None, []
    if others:  # the new variants join them
        with contextlib.closing(LocalFolder(str(output), mapped=False)) as folder:
            report = read_report(folder)
            _check_same_residual(residual, folder, others[0])
            _check_same_config(model.config, folder, others[0])
            is_proven = _check_same_source(variants[0].fingerprint, folder, others)
        if not request.force or model.config is None:
            _tell_of_kept_files(output, model, side_files, is_proven=is_proven)
            side_files = [file for file in side_files if not (output / file.name).is_file()]
        else:
            stale_side_files = list_foreign_side_files(output, model)
    else:
        stale_side_files = find_stale_side_files(request, model, replaced)

    kept = _list_kept_descriptions(output, report, others, stems)
    if not others or RESIDUAL not in present:
        files.append(residual_file)
    else:
        residual_file.nbytes = (output / RESIDUAL).stat().st_size  # The variants need that one.
    files += side_files
    files.append(OutputFile.of_bytes(REPORT, build_report([*kept, *descriptions], report)))
    stale = sorted(replaced - {file.name for file in files}) + stale_side_files
    return Outputs(files, stale, amended=frozenset([REPORT] if others else []), variants=needed)


def plan_weight_files(request: Request, model: Model, variant: Variant) -> list[OutputFile]:
    """Lay out one variant's shards and its residual, without checking what the folder holds.

    A residual that stays in the folder for other variants counts in place of ours.
    """
    residual = plan_residual_file(variant.residual, collect_metadata(request, model))
    stems = {
        name_shard_set(request, model, replace(variant, name=name)) for name in request.budgets
    }
    present = list_present_files(request.output)
    has_others = any(name.endswith(SUFFIX) and parse_stem(name) not in stems for name in present)
    if has_others and RESIDUAL in present:
        residual.nbytes = (request.output / RESIDUAL).stat().st_size
    return [*_plan_shards(request, model, variant), residual]


def _plan_shards(request: Request, model: Model, variant: Variant) -> list[OutputFile]:
    layers = {key: LayerViews(layer.weight, layer.bias) for key, layer in variant.layers.items()}
    encoding = {} if variant.is_retyped else read_encoding_labels(model)
    return plan_shard_files(
        name_shard_set(request, model, variant),
        layers,
        encoding | collect_metadata(request, model),
        request.max_shard_size,
        make_source_metadata(variant),
    )


def _describe_variant(stem: str, shards: Sequence[OutputFile], variant: Variant) -> dict[str, Any]:
    """Return a variant's entry in the report."""
    main_type = variant.name or stem
    default = main_type if main_type in TYPES else None
    requested = {
        key: RequestedType(default or codec.name, codec.name, reason)
        for key, (codec, reason) in variant.requested.items()
        if not isinstance(codec, Dense)
    }
    weights = {key: layer.weight for key, layer in variant.layers.items()}
    return describe_output(stem, [shard.name for shard in shards], weights, requested)


def _list_kept_descriptions(
    output: Path, report: Mapping[str, Any] | None, other_shards: list[str], stems: set[str]
) -> list[dict[str, Any]]:
    """Return the earlier report's entries for the variants that stay."""
    entries = [] if report is None else report["outputs"]
    kept = [entry for entry in entries if set(entry["shards"]) <= set(other_shards)]
    for entry in kept:
        if entry["quant"].lower() in map(str.lower, stems):
            clash = f"it holds {entry['quant']} already, as {entry['shards'][0]}"
            raise FileExistsError(errno.EEXIST, f"{clash}; write to another folder", str(output))
    return kept


def _make_sharing_error(what: str, other_shard: str, file: str) -> InvalidError:
    message = f"{what} differs from this model's, and {other_shard} needs it as it is"
    return InvalidError("residual-shared", f"{message}; write to another folder", file=file)


def _check_same_residual(ours: Mapping[str, View], folder: Folder, other_shard: str) -> None:
    if not folder.has(RESIDUAL):
        return
    theirs = read_container(folder.open(RESIDUAL)).entries
    for name in sorted(ours.keys() | theirs.keys()):
        is_in_both = name in ours and name in theirs
        if not is_in_both or not _have_same_values(ours[name], theirs[name].view(name)):
            error = _make_sharing_error("it", other_shard, folder.path(RESIDUAL))
            error.tensor = name
            raise error


def _have_same_values(ours: View, theirs: View) -> bool:
    dtype = ours.dtype if ours.dtype == theirs.dtype else F32  # mistral.rs widens its residual
    return ours.shape == theirs.shape and all(
        np.array_equal(ours.read_values(start, stop, dtype), theirs.read_values(start, stop, dtype))
        for start, stop in split_range(ours.size, UNIT)
    )


def _check_same_config(ours: Config | None, folder: Folder, other_shard: str) -> None:
    theirs = read_config(folder)
    if ours is None or theirs is None:
        return
    our_settings, their_settings = _select_hidden_settings(ours), _select_hidden_settings(theirs)
    for key, value in our_settings.items():
        if value != their_settings[key]:
            raise _make_sharing_error(f"its {key}", other_shard, folder.path(CONFIG))


def _select_hidden_settings(config: Config) -> dict[str, object]:
    """Return the settings that say how to read shards, and that no shape would show to be wrong."""
    return {TIE_KEY: is_tied(config), ROPE_LAYOUT: config.get(ROPE_LAYOUT, "half_split")}


def _check_same_source(ours: Fingerprint | None, folder: Folder, shards: list[str]) -> bool:
    """Refuse to join a variant of another source. Return whether any could be compared with."""
    is_compared = False
    for shard in shards:
        theirs = _read_fingerprint_of_shard(folder, shard)
        if ours is None or theirs is None:
            continue
        if difference := ours.describe_difference(theirs):
            message = (
                f"it was made from other weights, which differ from this model's in {difference}; "
                "the source is another model, such as a fine-tune, or has since been narrowed or "
                "merged with an adapter; write to another folder"
            )
            raise InvalidError("source-shared", message, file=folder.path(shard))
        is_compared = True
    return is_compared


def _read_fingerprint_of_shard(folder: Folder, name: str) -> Fingerprint | None:
    match = SHARD.fullmatch(name)
    if match is not None and match["number"] != "0":
        return None
    try:
        return read_fingerprint(read_container(folder.open(name)).metadata or {})
    except UqffError:  # Another variant's damage is for `verify` to report.
        return None


def _differs(planned: OutputFile, path: Path, model: Model) -> bool:
    if not is_loaded(planned.name) or not path.is_file() or planned.is_at(path):
        return False
    if planned.name != CONFIG:
        return True
    with contextlib.closing(LocalFolder(str(path.parent))) as folder:
        return _drop_traces(read_config(folder) or {}) != _drop_traces(model.config or {})


def _drop_traces(config: Config) -> Config:
    """Leave out the keys that change when a model is merely saved again, or widened."""
    return {
        key: _drop_traces(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _TRACES_OF_SAVING
    }


def _tell_of_kept_files(
    output: Path, model: Model, planned: Sequence[OutputFile], *, is_proven: bool
) -> None:
    """Name the side files that stay in the folder, although the model has others or none.

    Unless the other variants are proven to be ours, another program may have written these files,
    which then differ as a matter of course.
    """
    differing = [file.name for file in planned if _differs(file, output / file.name, model)]
    if model.config is not None:
        differing += list_foreign_side_files(output, model)
    if not differing:
        return
    message = (
        f"{output} keeps {quote(sorted(differing), 400)} of its other variants, which differ from "
        "this model's; --force (force=True) replaces them"
    )
    if is_proven:
        warn_of_fault(message)
    else:
        logging.getLogger("uqff").info("note: %s", message)
