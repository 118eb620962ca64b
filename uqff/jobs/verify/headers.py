"""What the headers of any safetensors container show: alignment, the list of digests, and the sizes in an index."""

import re

from uqff.errors import Finding, MalformedError, quote
from uqff.formats.jsontext import parse_object
from uqff.formats.safetensors.index_file import INDEX, Index, read_index
from uqff.formats.safetensors.reading import Container
from uqff.formats.safetensors.writing import DIGESTS
from uqff.jobs.verify.lost import note_lost
from uqff.jobs.verify.subject import Subject

_SHA256 = re.compile(r"[0-9a-f]{64}")


def _check_alignment(subject: Subject, container: Container) -> None:
    found = []
    for name, (dtype, _, span) in container.entries.items():
        if span.nbytes and span.offset % dtype.word_nbytes:
            message = (
                f"its {dtype.name} values start at byte {span.offset:,}, which is no multiple of {dtype.word_nbytes}, "
                "so readers must copy them; uqff convert writes an aligned file"
            )
            found.append(
                Finding("payload-aligned", "warning", container.source.name, name, message)
            )
    subject.report(found, 1)


def _parse_digests(text: str) -> dict[str, str]:
    try:
        digests = parse_object(text, DIGESTS)
    except MalformedError as error:
        raise MalformedError("digests-listed", error.message) from None
    if not all(
        isinstance(digest, str) and _SHA256.fullmatch(digest) for digest in digests.values()
    ):
        raise MalformedError(
            "digests-listed", f"{DIGESTS} holds a value that is not 64 hexadecimal digits"
        )
    return digests


def _check_digest_list(subject: Subject, container: Container, text: str) -> None:
    digests = _parse_digests(text)
    subject.digests |= {(container.name, entry): digest for entry, digest in digests.items()}
    found: dict[str, Finding] = {}
    for entry in sorted(digests.keys() ^ container.entries.keys()):
        cause = "is gone from the file, and has a digest" if entry in digests else "has no digest"
        message = f"the entry {quote(entry)} {cause} in {DIGESTS}, so the file was changed after it was written"
        tensor = subject.tensor_of(entry)
        found.setdefault(
            tensor, Finding("digests-listed", "error", container.source.name, tensor, message)
        )
    faulty = subject.faulty
    subject.report([finding for tensor, finding in found.items() if tensor not in faulty])


def _check_total_size(subject: Subject, index: Index) -> None:
    total, findings = index.metadata.get("total_size"), subject.findings
    read = {container.name for container in subject.containers}
    if type(total) is not int or not read <= set(index.shards):
        return
    held = sum(
        slot.span.nbytes for container in subject.containers for slot in container.entries.values()
    )
    lost = {subject.model.folder.path(name) for name in index.shards if name not in read}
    if not lost and total != held and not findings.errors:
        message = f"its total_size is {total:,}, and the shards hold {held:,} bytes of tensors"
        findings.warn("index-matches", message, file=index.path)
    if lost and total > held:
        note_lost(findings, lost, "index", f"{total - held:,}")


def check_headers(subject: Subject) -> None:
    folder = subject.model.folder
    for container in subject.containers:
        _check_alignment(subject, container)
        if (text := (container.metadata or {}).get(DIGESTS)) is not None:
            with subject.findings.guard(container.source.name):
                _check_digest_list(subject, container, text)
    for name in filter(INDEX.fullmatch, list(folder.sources)):  # the index that opening went by
        _check_total_size(subject, read_index(folder, name))
