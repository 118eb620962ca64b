"""Checks that need only the headers of safetensors containers, UQFF's shards included.

They cover the alignment of payloads, the list of digests, and the total size that an index states.
"""

import re

from uqff.errors import Finding, MalformedError, quote
from uqff.formats.jsontext import parse_object
from uqff.formats.safetensors.index_file import INDEX, Index, read_index
from uqff.formats.safetensors.reading import Container
from uqff.formats.safetensors.writing import DIGESTS
from uqff.jobs.verify.lost import note_lost_bytes
from uqff.jobs.verify.subject import Subject

_SHA256 = re.compile(r"[0-9a-f]{64}")


def check_headers(subject: Subject) -> None:
    """Check a model's headers, and keep the digests that they list in `subject.digests`."""
    for container in subject.containers:
        _check_alignment(subject, container)
        digests_text = (container.metadata or {}).get(DIGESTS)
        if digests_text is not None:
            with subject.findings.guard(container.source.name):
                _check_digest_list(subject, container, _parse_digests(digests_text))

    # The only index among the files that are open is the one that opening went by.
    folder = subject.model.folder
    for name in list(folder.sources):
        if INDEX.fullmatch(name):
            _check_total_size(subject, read_index(folder, name))


def _check_alignment(subject: Subject, container: Container) -> None:
    file = container.source.name
    found = []
    for name, (dtype, _, span) in container.entries.items():
        if span.nbytes and span.offset % dtype.word_nbytes:
            message = (
                f"its {dtype.name} values start at byte {span.offset:,}, "
                f"which is no multiple of {dtype.word_nbytes}, "
                "so readers must copy them; uqff convert writes an aligned file"
            )
            found.append(Finding("payload-aligned", "warning", file, name, message, span.offset))
    subject.report(found, limit=1)


def _parse_digests(text: str) -> dict[str, str]:
    try:
        digests = parse_object(text, DIGESTS)
    except MalformedError as error:
        raise MalformedError("digests-listed", error.message) from None
    for digest in digests.values():
        if not isinstance(digest, str) or not _SHA256.fullmatch(digest):
            message = f"{DIGESTS} holds a value that is not 64 hexadecimal digits"
            raise MalformedError("digests-listed", message)
    return digests


def _check_digest_list(subject: Subject, container: Container, digests: dict[str, str]) -> None:
    """Check that a file lists a digest for each of its entries and for nothing else."""
    for entry, digest in digests.items():
        subject.digests[container.name, entry] = digest

    file = container.source.name
    reported = subject.faulty
    found = []
    for entry in sorted(digests.keys() ^ container.entries.keys()):
        tensor = subject.find_tensor(entry)
        if tensor in reported:
            continue
        reported.add(tensor)
        cause = "is gone from the file, and has a digest" if entry in digests else "has no digest"
        message = (
            f"the entry {quote(entry)} {cause} in {DIGESTS}, "
            "so the file was changed after it was written"
        )
        found.append(Finding("digests-listed", "error", file, tensor, message))
    subject.report(found)


def _check_total_size(subject: Subject, index: Index) -> None:
    """Compare an index's `total_size` with its shards, or tell from it how much is lost."""
    findings, containers = subject.findings, subject.containers
    stated = index.metadata.get("total_size")
    opened = {container.name for container in containers}
    if type(stated) is not int or not opened <= set(index.shards):
        return
    held = sum(slot.span.nbytes for container in containers for slot in container.entries.values())
    lost = {subject.model.folder.path(name) for name in index.shards if name not in opened}
    if lost and stated > held:
        note_lost_bytes(findings, lost, "index", f"{stated - held:,}")
    elif not lost and stated != held and not findings.errors:
        message = f"its total_size is {stated:,}, and the shards hold {held:,} bytes of tensors"
        findings.warn("index-matches", message, file=index.path)
