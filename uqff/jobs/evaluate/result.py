"""What `evaluate` returns."""

from dataclasses import dataclass

from uqff.jobs.reprs import format_briefly


@dataclass(frozen=True, slots=True)
class ModelScore:
    """How close one model comes to the original. If it computes NaN, so are its figures.

    Attributes:
        source: Its path or URL. For one of several in a folder, that of its first file.
        nbytes: The size of the files with its tensors.
        bits_per_weight: The tensors' bits for each value.
        kl: The mean KL divergence of its predictions from the original's, in nats.
        kl_error: The standard error of that mean, taking the tokens for independent.
        same_top: The share of positions, from 0 to 1, at which its likeliest token is the same.
        perplexity: Its perplexity on the text.
    """

    source: str
    nbytes: int
    bits_per_weight: float | None
    kl: float
    kl_error: float
    same_top: float
    perplexity: float

    def is_within(self, max_kl: float | None) -> bool:
        """Tell whether its divergence is a number, and no larger than a limit, if there is one."""
        return self.kl <= (float("inf") if max_kl is None else max_kl)


@dataclass(frozen=True, slots=True)
class EvaluateResult:
    """What `evaluate` found.

    Attributes:
        original: The path or URL of the original.
        original_nbytes: The size of the files with its tensors.
        original_perplexity: Its perplexity on the text.
        texts: The paths of the text files. There are none for the built-in text.
        tokens: How many tokens the models were run on.
        context: How many tokens a window had, except perhaps for the last.
        max_kl: The largest divergence that was to be accepted, if one was given.
        ok: Whether every model computed numbers, and kept within `max_kl`.
        models: The figures of each model, in the order in which they were given.
        cards: The paths of the cards that the figures were put into.
    """

    original: str
    original_nbytes: int
    original_perplexity: float
    texts: tuple[str, ...]
    tokens: int
    context: int
    max_kl: float | None
    ok: bool
    models: tuple[ModelScore, ...]
    cards: tuple[str, ...]

    __repr__ = format_briefly
