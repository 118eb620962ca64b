"""`evaluate`, which runs models on text and tells how far they stray from their original."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from uqff.core.model import Model
from uqff.errors import ArgumentError, InvalidError
from uqff.execution.workers import Progress, choose_thread_count
from uqff.gguf_mapping.forms import holds_model
from uqff.jobs.evaluate.cards import find_cards, update_cards
from uqff.jobs.evaluate.picture import build_figure
from uqff.jobs.evaluate.result import EvaluateResult, ModelScore
from uqff.jobs.pictures import check_drawable, draw
from uqff.jobs.summary import VariantSummary, summarize
from uqff.jobs.texts import DEFAULT_CONTEXT, Texts, check_counts, read_texts
from uqff.opening.models import Reading, open_model
from uqff.opening.variants import list_variants
from uqff.running import require_extra
from uqff.sources.plain import make_plain
from uqff.storage.folder import Location
from uqff.storage.locating import locate

if TYPE_CHECKING:
    from uqff.running.comparison import Scores


def evaluate(
    models: Location | Iterable[Location],
    original: Location,
    *,
    text: Texts = (),
    tokens: int | None = None,
    context: int | None = None,
    device: str | None = None,
    max_kl: float | None = None,
    plot: str | os.PathLike[str] | None = None,
    card: bool = False,
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> EvaluateResult:
    """Run models and their original on text, and compare what they predict.

    transformers runs each model's decoded weights in float32. This needs the extra `run`.

    Args:
        models: A model in any format, or several. A folder of variants stands for all of them.
        original: The model to compare them with. It needs a config and a tokenizer.
        text: The path of a UTF-8 text file, or several. The default is a built-in text, which is
            not the one that `calibrate` uses.
        tokens: How many tokens to run, from the start of the text. By default, all of them.
        context: How many tokens a window has. The default is 512.
        device: Where torch computes, such as `"cuda"`. The default is the CPU.
        max_kl: The KL divergence up to which the result is still `ok`.
        plot: A .png, .svg or .pdf file to draw the divergence against the size into.
        card: Put the figures into the table of the README.md that lies beside the models.
        variant: Which model to take from each of `models`, in place of all that it holds.
        allow_newer: Try a UQFF 1.x file that is newer than 1.2.
        world_size: How many ranks wrote a model, if it is a distributed checkpoint.
        threads: How many threads to use. The default is torch's.
        progress: Called now and then with the tokens that are done and the tokens in all.

    Returns:
        The divergence, the agreement on the likeliest token and the perplexity of each model.

    Raises:
        UqffError: A model is damaged, has another vocabulary, or transformers cannot run it.
        ValueError: An argument is wrong, such as a text that is empty or an unknown device.
        OSError: A file cannot be read, or the plot or a card cannot be written.
        ModuleNotFoundError: torch or transformers is not installed, or matplotlib for a plot.
    """
    check_counts(tokens, context)
    if max_kl is not None and not 0 <= max_kl < math.inf:
        raise ArgumentError(f"--max-kl (max_kl=) must be a finite number from 0 up, not {max_kl}")
    threads = None if threads is None else choose_thread_count(threads)
    if plot is not None:
        check_drawable(plot)
    texts, context = read_texts(text), context or DEFAULT_CONTEXT
    reading = Reading(variant, allow_newer, world_size)

    with ExitStack() as stack:
        reference = stack.enter_context(open_model(original, replace(reading, variant=None)))
        opened = [
            model
            for location in _list_locations(models)
            for model in _open_variants(stack, location, reading)
        ]
        if not opened:
            raise ArgumentError("there is no model to evaluate")
        cards = find_cards([model.files[0].path for model in opened]) if card else []
        plain = make_plain(reference)
        # A lone file of weights is taken for the original's architecture.
        others = [make_plain(replace(each, config=each.config or plain.config)) for each in opened]

        require_extra("evaluating a model")
        from uqff.running.comparison import compare
        from uqff.running.network import Network, set_up_torch
        from uqff.running.texts.evaluation import PASSAGES
        from uqff.running.windows import load_tokenizer, take_first_windows

        with set_up_torch(device, threads) as chosen:
            first, *networks = (Network(model, chosen, stack) for model in (plain, *others))
            passages = texts.values() or PASSAGES
            windows = take_first_windows(load_tokenizer(plain), passages, context, tokens)
            first_scores, *scores = compare(first, networks, windows, progress)
        variants = [summarize(model).variants[0] for model in opened]

    figures = tuple(map(_sum_up, opened, variants, scores))
    result = EvaluateResult(
        original=reference.name,
        original_nbytes=sum(file.nbytes for file in reference.files),
        original_perplexity=_compute_perplexity(first_scores),
        texts=tuple(texts),
        tokens=sum(map(len, windows)),
        context=context,
        max_kl=max_kl,
        ok=all(model.is_within(max_kl) for model in figures),
        models=figures,
        cards=tuple(dict.fromkeys(str(path) for path in cards if path)),
    )
    if plot is not None:
        draw(lambda: build_figure(result), plot)
    if card:
        update_cards(result, cards, variants)
    return result


def _list_locations(models: Location | Iterable[Location]) -> list[Location]:
    is_one = isinstance(models, str | bytes | bytearray | memoryview | os.PathLike)
    return [models] if is_one or hasattr(models, "read") else list(models)  # type: ignore[arg-type,list-item]


def _open_variants(stack: ExitStack, location: Location, reading: Reading) -> Iterator[Model]:
    """Yield the one model that a location stands for, or else those in its folder, by size."""
    try:
        yield stack.enter_context(open_model(location, reading))
        return
    except InvalidError as error:
        if error.rule != "folder-one-model" or reading.variant is not None:
            raise
    folder, _ = locate(location, mapped=False)
    with closing(folder):
        names = list_variants(folder)
    found = [stack.enter_context(open_model(location, replace(reading, variant=n))) for n in names]
    for model in sorted(found, key=lambda model: sum(file.nbytes for file in model.files)):
        # A GGUF may also be an importance matrix or a projector.
        if model.format != "gguf" or holds_model(model.metadata, model.views):
            yield replace(model, name=model.files[0].path)


def _compute_perplexity(scores: "Scores") -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(np.concatenate(scores.losses).mean(dtype=np.float64)))


def _sum_up(model: Model, variant: VariantSummary, scores: "Scores") -> ModelScore:
    divergences = np.concatenate(scores.divergences).astype(np.float64)
    kl = float(divergences.mean())
    return ModelScore(
        source=model.name,
        nbytes=variant.nbytes,
        bits_per_weight=variant.bits_per_weight,
        kl=0.0 if kl < 0 else kl,  # Rounding can take that of a near copy below zero.
        kl_error=float(divergences.std(ddof=1)) / math.sqrt(len(divergences)),
        same_top=math.nan if math.isnan(kl) else float(np.concatenate(scores.agreements).mean()),
        perplexity=_compute_perplexity(scores),
    )
