"""The versions of the record format, and the layer kinds and dtypes that each one added."""

from uqff.core.model import Version
from uqff.errors import Findings, UnsupportedError
from uqff.quant.codec import Family

VERSIONS: tuple[Version, ...] = ((0, 1, 0), (0, 1, 1), (0, 1, 2), (0, 1, 3), (0, 2, 0))
NEWEST = VERSIONS[-1]
DEFAULT = (0, 1, 2)  # the oldest version that we could check against real files

KIND_SINCE: dict[Family, Version] = {
    Family.GGML: (0, 1, 0),
    Family.UNQUANT: (0, 1, 0),
    Family.HQQ: (0, 1, 0),
    Family.FP8: (0, 1, 2),
    Family.AFQ: (0, 1, 3),
    Family.F8Q8: (0, 2, 0),
    Family.MXFP4: (0, 2, 0),
}

# 0.2.0 reserves four more dtype codes, but mistral.rs never reads or writes a record with them.
DTYPE_SINCE: dict[str, Version] = {
    **dict.fromkeys(("u8", "u32", "i32", "i64", "f16", "bf16", "f32", "f64"), (0, 1, 0)),
    "i16": (0, 1, 1),
    "f8_e4m3": (0, 1, 2),
}


def format_version(version: Version) -> str:
    """Write a version as text, such as "0.1.2"."""
    return ".".join(map(str, version))


def check_readable(version: Version, findings: Findings) -> None:
    """Refuse a record of another major version, and warn of one with a newer minor version."""
    major, minor, _ = version
    newest_major, newest_minor, _ = NEWEST
    if major != newest_major:
        message = (
            f"the record has the version {format_version(version)}, "
            f"and records are known up to {format_version(NEWEST)}"
        )
        raise UnsupportedError("version-major", message)
    if minor > newest_minor:
        message = (
            f"the record version {format_version(version)} is newer than "
            f"{format_version(NEWEST)}, and is read as that"
        )
        # Every record of a file has the version, and one warning is enough.
        already_warned = any(finding.message == message for finding in findings.found)
        if not already_warned:
            findings.warn("record-minor", message)
