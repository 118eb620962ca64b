"""Drawing each model's KL divergence against its size. This needs the extra `plot`."""

import math
import os
from collections.abc import Sequence
from typing import Any

from uqff.jobs.diff.grid import shorten
from uqff.jobs.evaluate.result import EvaluateResult
from uqff.jobs.pictures import import_matplotlib


def _shorten_paths(paths: Sequence[str]) -> list[str]:
    """Leave out the folders that all the paths begin with."""
    paths = [path.replace(os.sep, "/").rstrip("/") for path in paths]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071, as URLs are among them
    return [shorten(path[start:], 40) for path in paths]


def _label_plainly(axis: Any) -> None:
    """Label a logarithmic axis with decimals. Its own labels are markup, which we switch off."""
    ticker = import_matplotlib("ticker")
    low, high = axis.get_data_interval()
    is_narrow = high < 3 * low
    axis.set_major_locator(ticker.AutoLocator() if is_narrow else ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(ticker.NullLocator())


def build_figure(result: EvaluateResult) -> Any:
    """Return a figure with a labelled point for each model whose divergence is finite."""
    labels = _shorten_paths([model.source for model in result.models])
    points = [
        (label, model)
        for label, model in zip(labels, result.models, strict=True)
        if math.isfinite(model.kl)
    ]
    is_large = any(model.nbytes >= 1 << 30 for model in result.models)
    unit, unit_nbytes = ("GiB", 1 << 30) if is_large else ("MiB", 1 << 20)

    figure = import_matplotlib("figure").Figure((7, 4.5), dpi=120)
    axes = figure.add_subplot()
    for label, model in points:
        place = model.nbytes / unit_nbytes, model.kl
        axes.errorbar(*place, yerr=model.kl_error, fmt="o", color="#1f6fd6", capsize=3)
        axes.annotate(label, place, xytext=(7, 4), textcoords="offset points")
    if result.max_kl:
        axes.axhline(result.max_kl, color="#d62728", linestyle="--", linewidth=1)
    # An exact copy has no place on a logarithmic axis.
    if points and all(model.kl > 0 for _, model in points):
        axes.set_yscale("log")
        _label_plainly(axes.yaxis)
    axes.set_xlabel(f"size ({unit})")
    axes.set_ylabel("KL divergence (lower is better)")
    axes.set_title(
        f"Against {shorten(result.original, 60)}, on {result.tokens:,} tokens", loc="left"
    )
    axes.grid(color="#e6e6e6")
    axes.margins(0.1)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
