"""A `quantize` job that makes its own importance matrix.

Running a model gives other bits on other machines, so it is no part of planning. It is a stage of
its own that leaves a file, and the job then takes that file as if `--imatrix` had named it.

1. If the file is there, and was made from this model with these options, it is used again. So a
   job that resumes finds the very input that its staged work came from.
2. Otherwise the job is planned on trial, so that a mistake shows at once and not after calibrating.
3. The model is calibrated. A dry run does that in a temporary folder.
"""

import contextlib
import errno
import hashlib
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from uqff._version import __version__
from uqff.errors import UqffError, UqffWarning, warn
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs
from uqff.execution.workers import Progress
from uqff.formats.gguf.reading import read_gguf
from uqff.jobs.calibrate import CalibrateRecipe
from uqff.jobs.quantize_recipe import QuantizeRecipe, QuantizeResult
from uqff.jobs.source import ModelRecipe
from uqff.jobs.texts import DEFAULT_CONTEXT, Texts, check_counts, read_texts
from uqff.running import require_extra
from uqff.sources.fingerprint import SampledFingerprint
from uqff.sources.plain import make_plain
from uqff.sources.samples import Sampler

log = logging.getLogger("uqff")

_FILE = "imatrix.gguf"
_ORIGIN = "uqff.calibration"  # the key in that file for a hash of what it was made from


class Calibrating(NamedTuple):
    """The arguments of `quantize` that say how to calibrate."""

    texts: Texts
    tokens: int | None
    device: str | None
    progress: Progress | None


def calibrate_and_execute(
    recipe: QuantizeRecipe, running: Running, calibrating: Calibrating
) -> QuantizeResult:
    """Run a job whose recipe has no importance matrix yet."""
    calibration = _make_calibration(recipe, calibrating)
    path = calibration.output
    with _keep_quiet():
        origin = _hash_origin(calibration)
    if _read_origin(path) == origin:
        log.info("Using %s, which an earlier run made from this model and text.", path)
        return _execute_with(recipe, running, path)

    _try_out(recipe, running, path)
    require_extra("without --imatrix (imatrix=) the job calibrates first, and that")
    calibration = replace(calibration, labels={_ORIGIN: origin})
    if not running.dry_run:
        log.info("Calibrating first, into %s.", path)
        _calibrate(calibration)
        return _execute_with(recipe, running, path)
    log.info("Calibrating first. A dry run does not keep the result, as uqff calibrate would.")
    with tempfile.TemporaryDirectory(prefix="uqff-") as folder:
        path = Path(folder, path.name)
        _calibrate(replace(calibration, output=path))
        return execute(replace(recipe, imatrix=path), running)


def _make_calibration(recipe: QuantizeRecipe, calibrating: Calibrating) -> CalibrateRecipe:
    check_counts(calibrating.tokens, None)
    shared = {field.name: getattr(recipe, field.name) for field in fields(ModelRecipe)}
    name = f"{recipe.output.stem}.{_FILE}" if recipe.file else _FILE
    shared.update(output=recipe.folder / name, max_shard_size=None)
    return CalibrateRecipe(
        **shared,
        texts=read_texts(calibrating.texts),
        tokens=calibrating.tokens,
        context=DEFAULT_CONTEXT,
        device=calibrating.device,
        labels={},
        threads=recipe.threads,
        progress=calibrating.progress,
    )


def _calibrate(calibration: CalibrateRecipe) -> None:
    idle = execute(calibration, Running(calibration.threads)).idle_experts
    if count := sum(len(block.experts) for block in idle):
        warn(
            f"no token reached {count:,} of the experts, so nothing guides their rounding; "
            "give more text with --text and --tokens (text=, tokens=)"
        )


@contextlib.contextmanager
def _keep_quiet() -> Iterator[None]:
    """Drop the warnings and notes of a `with` block, which the real job will give."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        with warnings.catch_warnings(action="ignore", category=UqffWarning):
            yield
    finally:
        log.removeFilter(drop)


def _hash_origin(calibration: CalibrateRecipe) -> str:
    """Hash what a calibration depends on, but not where it lies or which device runs it."""
    with Inputs() as inputs:
        plain = make_plain(calibration.open_source(inputs))
        weights = SampledFingerprint(plain, Sampler()).compute_text()
    facts = __version__, weights, plain.config, calibration.tokens, list(calibration.texts.values())
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _read_origin(path: Path) -> object:
    with contextlib.suppress(OSError, UqffError), Inputs() as inputs:
        return read_gguf(inputs.file(path)).metadata.get(_ORIGIN)
    return None


def _try_out(recipe: QuantizeRecipe, running: Running, path: Path) -> None:
    """Raise whatever would stop the job once it has calibrated."""
    with _keep_quiet():
        trial = execute(replace(recipe, is_trial=True), replace(running, dry_run=True))
    if running.dry_run or recipe.force:
        return
    if os.path.lexists(path):
        message = (
            "it exists, and is not known to come from this model and text; "
            "--imatrix (imatrix=) uses it, and --force (force=True) replaces it"
        )
        raise FileExistsError(errno.EEXIST, message, str(path))
    weight_files = {name for variant in trial.variants for name in variant.files}
    for file in trial.files:
        if file.name in weight_files and os.path.lexists(recipe.folder / file.name):
            message = "it exists; --force (force=True) replaces it"
            raise FileExistsError(errno.EEXIST, message, str(recipe.folder / file.name))


def _execute_with(recipe: QuantizeRecipe, running: Running, path: Path) -> QuantizeResult:
    return replace(execute(replace(recipe, imatrix=path), running), calibration=str(path))
