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
from uqff.errors import UnsupportedError
from uqff.running.texts import Chat, Passage

Window: TypeAlias = list[int]
"""Tokens that the model sees together."""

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


def cut_windows(
    tokenizer: Any, passages: Iterable[Passage], context: int, limit: int | None = None
) -> list[Window]:
    """Tokenize passages as one text, and cut its first `limit` tokens into consecutive windows.

    Models that begin a text with a special token compute nonsense without it. So, as in llama.cpp,
    that token replaces the first one of each window.
    """
    text = "\n\n".join(
        passage if isinstance(passage, str) else _render_chat(tokenizer, passage)
        for passage in passages
    )
    tokens = tokenizer(text)["input_ids"][:limit]
    windows = [tokens[start : start + context] for start in range(0, len(tokens), context)]
    if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]:
        windows = [[tokenizer.bos_token_id, *window[1:]] for window in windows]
    return windows


def spread_windows(windows: Sequence[Window], token_count: int) -> list[Window]:
    """Take so many tokens, in windows that are spread evenly over all that there are."""
    if sum(map(len, windows)) <= token_count:
        return list(windows)
    context = len(windows[0])
    count = -(-token_count // context)
    taken = [windows[index * len(windows) // count] for index in range(count)]
    return [*taken[:-1], taken[-1][: token_count - (count - 1) * context]]


def make_batches(windows: Sequence[Window], size: int) -> Iterator[torch.Tensor]:
    """Stack windows of one length into batches of at most `size` tokens, or else of one window."""
    for length, group in itertools.groupby(windows, len):
        yield from torch.tensor(list(group)).split(max(1, size // length))
