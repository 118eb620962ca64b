"""`uqff.diff`."""

import logging
import os
from contextlib import ExitStack
from dataclasses import replace

from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import ArgumentError, InvalidError, UnsupportedError
from uqff.execution.workers import Progress, choose_thread_count
from uqff.jobs.diff.picture import check_drawable, draw
from uqff.jobs.diff.result import DiffResult, Status, TensorDiff
from uqff.jobs.distance import Distance, count_compared_bytes, measure_distances
from uqff.jobs.pairing import add_views, find_spare_head, get_stored_codec, pair_tensors
from uqff.opening.models import Reading, open_model
from uqff.sources.plain import decode_checkpoint
from uqff.storage.folder import Location


def _open(stack: ExitStack, locations: tuple[Location, Location], reading: Reading) -> list[Model]:
    """A variant is for whichever side has it: an export's source has no q4k."""
    models, refusals = [], []
    for location in locations:
        try:
            models.append(stack.enter_context(open_model(location, reading)))
        except InvalidError as error:
            if error.rule != "folder-one-model" or reading.variant is None:
                raise
            refusals.append(error)
            try:
                model = stack.enter_context(open_model(location, replace(reading, variant=None)))
            except InvalidError:
                raise error from None
            if len(refusals) == 2 or model.format == "uqff":
                raise refusals[0] from None
            models.append(model)
    return models


def _tensors(models: list[Model]) -> tuple[dict[str, View], dict[str, View]]:
    """By Hugging Face's names. Two models of one format that both have no such layout are compared as stored."""
    laid_out, refusals = [], []
    for model in models:
        try:
            laid_out.append(decode_checkpoint(model))
        except UnsupportedError as error:
            refusals.append(error)
    if not refusals:
        heads = list(map(find_spare_head, models, laid_out))
        return pair_tensors(*(map(add_views, laid_out, heads) if all(heads) else laid_out))
    if laid_out or models[0].format != models[1].format:
        raise refusals[0]
    logging.getLogger("uqff").info(
        "neither model has a Hugging Face layout, so their stored tensors are compared"
    )
    return dict(models[0].views), dict(models[1].views)


def _row(name: str, a: View | None, b: View | None, distance: Distance | None) -> TensorDiff:
    shapes = (None if view is None else view.shape for view in (a, b))
    types = (None if view is None else get_stored_codec(view).name for view in (a, b))
    status: Status = "only_a" if b is None else "only_b" if a is None else "shape"
    row = TensorDiff(
        name, status, None, None, None, next(shapes), next(shapes), next(types), next(types)
    )
    if distance is None:
        return row
    return replace(
        row,
        status="different" if distance.max_abs_error else "equal",
        relative_rmse=distance.relative_rmse,
        max_abs_error=distance.max_abs_error,
        cosine=distance.cosine,
    )


def diff(
    a: Location,
    b: Location,
    *,
    max_error: float | None = None,
    plot: str | os.PathLike[str] | None = None,
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> DiffResult:
    """Compare the values of two models in any formats, under Hugging Face's names. Errors are relative to `a`.

    `max_error` is the relative RMSE up to which the result is still `ok`. `plot` names a .png, .svg or .pdf file for a
    heat map. `progress` is called with the bytes done and the bytes in all.
    """
    if max_error is not None and not 0 <= max_error < float("inf"):
        raise ArgumentError(
            f"the largest error to accept must be a finite number from 0 up, not {max_error}"
        )
    workers, tell = choose_thread_count(threads), progress or (lambda *_: None)
    if plot is not None:
        check_drawable(plot)
    with ExitStack() as stack:
        models = _open(stack, (a, b), Reading(variant, allow_newer, world_size))
        left, right = _tensors(models)
        names = [name for name in left if name in right and left[name].shape == right[name].shape]
        pairs = [(left[name], right[name]) for name in names]
        total = count_compared_bytes(pairs)
        measured = dict(
            zip(
                names,
                measure_distances(pairs, workers, lambda done: tell(done, total)),
                strict=True,
            )
        )
        tell(total, total)
    rows = [
        _row(name, left.get(name), right.get(name), measured.get(name)) for name in left | right
    ]
    rows.sort(
        key=lambda row: (
            row.relative_rmse is not None,
            -(row.relative_rmse or 0),
            row.status,
            row.name,
        )
    )
    equal = all(row.status == "equal" for row in rows)
    ok = all(row.is_within(max_error) for row in rows)
    result = DiffResult(models[0].name, models[1].name, equal, ok, max_error, tuple(rows))
    if plot is not None:
        draw(result, plot)
    return result
