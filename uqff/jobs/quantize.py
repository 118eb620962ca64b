"""`uqff.quantize`, which reads its arguments here. `quantize_recipe` plans the job."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from uqff.errors import ArgumentError
from uqff.execution.execute import Running, execute
from uqff.execution.workers import Progress
from uqff.formats.shard_sizes import parse_size
from uqff.jobs.keys import Keys, collect_job_keys
from uqff.jobs.mixes import find_mix
from uqff.jobs.naming import check_name
from uqff.jobs.quantize_recipe import QuantizeRecipe, QuantizeResult
from uqff.jobs.source import Adapters, JobSource, describe_source
from uqff.jobs.texts import Texts
from uqff.opening.models import Reading
from uqff.quant.names import find_codec, normalize_type_name
from uqff.quant.types import ENCODED_TYPES
from uqff.spelling import make_path, normalize_format_name
from uqff.storage.folder import Location

if TYPE_CHECKING:
    from uqff.jobs.budgets import Budget

__all__ = ["QuantizeResult", "quantize"]

_FORMATS = ("uqff", "gguf", "mlx")


def quantize(
    source: JobSource,
    output: str | os.PathLike[str],
    type: str | int | Iterable[str] | None = None,
    *,
    mix: str | Iterable[str] | None = None,
    size: int | str | Iterable[int | str] | None = None,
    bits: float | str | Iterable[float | str] | None = None,
    name: str | None = None,
    to: Literal["uqff", "gguf", "mlx"] | None = None,
    imatrix: Location | None = None,
    calibrate: bool = False,
    text: Texts = (),
    tokens: int | None = None,
    device: str | None = None,
    pin: Mapping[str, str] | Iterable[str] = (),
    topology: Location | None = None,
    lora: Adapters = (),
    config: Mapping[str, Any] | None = None,
    set: Keys = (),
    card: bool = False,
    dry_run: bool = False,
    strict: bool = False,
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
    threads: int | None = None,
    max_shard_size: int | str | None = None,
    force: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
    calibration_progress: Progress | None = None,
) -> QuantizeResult:
    """Quantize a model to UQFF 1.2 for mistral.rs, or to GGUF for llama.cpp.

    Anything that will keep the runtime from running the output draws a `UqffWarning`.

    Args:
        source: A model's folder, one of its files, a URL such as `hf://org/name`, bytes, an
            open binary file, an open `Checkpoint`, or a mapping of arrays or torch tensors.
        output: The folder to write, or a file whose name ends in `.gguf`.
        type: The type for most layers, such as `"q4k"`. Several, as a list or with commas between
            them, give one variant each. `"Q4_K_M"`, which is no type, is taken as that mix.
        mix: In place of `type`, one or several of llama.cpp's mixes of types, such as `"Q4_K_M"`.
        size: In place of `type`, one or several sizes, in bytes or as text such as `"8GB"`. Each
            gives a variant whose weight files are no larger, with the types that lose least.
        bits: The same for one or several numbers of bits for each weight, such as `4.5`.
        name: What to call the files in a folder. A GGUF is `NAME-MIX.gguf`, by default with the
            source's name. In UQFF it is the variant's name, or the start of each if there are
            several.
        to: The format to write. The default is `"gguf"` for a `.gguf` file, and else `"uqff"`.
        imatrix: An importance matrix, from `calibrate`, llama.cpp or mistral.rs, that guides the
            rounding. Only the first kind also says what each layer's type costs.
        calibrate: Make that matrix first, as `size` and `bits` do by themselves if they have none.
            It is left beside the output, where a later job with the same text finds it.
        text: The text files to calibrate on, as for `calibrate`.
        tokens: How many tokens to calibrate on.
        device: The torch device to calibrate on, such as `"cuda"`.
        pin: Types for single layers: a mapping from regular expressions over layer names to types,
            or texts of the form `REGEX=TYPE`. The last that matches wins. One that matches no
            name of the checkpoint is tried on GGUF's names, such as `blk.0.ffn_down.weight`.
        topology: A YAML file that gives types to layers as mistral.rs does. A pin wins over it.
        lora: PEFT adapters to merge into the source, each as `ADAPTER` or `ADAPTER:WEIGHT`.
        config: The model's config, if the source is a mapping of tensors.
        set: Keys to add to the metadata or to change, as for `edit`.
        card: Also write a README.md for the model's page, or add rows to the table of one.
        dry_run: Plan the job and return its result, with exact sizes, but write nothing.
        strict: Raise an error, and write nothing, where the job would warn that the output will
            not run, or will compute something other than the source does.
        variant: Which model to take from a source folder that holds several.
        allow_newer: Try a UQFF 1.x source that is newer than 1.2.
        world_size: How many ranks wrote the source, if it is a distributed checkpoint.
        threads: How many threads to use. The default is one for each core.
        max_shard_size: Start a new shard above this size, in bytes or as text such as `"5GB"`.
        force: Replace files that exist.
        ray: The address of a Ray cluster to run on, which shares storage with this machine.
        progress: Called now and then with the bytes that are done and the bytes in all.
        calibration_progress: The same for calibrating, in tokens.

    Returns:
        The files, and the type that each layer got.

    Raises:
        UqffError: An input is damaged, or the model cannot be written in this format.
        ValueError: An argument is wrong, such as an unknown type or a size that is too small.
        ModuleNotFoundError: The job must calibrate, and the extra `run` is not installed.
        OSError: A file cannot be read or written, or it exists and `force` is not set.
    """
    types, mixes, sizes, bit_counts = map(_split_commas, (type, mix, size, bits))
    if sum(map(bool, (types, mixes, sizes, bit_counts))) != 1:
        raise ArgumentError(
            "quantize needs a type, such as -t q4k (type=), or a mix, such as --mix Q4_K_M (mix=), "
            "or a budget, such as --size 8GB (size=) or --bits 4.5 (bits=), and only one of these"
        )
    budgets = _list_budgets(sizes, bit_counts)
    if calibrate and imatrix is not None:
        raise ArgumentError("--calibrate (calibrate=) makes what --imatrix gives; choose one")
    calibrates = calibrate or (bool(budgets) and imatrix is None)
    if not calibrates and (text or tokens is not None or device is not None):
        cause = "--imatrix is given" if imatrix is not None else "add --calibrate (calibrate=True)"
        raise ArgumentError(f"--text, --tokens and --device apply only to calibrating; {cause}")
    default_format = "gguf" if Path(output).suffix.lower() == ".gguf" else "uqff"
    format = normalize_format_name(to or default_format)
    if format not in _FORMATS:
        raise ArgumentError(f"quantize writes {' or '.join(_FORMATS)}")
    recipe = QuantizeRecipe(
        **describe_source(source, config, lora),
        output=make_path(output),
        force=force,
        reading=Reading(variant, allow_newer, world_size),
        max_shard_size=None if max_shard_size is None else parse_size(max_shard_size),
        budgets=budgets,
        variants=tuple(dict.fromkeys([*map(_find_type_or_mix, types), *map(find_mix, mixes)])),
        to=format,
        name=check_name(name),
        keys=collect_job_keys(set, format),
        card=card,
        pins=_list_pins(pin),
        imatrix=imatrix,
        topology=topology,
        threads=threads,
    )
    running = Running(threads, progress, dry_run, ray, strict)
    if not calibrates:
        return execute(recipe, running)
    from uqff.jobs.calibrating_first import Calibrating, calibrate_and_execute

    calibrating = Calibrating(text, tokens, device, calibration_progress)
    return calibrate_and_execute(recipe, running, calibrating)


def _split_commas(given: object) -> list[str]:
    """List what an argument gives: nothing, one value or several, each perhaps with commas."""
    if given is None:
        return []
    values = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [text for value in values for text in str(value).split(",")]


def _list_budgets(sizes: list[str], bit_counts: list[str]) -> tuple["Budget", ...]:
    if not sizes and not bit_counts:
        return ()
    from uqff.jobs.budgets import parse_bits_budget, parse_size_budget

    budgets = [*map(parse_size_budget, sizes), *map(parse_bits_budget, bit_counts)]
    return tuple(dict.fromkeys(budgets))


def _find_type_or_mix(name: str) -> str:
    if normalize_type_name(name) not in ENCODED_TYPES:
        with contextlib.suppress(ArgumentError):
            return find_mix(name)
    return find_codec(name).name


def _list_pins(pin: Mapping[str, str] | Iterable[str]) -> tuple[tuple[str, str], ...]:
    if isinstance(pin, Mapping):
        return tuple(pin.items())
    return tuple(map(_split_pin, [pin] if isinstance(pin, str) else pin))


def _split_pin(text: str) -> tuple[str, str]:
    pattern, equals, type = text.rpartition("=")
    if not equals:
        raise ArgumentError(f"a pin is REGEX=TYPE, such as down_proj=q6k, not {text!r}")
    return pattern, type
