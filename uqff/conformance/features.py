"""What an implementation says it can do, and which cases it is therefore given.

A *feature* is something broad, such as a format or a kind of layer, that an implementation
declares. A *detail* is something finer that comes with a feature, such as one type, and that an
implementation may say it is without. spec/conformance.md lists both.
"""

from dataclasses import dataclass

from uqff.conformance.cases.blocks import BLOCK_TYPES, GGUF_ONLY_BLOCK_TYPES
from uqff.conformance.cases.case import Case
from uqff.conformance.cases.packing import BITS

FEATURES = (
    *("safetensors", "shards", "dcp", "uqff-0", "uqff-1", "gguf", "imatrix"),
    *("float8", "sub-byte", "ggml", "unquant", "hqq", "fp8", "afq", "f8q8", "mxfp4"),
    *("gguf-blocks", "folders", "names", "hf-layout", "limits", "verify"),
    *("encode", "encode-gguf", "encode-metadata", "encode-versions"),
)

FAMILIES = {
    "ggml": frozenset({*BLOCK_TYPES, "ggml-dense"}),
    "gguf-blocks": frozenset(GGUF_ONLY_BLOCK_TYPES),
    "hqq": frozenset(f"hqq{bits}" for bits in (1, 2, 3, 4, 8)),
    "afq": frozenset(f"afq{bits}" for bits in (2, 3, 4, 6, 8)),
    "float8": frozenset(dtype.lower() for dtype in BITS if dtype.startswith("F8")),
    "sub-byte": frozenset(dtype.lower() for dtype, bits in BITS.items() if bits < 8),
}
"""The features that stand for several types. An implementation may declare single ones instead."""

SINGLE_TYPES = frozenset[str]().union(*FAMILIES.values())

DETAILS = frozenset(
    {
        *SINGLE_TYPES,
        *(dtype.lower() for dtype in BITS),
        *("fp8", "f8q8", "mxfp4"),
        *("gguf-split", "big-endian", "nested-arrays", "payloads", "decode"),
    }
)


@dataclass(frozen=True, slots=True)
class Claims:
    """An implementation's answer to the call `features`."""

    features: frozenset[str]
    without: frozenset[str] = frozenset()
    encode_without: frozenset[str] = frozenset()  # what it lacks only as a writer
    strict: bool = False  # whether it asks to be held to the strict level
    serves: bool = False  # whether it answers the call `serve`

    @property
    def reads_payloads(self) -> bool:
        return "payloads" not in self.without

    def list_missing(self, case: Case) -> list[str]:
        """List the features and details that a case needs and the implementation lacks."""
        missing = []
        for feature in case.features:
            if feature in self.features:
                continue
            family = FAMILIES.get(feature, frozenset())
            if family & self.features:  # it has some of the types, so those of the case decide
                missing += sorted(family.intersection(case.details) - self.features)
            else:
                missing.append(feature)
        lacking = self.without | self.encode_without if case.command == "encode" else self.without
        missing += [detail for detail in (*case.details, case.command) if detail in lacking]
        return list(dict.fromkeys(missing))

    def list_unknown(self) -> list[str]:
        """List the names that mean nothing where they were given. They are probably misspelled."""
        unknown_features = self.features - SINGLE_TYPES - set(FEATURES)
        return sorted(unknown_features | ((self.without | self.encode_without) - DETAILS))
