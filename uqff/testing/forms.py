"""Unusual but valid forms of a planned file, for testing readers: misaligned, and big-endian."""

from collections.abc import Mapping
from dataclasses import replace

from uqff.core.plan import OutputFile
from uqff.core.view import Derived, View
from uqff.formats.gguf.header import read_header
from uqff.formats.gguf.payloads import GGUF_MXFP4, swap_bytes
from uqff.formats.gguf.writing import encode_header
from uqff.formats.safetensors.reading import FRAME_NBYTES
from uqff.formats.safetensors.writing import frame_header
from uqff.storage.buffers import Bytes, as_bytes
from uqff.storage.source import MemorySource


def misalign_file(file: OutputFile) -> OutputFile:
    """Add one space to the header of a safetensors file, so that its payloads start at odd bytes.

    Versions of safetensors before 0.3.1 did not pad the header, and so wrote such files.
    """

    def build_header(digests: Mapping[str, str]) -> bytes:
        aligned = file.header(digests)
        return frame_header(aligned[FRAME_NBYTES:], len(aligned) + 1)

    return replace(
        file,
        nbytes=file.nbytes + 1,
        placements={
            view: [(part, offset + 1) for part, offset in parts]
            for view, parts in file.placements.items()
        },
        constants=[(offset + 1, content) for offset, content in file.constants],
        hashed={name: (offset + 1, nbytes) for name, (offset, nbytes) in file.hashed.items()},
        header=build_header,
    )


class _BigEndian(Derived):
    """A tensor whose blocks have the bytes of every field reversed. It can only be written."""

    __slots__ = ()

    def __init__(self, base: View) -> None:
        super().__init__(base, base.shape, base.codec)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        parts = self.base.read_blocks(start, stop)
        if self.codec == GGUF_MXFP4 or start == stop:  # MXFP4 has no field wider than a byte
            return parts
        return {
            name: swap_bytes(self.codec, data.reshape(stop - start, -1)).reshape(-1)
            for name, data in parts.items()
        }


def make_big_endian(file: OutputFile) -> OutputFile:
    """Turn a GGUF file into the form that llama.cpp reads on a big-endian machine."""
    header = read_header(MemorySource(as_bytes(file.header({}))))
    tensors = [(info.name, info.shape, info.type_code, info.offset) for info in header.tensors]
    swapped = encode_header(header.metadata, tensors, ">")
    placements: dict[View, list[tuple[str, int]]] = {
        _BigEndian(view): parts for view, parts in file.placements.items()
    }
    return replace(file, placements=placements, header=lambda _: swapped)
