"""Turns text into windows of tokens, with the model's own tokenizer."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
import transformers

from uqff.core.model import Model
from uqff.errors import ArgumentError, UnsupportedError
from uqff.running.texts import Chat, Passage

Window: TypeAlias = list[int]
"""Tokens that the model sees together."""

# Tokenizing takes a hundred times the text's size in memory, so of a long text only the parts that
# are used are tokenized. No real text has more characters than this to a token.
_MOST_CHARACTERS = 64

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


def load_tokenizer(model: Model) -> Any:
    """Load a model's tokenizer from a copy of its files, which leaves out any code of its own."""
    assets = model.assets()
    if assets.keys().isdisjoint(_VOCABULARIES):
        cause = "it has no tokenizer.json, so no text can be given to it"
        raise UnsupportedError("source-is-model", cause, file=model.name)
    with tempfile.TemporaryDirectory() as folder:
        for name in assets.keys() & _TOKENIZER_FILES:
            Path(folder, name).write_bytes(assets[name]())
        Path(folder, "config.json").write_text(json.dumps(model.config))
        try:
            return transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:  # The library `tokenizers` raises plain `Exception`s.
            cause = f"transformers cannot load its tokenizer: {error}".replace(folder, model.name)
            raise UnsupportedError("source-is-model", cause, file=model.name) from error


def _render_chat(tokenizer: Any, chat: Chat) -> str:
    """Put a chat into the model's template, which transformers renders in Jinja's sandbox."""
    roles = ("user", "assistant")
    # The templates of vision models want each message as a list of parts.
    for contents in (chat, [[{"type": "text", "text": turn}] for turn in chat]):
        messages = [
            {"role": role, "content": content}
            for role, content in zip(itertools.cycle(roles), contents)
        ]
        with contextlib.suppress(Exception):  # There is no template, or it refuses this form.
            text = tokenizer.apply_chat_template(messages, tokenize=False)
            if all(turn in text for turn in chat):
                return str(text)
    return f"User: {chat[0]}\n\nAssistant: {chat[1]}"


def _join_passages(tokenizer: Any, passages: Iterable[Passage]) -> str:
    return "\n\n".join(
        passage if isinstance(passage, str) else _render_chat(tokenizer, passage)
        for passage in passages
    )


def _cut_windows(tokenizer: Any, text: str, context: int, limit: int | None = None) -> list[Window]:
    """Tokenize a text, and cut its first `limit` tokens into consecutive windows.

    Models that begin a text with a special token compute nonsense without it. So, as in llama.cpp,
    that token replaces the first one of each window.
    """
    tokens = tokenizer(text)["input_ids"][:limit]
    if len(tokens) < 2:
        raise ArgumentError("the text is too short: it has fewer than two tokens")
    windows = [tokens[start : start + context] for start in range(0, len(tokens), context)]
    if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]:
        windows = [[tokenizer.bos_token_id, *window[1:]] for window in windows]
    return windows


def take_first_windows(
    tokenizer: Any, passages: Iterable[Passage], context: int, token_count: int | None
) -> list[Window]:
    """Return so many tokens from the start of a text, or all of them, in consecutive windows."""
    text = _join_passages(tokenizer, passages)
    if token_count is not None:
        text = text[: token_count * _MOST_CHARACTERS]
    return _cut_windows(tokenizer, text, context, token_count)


def take_spread_windows(
    tokenizer: Any, passages: Iterable[Passage], context: int, token_count: int
) -> list[Window]:
    """Return so many tokens of a text, or all that it has, in windows from all over it."""
    text, count = _join_passages(tokenizer, passages), -(-token_count // context)
    length = context * _MOST_CHARACTERS
    if len(text) > count * length:
        starts = (index * len(text) // count for index in range(count))
        pieces = (text[start : start + length] for start in starts)
        windows = [_cut_windows(tokenizer, piece, context, context)[0] for piece in pieces]
    else:
        windows = _cut_windows(tokenizer, text, context)
    if len(windows) < count:
        return windows
    taken = [windows[index * len(windows) // count] for index in range(count)]
    return [*taken[:-1], taken[-1][: token_count - (count - 1) * context]]


def make_batches(windows: Sequence[Window], size: int) -> Iterator[torch.Tensor]:
    """Stack windows of one length into batches of at most `size` tokens, or else of one window."""
    for length, group in itertools.groupby(windows, len):
        yield from torch.tensor(list(group)).split(max(1, size // length))
