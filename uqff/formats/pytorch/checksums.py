"""The CRC-32s that an archive has for its storages. `torch.load` does not check them."""

import zlib

from uqff.errors import Findings
from uqff.formats.pytorch.reading import Storage, read_pytorch_file
from uqff.storage.source import Source


class Crc32:
    """A running CRC-32, with the two methods that `hashlib`'s objects have for that."""

    def __init__(self) -> None:
        self._value = 0

    def update(self, data: memoryview) -> None:
        self._value = zlib.crc32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


def list_checksums(source: Source) -> dict[Storage, str]:
    """Return the storages of a file that has been opened before, each with its `hexdigest`."""
    storages = read_pytorch_file(source, Findings(collect=True)).storages
    return {storage: f"{storage.crc32:08x}" for storage in storages if storage.crc32}
