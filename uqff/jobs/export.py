"""The files of a UQFF 1.2 export, and how they join what the folder holds already."""

import errno
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from uqff.core.model import Assets, Config
from uqff.core.plan import OutputFile, Outputs
from uqff.core.view import UNIT, View
from uqff.errors import ArgumentError, InvalidError, warn
from uqff.formats.assets import CONFIG, NAMES, read_config
from uqff.formats.jsontext import format_json, parse_object
from uqff.formats.safetensors.reading import read_container
from uqff.formats.uqff1.folder import DISPLACING, SUFFIX, parse_stem
from uqff.formats.uqff1.report import (
    REPORT,
    RequestedType,
    build_report,
    describe_output,
    read_report,
)
from uqff.formats.uqff1.writing import RESIDUAL, LayerViews, plan_residual_file, plan_shard_files
from uqff.models.architectures import is_tied
from uqff.models.layout import ROPE_LAYOUT
from uqff.quant.dtypes import F32
from uqff.quant.floats import split_range
from uqff.storage.folder import Folder, LocalFolder


@dataclass(frozen=True, slots=True)
class Variant:
    """One shard set. `name` is its files' stem, and its `quant` in the report."""

    name: str
    layers: Mapping[str, LayerViews]
    targets: Mapping[str, RequestedType] = field(default_factory=dict)


def side_files(config: Config | None, assets: Assets) -> list[OutputFile]:
    files = [] if config is None else [OutputFile.of_bytes(CONFIG, format_json(config))]
    return files + [OutputFile.of_bytes(name, read()) for name, read in sorted(assets.items())]


def present_names(folder: Path) -> list[str]:
    return LocalFolder(str(folder)).names() if folder.is_dir() else []


def check_export_folder(output: Path) -> None:
    if output.suffix.lower() in (SUFFIX, ".safetensors", ".gguf"):
        raise ArgumentError(
            f"a UQFF export is a folder of several files; name a folder, not {output.name}"
        )
    if stray := next(filter(DISPLACING.fullmatch, present_names(output)), None):
        message = "the engine would load these weights instead of the export's; write to a folder of its own"
        raise FileExistsError(errno.EEXIST, message, str(output / stray))


def _same_values(ours: View, theirs: View) -> bool:
    dtype = ours.dtype if ours.dtype == theirs.dtype else F32  # the engine widens its residual
    ranges = split_range(ours.size, UNIT)
    return ours.shape == theirs.shape and all(
        np.array_equal(ours.read_values(*bounds, dtype), theirs.read_values(*bounds, dtype))
        for bounds in ranges
    )


def _check_shared_residual(residual: Mapping[str, View], folder: Folder, other: str) -> None:
    theirs = read_container(folder.open(RESIDUAL)).entries
    for name in sorted(residual.keys() | theirs.keys()):
        if (
            name not in residual
            or name not in theirs
            or not _same_values(residual[name], theirs[name].view(name))
        ):
            message = f"it differs from this model's, and {other} needs it as it is; write to another folder"
            raise InvalidError("residual-shared", message, file=folder.path(RESIDUAL), tensor=name)


def _meaning(config: Config) -> dict[str, object]:
    """The settings that say how to read a shard set, and that no shape would show to be wrong."""
    return {
        "tie_word_embeddings": is_tied(config),
        ROPE_LAYOUT: config.get(ROPE_LAYOUT, "half_split"),
    }


def _check_shared_config(sides: list[OutputFile], folder: Folder, other: str) -> None:
    written, present = (
        next((file for file in sides if file.name == CONFIG), None),
        read_config(folder),
    )
    if written is None or present is None:
        return
    ours, theirs = _meaning(parse_object(written.constants[0][1], CONFIG)), _meaning(present)
    if key := next((key for key in ours if ours[key] != theirs[key]), None):
        message = f"its {key} differs from this model's, and {other} needs it as it is; write to another folder"
        raise InvalidError("residual-shared", message, file=folder.path(CONFIG))


def _warn_of_leftovers(output: Path, present: list[str], sides: list[OutputFile]) -> None:
    """They may be the user's own, so they stay. But an earlier model's chat template would override this one's."""
    if left := sorted(set(present).intersection(NAMES) - {file.name for file in sides}):
        warn(
            f"{output} holds {', '.join(left)}, which this model lacks; remove what belongs to another model"
        )


def plan_export(
    output: Path,
    variants: list[Variant],
    residual: Mapping[str, View],
    sides: list[OutputFile],
    metadata: Mapping[str, str],
    max_shard_size: int | None,
) -> Outputs:
    check_export_folder(output)
    files, described = [], []
    for variant in variants:
        shards = plan_shard_files(variant.name, variant.layers, metadata, max_shard_size)
        weights = {key: layer.weight for key, layer in variant.layers.items()}
        described.append(
            describe_output(
                variant.name, [shard.name for shard in shards], weights, variant.targets
            )
        )
        files += shards
    shared = [plan_residual_file(residual, metadata), *sides]
    ours, present = {variant.name for variant in variants}, present_names(output)
    earlier = {name for name in present if name.endswith(SUFFIX) and parse_stem(name) in ours}
    others = [name for name in present if name.endswith(SUFFIX) and name not in earlier]
    report = None
    folder = LocalFolder(str(output), mapped=False)
    try:
        if others:  # the new types join them, and what they rely on stays as it is
            report = read_report(folder)
            if folder.has(RESIDUAL):
                _check_shared_residual(residual, folder, others[0])
            _check_shared_config(sides, folder, others[0])
            shared = [file for file in shared if not folder.has(file.name)]
        elif earlier:
            _warn_of_leftovers(output, present, sides)
    finally:
        folder.close()
    kept = [
        entry for entry in (report or {}).get("outputs", []) if set(entry["shards"]) <= set(others)
    ]
    if clash := next((entry for entry in kept if entry["quant"].lower() in ours), None):
        message = (
            f"it holds {clash['quant']} already, as {clash['shards'][0]}; write to another folder"
        )
        raise FileExistsError(errno.EEXIST, message, str(output))
    files += [*shared, OutputFile.of_bytes(REPORT, build_report([*kept, *described], report))]
    return Outputs(
        files,
        sorted(earlier - {file.name for file in files}),
        frozenset([REPORT] if others else []),
    )
