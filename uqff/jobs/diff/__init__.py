"""`uqff.diff`, which tells how far the values of two models lie apart, tensor by tensor."""

import logging
import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import ArgumentError, InvalidError, UnsupportedError
from uqff.execution.workers import Progress, choose_thread_count
from uqff.jobs.diff.picture import build_figure
from uqff.jobs.diff.result import DiffResult, Status, TensorDiff
from uqff.jobs.distance import Distance, count_compared_bytes, measure_distances
from uqff.jobs.pairing import add_views, find_spare_head, get_stored_codec, pair_tensors
from uqff.jobs.pictures import check_drawable, draw
from uqff.opening.models import Reading, open_model
from uqff.quant.codec import unravel
from uqff.sources.plain import decode_checkpoint
from uqff.storage.folder import Location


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
    """Compare the values of two models in any formats, under Hugging Face's names.

    Args:
        a: The reference, to which errors are relative. It is a folder, a file, any one shard, a
            URL, bytes, or an open binary file.
        b: The model to compare with it, in any of the same forms.
        max_error: The relative RMSE up to which the result is still `ok`. By default only equal
            values are.
        plot: A .png, .svg or .pdf file to draw a heat map into.
        variant: Which model to take from a folder that holds several. It applies to whichever
            side has that variant.
        allow_newer: Try a UQFF 1.x file that is newer than 1.2.
        world_size: How many ranks wrote a model, if it is a distributed checkpoint.
        threads: How many threads to use. By default there is one for each core.
        progress: Is called with the bytes done and the bytes in all.

    Returns:
        A comparison of each tensor, with the worst first, and a verdict on the whole.

    Raises:
        UqffError: A model is damaged or incomplete, or its values cannot be decoded.
        ValueError: An argument is wrong.
        OSError: A file cannot be read, or the plot cannot be written.
        ModuleNotFoundError: A plot is asked for, and matplotlib is not installed.
    """
    if max_error is not None and not 0 <= max_error < math.inf:
        raise ArgumentError(
            f"the largest error to accept must be a finite number from 0 up, not {max_error}"
        )
    thread_count = choose_thread_count(threads)
    if plot is not None:
        check_drawable(plot)

    with ExitStack() as stack:
        model_a, model_b = _open_both(stack, a, b, Reading(variant, allow_newer, world_size))
        views_a, views_b = _name_alike(model_a, model_b)
        distances = _measure(views_a, views_b, thread_count, progress or (lambda *_: None))

    tensors = [
        _describe_tensor(name, views_a.get(name), views_b.get(name), distances.get(name))
        for name in views_a | views_b
    ]
    result = DiffResult(
        a=model_a.name,
        b=model_b.name,
        equal=all(tensor.status == "equal" for tensor in tensors),
        ok=all(tensor.is_within(max_error) for tensor in tensors),
        max_error=max_error,
        tensors=tuple(sorted(tensors, key=_rank_worst_first)),
    )
    if plot is not None:
        draw(lambda: build_figure(result), plot)
    return result


def _open_both(stack: ExitStack, a: Location, b: Location, reading: Reading) -> list[Model]:
    """Open two models, of which only one needs to have the variant that was asked for.

    An export's source has no q4k, so it is opened without a variant. The variant is a mistake if
    neither side has it, or if a UQFF export lacks it.
    """
    models, refusals = [], []
    for location in (a, b):
        try:
            model = stack.enter_context(open_model(location, reading))
        except InvalidError as refusal:
            if refusal.rule != "folder-one-model" or reading.variant is None:
                raise
            refusals.append(refusal)
            try:
                model = stack.enter_context(open_model(location, replace(reading, variant=None)))
            except InvalidError:
                raise refusal from None
            if len(refusals) == 2 or model.format == "uqff":
                raise refusals[0] from None
        models.append(model)
    return models


def _name_alike(model_a: Model, model_b: Model) -> tuple[dict[str, View], dict[str, View]]:
    """Return the tensors of both models under Hugging Face's names.

    Two models of one format, neither of which has such a layout, keep their stored names.
    """
    decoded, refusals = [], []
    for model in (model_a, model_b):
        try:
            decoded.append(decode_checkpoint(model))
        except UnsupportedError as refusal:
            refusals.append(refusal)
    if len(refusals) == 2 and model_a.format == model_b.format:
        message = "neither model has a Hugging Face layout, so their stored tensors are compared"
        logging.getLogger("uqff").info(message)
        return dict(model_a.views), dict(model_b.views)
    if refusals:
        raise refusals[0]

    plain_a, plain_b = decoded
    head_a, head_b = find_spare_head(model_a, plain_a), find_spare_head(model_b, plain_b)
    if head_a and head_b:
        plain_a, plain_b = add_views(plain_a, head_a), add_views(plain_b, head_b)
    return pair_tensors(plain_a, plain_b)


def _measure(
    views_a: Mapping[str, View], views_b: Mapping[str, View], threads: int, progress: Progress
) -> dict[str, Distance]:
    """Measure each tensor that both models have in the same shape."""
    pairs = {
        name: (view, views_b[name])
        for name, view in views_a.items()
        if name in views_b and view.shape == views_b[name].shape
    }
    total = count_compared_bytes(list(pairs.values()))
    distances = measure_distances(list(pairs.values()), threads, lambda done: progress(done, total))
    progress(total, total)
    return dict(zip(pairs, distances, strict=True))


def _describe_tensor(
    name: str, view_a: View | None, view_b: View | None, distance: Distance | None
) -> TensorDiff:
    tensor = TensorDiff(
        name=name,
        status=_choose_status(view_a, view_b, distance),
        relative_rmse=None if distance is None else distance.relative_rmse,
        max_abs_error=None if distance is None else distance.max_abs_error,
        cosine=None if distance is None else distance.cosine,
        shape_a=None if view_a is None else view_a.shape,
        shape_b=None if view_b is None else view_b.shape,
        type_a=None if view_a is None else get_stored_codec(view_a).name,
        type_b=None if view_b is None else get_stored_codec(view_b).name,
        differing=None if distance is None else distance.differing,
    )
    position = None if distance is None else distance.first_position
    if position is None or view_a is None or view_b is None:
        return tensor
    file_a, offset_a = view_a.locate_value(position) or (None, None)
    file_b, offset_b = view_b.locate_value(position) or (None, None)
    return replace(
        tensor,
        first_index=unravel(position, view_a.shape),
        file_a=file_a,
        offset_a=offset_a,
        file_b=file_b,
        offset_b=offset_b,
    )


def _choose_status(view_a: View | None, view_b: View | None, distance: Distance | None) -> Status:
    if view_b is None:
        return "only_a"
    if view_a is None:
        return "only_b"
    if distance is None:
        return "shape"
    return "different" if distance.max_abs_error else "equal"


def _rank_worst_first(tensor: TensorDiff) -> tuple[bool, float, str, str]:
    """Sort the tensors that could not be compared first, and the rest by falling error."""
    was_compared = tensor.relative_rmse is not None
    return was_compared, -(tensor.relative_rmse or 0), tensor.status, tensor.name
