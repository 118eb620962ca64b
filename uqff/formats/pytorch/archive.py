"""The zip archive around a checkpoint. Its members are not compressed, so each is a byte range.

`zipfile` reads the directory at the end of the file, in zip64 too. It never reads a member.
"""

import io
import struct
import zipfile
from collections.abc import Iterable

from uqff import limits
from uqff.errors import MalformedError, UnsupportedError, quote
from uqff.storage.source import Source, Span

PICKLE = "data.pkl"
STORAGES = "data/"

# Of the header before each member, we need the signature and the lengths of two fields that follow.
_MEMBER_HEADER = struct.Struct("<4s22xHH")
_MEMBER_SIGNATURE = b"PK\x03\x04"
_ENCRYPTED = 1  # a bit of a member's flags


class _DirectoryStream(io.RawIOBase):
    """A source as the file object from which `zipfile` reads the directory."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self._position, self._source.size)[whence]
        self._position = min(max(origin + offset, 0), self._source.size)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._source.size - self._position
        nbytes = left if size < 0 else min(size, left)
        limits.ZIP_DIRECTORY_NBYTES.check(nbytes)
        self._position += nbytes
        return self._source.read_bytes(self._position - nbytes, nbytes)


def _read_directory(source: Source) -> tuple[list[zipfile.ZipInfo], int]:
    """Return the directory's entries, and its offset."""
    try:
        with zipfile.ZipFile(_DirectoryStream(source)) as archive:
            return archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        if isinstance(error.__context__, OSError):  # `zipfile` blames the file for a failed read.
            raise error.__context__ from None
        message = (
            f"the directory at the end of the zip archive cannot be read ({quote(str(error))}), "
            "so the file is cut short or damaged; download it again"
        )
        raise MalformedError("pytorch-archive", message) from None


class Archive:
    """A checkpoint's zip file, whose directory has been read.

    Attributes:
        source: The file.
        members: What the directory says of each member, by its name within the one folder that
            torch puts them in.
        directory_offset: Where the directory starts.

    Raises:
        UqffError: The directory is damaged, or the archive is not one that `torch.save` wrote.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        listed, self.directory_offset = _read_directory(source)
        folder = listed[0].filename.partition("/")[0] + "/" if listed else ""
        self.members: dict[str, zipfile.ZipInfo] = {}
        for member in listed:
            if member.filename.startswith(folder):
                name = member.filename.removeprefix(folder)
                if self.members.setdefault(name, member) is not member:
                    message = f"the zip archive holds {quote(name)} twice"
                    raise MalformedError("pytorch-archive", message)
        if cause := self._explain_other_format():
            raise UnsupportedError("format-known", cause)

    def _explain_other_format(self) -> str | None:
        if PICKLE not in self.members:
            return f"it is a zip archive without a PyTorch checkpoint's {PICKLE}; unpack it first"
        if "constants.pkl" in self.members:
            return "it is a TorchScript program; load it with torch.jit, and save its state_dict()"
        # `zipfile` finds the last of several archives, and moves its offsets to match.
        if min(member.header_offset for member in self.members.values()) > 0:
            return (
                "it is several zip archives in a row, as a PyTorch .distcp file is; "
                "save the model as safetensors"
            )
        return None

    def prefetch(self, names: Iterable[str]) -> None:
        """Announce the members that will be located, so that a remote file asks for all at once."""
        offsets = (self.members[name].header_offset for name in names if name in self.members)
        last = self.source.size - _MEMBER_HEADER.size
        self.source.prefetch((at, _MEMBER_HEADER.size) for at in offsets if 0 <= at <= last)

    def locate(self, name: str) -> Span:
        """Return where the content of a member lies. This reads the member's own header."""
        member = self.members.get(name)
        if member is None:
            raise MalformedError("pytorch-archive", f"the zip archive lacks {quote(name)}")
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & _ENCRYPTED:
            message = (
                f"its member {quote(name)} is compressed or encrypted, which torch.save never "
                "does; unpack the file, and pack it again with `zip -0 -r`"
            )
            raise UnsupportedError("format-known", message)

        start = member.header_offset
        if 0 <= start <= self.source.size - _MEMBER_HEADER.size:
            header = self.source.read_bytes(start, _MEMBER_HEADER.size)
            signature, name_nbytes, extra_nbytes = _MEMBER_HEADER.unpack(header)
            start += _MEMBER_HEADER.size + name_nbytes + extra_nbytes
            is_whole = member.compress_size == member.file_size <= self.source.size - start
            if signature == _MEMBER_SIGNATURE and is_whole:
                return Span(self.source, start, member.file_size)
        message = f"{quote(name)} is not where the zip's directory says; download the file again"
        raise MalformedError("pytorch-archive", message)
