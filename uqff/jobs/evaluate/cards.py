"""Putting the figures of an evaluation into the cards that lie beside the models."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from uqff.errors import ArgumentError, warn
from uqff.formats.cards import CARD
from uqff.jobs.card import has_table, put_figures, read_card
from uqff.jobs.evaluate.result import EvaluateResult, ModelScore
from uqff.jobs.summary import VariantSummary
from uqff.storage import disk
from uqff.storage.staging import Staging


def find_cards(first_files: Sequence[str]) -> list[Path | None]:
    """Return the card beside each of these files, or None where there is none with a table.

    Raises:
        ArgumentError: There is no such card at all.
    """
    paths = [Path(os.path.normpath(file)).with_name(CARD) for file in first_files]
    cards = [path if has_table(read_card(path)) else None for path in paths]
    if not any(cards):
        raise ArgumentError(
            f"--card (card=True) needs a local {CARD} with a table of variants beside the models, "
            "as uqff quantize --card writes it"
        )
    for file, card in zip(first_files, cards, strict=True):
        if card is None:
            warn(f"{file} has no card with a table beside it, so its figures go into none")
    return cards


def _format_figures(score: ModelScore) -> list[str]:
    return [
        f"{score.kl:.5f} ± {score.kl_error:.5f}",
        f"{score.same_top:.1%}",
        f"{score.perplexity:.2f}",
    ]


def _describe_method(result: EvaluateResult) -> str:
    text = ", ".join(Path(path).name for path in result.texts) or "its built-in text"
    return (
        f"{result.tokens:,} tokens of {text}, in windows of {result.context:,}. "
        f"The original's perplexity there is {result.original_perplexity:.2f}."
    )


def update_cards(
    result: EvaluateResult, cards: Sequence[Path | None], variants: Sequence[VariantSummary]
) -> None:
    """Write each model's figures into its card. A card is replaced at once or not at all."""
    figures_by_card = defaultdict(list)
    for card, variant, score in zip(cards, variants, result.models, strict=True):
        if card is not None:
            figures_by_card[card].append((variant, _format_figures(score)))
    for card, figures in figures_by_card.items():
        with Staging(card.parent, CARD) as stage:
            content = put_figures(read_card(card), figures, _describe_method(result))
            stage.adopt(None)
            disk.write_file(stage.path / "card.part", content.encode("utf-8", "surrogateescape"))
            stage.publish({"card.part": CARD})
