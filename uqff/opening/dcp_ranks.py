"""What the names of a distributed checkpoint's files show of lost ones.

torch names a file `shard-00002-model-00001-of-00003.safetensors`. The first number is the rank,
counted from 1, although messages count ranks from 0 as torch's users do. The rest of the name is
the *group*, a set of tensors of which each rank saves its own pieces.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from uqff.errors import Findings, InvalidError, quote
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.dcp import RANK_FILE
from uqff.storage.folder import Folder

REMEDY = "put the files of every rank into the folder"


def check_world_size(
    names: Sequence[str], world_size: int, folder: str, findings: Findings
) -> None:
    """Check that the files are those of exactly `world_size` ranks."""
    matches = _match_rank_files(names)
    if fault := _explain_wrong_ranks(names, matches, world_size):
        findings.fail(InvalidError("dcp-complete", fault, file=folder))
    elif len(matches) == len(names) and (group := _find_group_without(matches, world_size)):
        message = (
            f"the last rank has no file for {quote(group)}; "
            "if it wrote one, tensors come out too small"
        )
        findings.warn("dcp-complete", message, file=folder)


def find_sign_of_loss(folder: Folder, names: Sequence[str], world_size: int | None) -> str | None:
    """Describe a sign that files are lost, if there is one.

    Such a sign proves nothing, because a rank or a group without tensors writes no file.
    """
    matches = _match_rank_files(names)
    if group := _find_absent_group(matches):
        return (
            f"no rank has a file of group {group} (*-{group:05}-of-*); "
            "if one was written, its tensors are missing"
        )
    if world_size is not None:
        return None  # The ranks have been checked for certain.
    ranks = {int(match["rank"]) for match in matches}
    absent_rank = _find_first_absent(ranks)
    if absent_rank < max(ranks, default=0):
        return f"{_describe_absent_rank(absent_rank)}; if it wrote one, tensors are missing"
    if not any(name.endswith(index_file.SUFFIX) for name in folder.names()):
        return (
            "it is one rank's file, and no others can be seen from here; "
            "tensors may be missing or too small"
        )
    return None


def _match_rank_files(names: Sequence[str]) -> list[re.Match[str]]:
    return [match for match in map(RANK_FILE.fullmatch, names) if match]


def _explain_wrong_ranks(
    names: Sequence[str], matches: Sequence[re.Match[str]], world_size: int
) -> str | None:
    if len(matches) < len(names):
        # Other names do not tell the rank, so the files can only be counted.
        if len(names) == world_size:
            return None
        return (
            f"it has {len(names)} files, and a world size of {world_size} needs one for each rank"
        )
    for match in matches:
        if not 1 <= int(match["rank"]) <= world_size:
            return f"{quote(match[0])} is from none of {world_size} ranks; check the world size"
    absent_rank = _find_first_absent({int(match["rank"]) for match in matches})
    if absent_rank <= world_size:
        return f"{_describe_absent_rank(absent_rank)} of {world_size} ranks; {REMEDY}"
    return None


def _find_group_without(matches: Sequence[re.Match[str]], rank: int) -> str | None:
    """Return the first group for which this rank has no file."""
    ranks_by_group = defaultdict(set)
    for match in matches:
        ranks_by_group[match["group"]].add(int(match["rank"]))
    return next((group for group, ranks in ranks_by_group.items() if rank not in ranks), None)


def _find_absent_group(matches: Sequence[re.Match[str]]) -> int | None:
    """Return the number of the first group that the names count and that no file belongs to."""
    numbers, count = set(), 0
    for match in matches:
        if group := index_file.NUMBERED.fullmatch(match["group"] + index_file.SUFFIX):
            numbers.add(int(group["number"]))
            count = max(count, int(group["count"]))
    absent = _find_first_absent(numbers)
    return absent if absent <= count else None


def _find_first_absent(numbers: set[int]) -> int:
    """Return the lowest number from 1 up that is not in the set."""
    return min(set(range(1, len(numbers) + 2)) - numbers)


def _describe_absent_rank(number: int) -> str:
    return f"it has no file of rank {number - 1} (shard-{number:05}-*)"
