"""Tensors whose type is newer than this library, or retired.

GGUF does not store a tensor's size, which follows from its type. So such a payload is taken to
reach to the next one, or to the end of the file. That is enough to list it and to copy it.
"""

from dataclasses import dataclass
from typing import NoReturn

from uqff.core.view import Stored
from uqff.errors import UnsupportedError
from uqff.quant.codec import MAIN, Part, Shape
from uqff.quant.dtypes import U8, DType
from uqff.quant.ggml_only import GgmlOnly
from uqff.storage.buffers import Bytes
from uqff.storage.source import Span


@dataclass(frozen=True)
class UnknownType(GgmlOnly):
    """The type of one such tensor. Its blocks are unknown, so each byte counts as one.

    Attributes:
        payload_nbytes: The size of the tensor's payload, with any padding that follows it.
    """

    payload_nbytes: int

    def can_move_rows(self, width: int) -> bool:
        return False

    def find_misfit(self, shape: Shape) -> None:
        return None

    def parts(self, shape: Shape) -> dict[str, Part]:
        return {MAIN: Part(U8, (self.payload_nbytes,), 1)}


class UnknownPayload(Stored):
    """A tensor of an unknown type. It has bytes, but no values."""

    __slots__ = ("_is_copyable", "_type_code")

    def __init__(
        self, name: str, shape: Shape, type_code: int, span: Span, *, is_copyable: bool
    ) -> None:
        """`is_copyable` says that the file has the byte order and the padding that we write."""
        codec = UnknownType(type_code, f"type{type_code}", 1, 1, span.nbytes)
        super().__init__(shape, codec, {MAIN: span}, name)
        self._type_code = type_code
        self._is_copyable = is_copyable

    @property
    def block_count(self) -> int:
        return self.main.nbytes

    def make_error(self, consequence: str) -> UnsupportedError:
        """Make the error that says what cannot be done for want of the type."""
        message = f"its type code {self._type_code} is unknown or retired, so {consequence}"
        return UnsupportedError("type-known", message, file=self.file, tensor=self.name)

    def read_blocks(self, start: int, stop: int) -> dict[str, Bytes]:
        if not self._is_copyable:
            raise self.make_error("it cannot be copied into another byte order or alignment")
        return super().read_blocks(start, stop)

    def read_values_into(self, start: int, stop: int, dtype: DType, out: Bytes) -> NoReturn:
        raise self.make_error("it cannot be decoded")
