"""The caps that a user can run into.

Most of them bound what a file may claim, so that a damaged or hostile one cannot take endless
time or memory. Each of those is a `Limit`: it lies far above what real models need, is checked
before the work that it bounds, and raises a `LimitError`. The tables of limits in the
documentation are generated from them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from uqff.errors import LimitError


@dataclass(frozen=True, slots=True)
class Limit:
    """The largest value that one size or count may have.

    Attributes:
        rule: The ID of the rule in `spec/` that allows a reader to refuse more.
        what: What is counted, worded to begin a message.
        maximum: The largest value that is accepted.
    """

    rule: str
    what: str
    maximum: int

    def check(self, found: int, *, file: str | None = None, tensor: str | None = None) -> None:
        """Raise a `LimitError` about the file and tensor if `found` is above the maximum."""
        if found > self.maximum:
            message = f"{self.what} is {found:,}, above the limit of {self.maximum:,}"
            raise LimitError(self.rule, message, file=file, tensor=tensor)

    def make_error(self) -> LimitError:
        """Return the error for a value that is known to be too large, but not by how much."""
        return LimitError(self.rule, f"{self.what} is above the limit of {self.maximum:,}")


HEADER_NBYTES = Limit("limit-header", "the header's size in bytes", 100_000_000)
JSON_NBYTES = Limit(
    "limit-side-file", "the size in bytes of a config, index, report or tokenizer file", 256 << 20
)
NESTING = Limit("limit-nesting", "the depth of nested arrays and objects", 64)
TENSOR_COUNT = Limit("limit-tensors", "the number of tensors in one file", 2_000_000)
RANK = Limit("limit-rank", "the number of dimensions", 32)
ELEMENT_COUNT = Limit("limit-elements", "the product of the dimensions other than 0", 1 << 56)
NAME_LENGTH = Limit("limit-name", "the length of a name", 65_535)
GROUP_SIZE = Limit("limit-group", "the HQQ group size", 65_536)
GGUF_KEYS = Limit("limit-metadata", "the number of keys and nested arrays", 65_536)
GGUF_ITEMS = Limit("limit-metadata", "the number of values in the header's arrays", 1 << 22)
DCP_PIECES = Limit("limit-pieces", "the number of pieces in a distributed checkpoint", 8_000_000)
DCP_PASSES = Limit(
    "limit-pieces", "the number of passes that it takes to fit a tensor's pieces together", 100
)
SHARD_COUNT = Limit("limit-shards", "the number of shards", 99_999)
ZIP_DIRECTORY_NBYTES = Limit("limit-pickle", "the size in bytes of a zip's directory", 16 << 20)
PICKLE_INSTRUCTIONS = Limit("limit-pickle", "the number of instructions in a pickle", 4_000_000)
PICKLE_ENTRIES = Limit("limit-pickle", "the number of a pickle's entries that get a name", 250_000)
PICKLE_NAMES_LENGTH = Limit("limit-pickle", "the length of all names from one pickle", 32 << 20)
PICKLE_EXPANSION = Limit(
    "limit-pickle", "the size of a pickle's tensors, as a multiple of its file's", 256
)

MAX_CONFIG_SIZE = (1 << 32) - 1
"""The largest size that a config or a GGUF's keys may state. UQFF has 32 bits for a dimension."""

MAX_BLOCKS_OR_EXPERTS = 1 << 16
"""The most blocks that a model may have, and the most experts that a block may have."""

# These two are not about what a file claims, so they have no rule and raise no `LimitError`.

UNRANGED_DOWNLOAD_NBYTES = 64 << 20
"""The largest file that is read from a web server which sends only whole files, and no ranges."""

HUB_HEADER_NBYTES = 24_000_000
"""The header size at which a `Writer` ends a shard. huggingface_hub reads none above 25 MB."""


def check_shape(shape: Sequence[int]) -> None:
    """Raise a `LimitError` for a shape with too many dimensions or elements.

    Dimensions of 0 are left out of the product. An empty tensor has no bytes that would bound its
    other dimensions, and numpy must still be able to hold it.
    """
    RANK.check(len(shape))
    ELEMENT_COUNT.check(math.prod(length for length in shape if length))
