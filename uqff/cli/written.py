"""How `quantize` and `convert` tell what they wrote."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from uqff.cli.output import count, say, size

if TYPE_CHECKING:
    from uqff.core.plan import Dropped, WrittenFile


def brief_names(names: Iterable[str]) -> list[str]:
    """Join names that differ only in their numbers, as `model.layers.*.mlp.up_proj (30)`."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)].append(name)
    return [
        group[0] if len(group) == 1 else f"{pattern} ({len(group)})"
        for pattern, group in groups.items()
    ]


def say_groups(items: Iterable[tuple[str, str]], noun: str) -> None:
    """Print names under the sentences that apply to them. A sentence has `{}` for their count."""
    groups = defaultdict(list)
    for sentence, name in items:
        groups[sentence].append(name)
    for sentence, names in groups.items():
        say(sentence.replace("{}", count(len(names), noun), 1) + ":")
        for line in brief_names(names):
            say(f"  {line}")


def say_dropped(dropped: Iterable["Dropped"]) -> None:
    say_groups(((f"Dropped {{}} ({entry.reason})", entry.name) for entry in dropped), "tensor")


def written(files: tuple["WrittenFile", ...], output: str, dry_run: bool) -> str:
    nbytes = sum(file.nbytes for file in files)
    amount = f"{size(nbytes)} ({nbytes:,} bytes)" if dry_run else size(nbytes)
    return f"{'Would write' if dry_run else 'Wrote'} {count(len(files), 'file')}, {amount}, to {output}"
