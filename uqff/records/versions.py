"""What each version of the record format brought."""

from uqff.core.model import Version
from uqff.errors import Findings, UnsupportedError
from uqff.quant.codec import Family

VERSIONS: tuple[Version, ...] = ((0, 1, 0), (0, 1, 1), (0, 1, 2), (0, 1, 3), (0, 2, 0))
NEWEST = VERSIONS[-1]
DEFAULT = (0, 1, 2)  # the oldest that real files confirm

KIND_SINCE: dict[Family, Version] = {
    Family.GGML: (0, 1, 0),
    Family.UNQUANT: (0, 1, 0),
    Family.HQQ: (0, 1, 0),
    Family.FP8: (0, 1, 2),
    Family.AFQ: (0, 1, 3),
    Family.F8Q8: (0, 2, 0),
    Family.MXFP4: (0, 2, 0),
}

# 0.2.0 reserves four more codes, but no engine reads or writes a tensor record with them.
DTYPE_SINCE: dict[str, Version] = {
    **dict.fromkeys(("u8", "u32", "i32", "i64", "f16", "bf16", "f32", "f64"), (0, 1, 0)),
    "i16": (0, 1, 1),
    "f8_e4m3": (0, 1, 2),
}


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def check_readable(version: Version, findings: Findings) -> None:
    if version[0] != NEWEST[0]:
        message = f"the record has the version {format_version(version)}, and records are known up to {format_version(NEWEST)}"
        raise UnsupportedError("version-major", message)
    if version[1] > NEWEST[1]:
        message = f"the record version {format_version(version)} is newer than {format_version(NEWEST)}, and is read as that"
        if all(
            finding.message != message for finding in findings.found
        ):  # once, not for every record of a file
            findings.warn("record-minor", message)
