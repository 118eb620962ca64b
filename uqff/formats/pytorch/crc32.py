"""The checksum that a zip archive has for each member."""

import zlib


class Crc32:
    """A running CRC-32, with the two methods that `hashlib`'s objects have for that."""

    def __init__(self) -> None:
        self._value = 0

    def update(self, data: memoryview) -> None:
        self._value = zlib.crc32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"
