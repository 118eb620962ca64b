"""Telling the user what a command wrote, and what happened to its tensors on the way."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from uqff.cli.output import format_count, say
from uqff.spelling import format_size

if TYPE_CHECKING:
    from uqff.core.model import Repair
    from uqff.core.plan import Dropped, WrittenFile

_NUMBER_IN_NAME = re.compile(r"(?<=\.)\d+(?=\.|$)")


def abbreviate_names(names: Iterable[str]) -> Iterator[str]:
    """Merge names that differ only in their numbers, as in `model.layers.*.mlp.up_proj (30)`."""
    names_by_pattern = defaultdict(list)
    for name in names:
        names_by_pattern[_NUMBER_IN_NAME.sub("*", name)].append(name)
    for pattern, matching in names_by_pattern.items():
        yield matching[0] if len(matching) == 1 else f"{pattern} ({len(matching)})"


def print_groups(items: Iterable[tuple[str, str]], noun: str) -> None:
    """Print each distinct sentence once, followed by the names that it applies to.

    Args:
        items: Pairs of a sentence and a name. The sentence has `{}` where the count goes.
        noun: What is counted, such as "layer".
    """
    names_by_sentence = defaultdict(list)
    for sentence, name in items:
        names_by_sentence[sentence].append(name)
    for sentence, names in names_by_sentence.items():
        # `str.format` would trip over any braces that the sentence quotes from a file.
        say(sentence.replace("{}", format_count(len(names), noun), 1) + ":")
        for line in abbreviate_names(names):
            say(f"  {line}")


def print_dropped(dropped: Iterable["Dropped"]) -> None:
    """Print the tensors that a job left out, grouped by the reason."""
    items = [(f"Dropped {{}} ({tensor.reason})", tensor.name) for tensor in dropped]
    print_groups(items, "tensor")


def print_repairs(repairs: Iterable["Repair"]) -> None:
    """Print what a job changed so that the runtime reads the model rightly."""
    for repair in repairs:
        say(f"Repaired {repair.subject}: {repair.change}.")


def describe_written(files: tuple["WrittenFile", ...], output: str, dry_run: bool) -> str:
    """Return the start of a command's last sentence, such as "Wrote 2 files, 1.5 MiB, to out"."""
    nbytes = sum(file.nbytes for file in files)
    amount = f"{format_count(len(files), 'file')}, {format_size(nbytes)}"
    if dry_run:
        return f"Would write {amount} ({nbytes:,} bytes), to {output}"
    return f"Wrote {amount}, to {output}"


def print_commands(commands: tuple[str, ...]) -> None:
    """Print the commands that run what a job wrote, each on a line of its own."""
    if commands:
        say("To run it, use either of:" if len(commands) > 1 else "To run it:")
    for command in commands:
        say(f"  {command}")
