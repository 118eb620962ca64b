"""The claims of a PyTorch checkpoint: the members of its zip archive, and its directory."""

import bisect
import contextlib
from collections.abc import Iterable, Iterator

from uqff.errors import UqffError
from uqff.formats.pytorch.archive import Archive
from uqff.jobs.bytemap.claims import Claim, Claims, name_item
from uqff.jobs.bytemap.containers import KnownParts
from uqff.storage.source import Source

_MAX_TRAILER_NBYTES = 24  # a signature, the checksum and two sizes, which torch puts after a member


def _divide_member(member: Claim, tensors: Iterable[Claim]) -> Iterator[Claim]:
    """Yield the tensors in a storage, and the member itself for the bytes that lie between them."""
    position = member.offset
    for tensor in tensors:
        if tensor.offset >= position:  # Of tensors that overlap, the first is shown.
            yield member._replace(offset=position, nbytes=tensor.offset - position)
            yield tensor._replace(path=f"{member.path}.{tensor.path}")
            position = tensor.offset + tensor.nbytes
    yield member._replace(offset=position, nbytes=member.offset + member.nbytes - position)


def list_pytorch_claims(source: Source, known: KnownParts) -> Claims:
    """List the claims of a zip file. `known` has the tensors that are one range of it."""
    try:
        archive = Archive(source)
    except UqffError:
        return Claims("unknown", [], is_header_whole=False)
    archive.prefetch(archive.members)
    tensors = [
        Claim(offset, nbytes, name_item("tensor", contents.tensor), contents=contents)
        for (offset, nbytes), contents in known.items()
    ]
    tensors.sort(key=lambda tensor: (tensor.offset, -tensor.nbytes))
    offsets = [tensor.offset for tensor in tensors]

    members = sorted(archive.members.items(), key=lambda item: item[1].header_offset)
    bounds = [*(member.header_offset for _, member in members), archive.directory_offset]
    claims = [Claim(archive.directory_offset, source.size - archive.directory_offset, "directory")]
    for (name, member), following in zip(members, bounds[1:], strict=True):
        with contextlib.suppress(UqffError):
            _, start, nbytes = archive.locate(name)
            path, stop = name_item("member", name), start + nbytes
            first, last = (bisect.bisect_left(offsets, at) for at in (start, min(stop, following)))
            claims += [
                Claim(member.header_offset, start - member.header_offset, f"{path}.header"),
                *_divide_member(Claim(start, nbytes, path), tensors[first:last]),
                Claim(stop, min(following - stop, _MAX_TRAILER_NBYTES), f"{path}.trailer"),
            ]
    return Claims("pytorch", claims)
