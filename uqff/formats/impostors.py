"""Recognising an impostor: a file that has the name of a model file and is something else.

Typical ones are a Git LFS pointer and the error page of a failed download. Readers ask here after
a file has failed to parse, so that the user learns the remedy and not the first bad byte.
"""

import re

from uqff.errors import MalformedError, UnsupportedError, UqffError

HEAD_NBYTES = 64
"""How much of a file's start is needed to recognise an impostor."""

_PICKLE_REMEDY = (
    "get the model's safetensors files, or, if you trust it, load it with torch and store it with "
    "torch.save or uqff.save"
)

# Each row of these two tables is a pattern for the first bytes, and the message for a match.
_FAILED_DOWNLOADS = (
    (rb"\Z", "the file is empty; download it again"),
    (
        rb"(\xef\xbb\xbf)?version https://git-lfs",
        "it is a Git LFS pointer, not the file itself; run `git lfs pull`, or download the file",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "it is a web page, probably an error or log-in page; "
        "download the file again from its direct address",
    ),
    (
        rb'(?i)\{\s*"error"|(entry|repository) not found|invalid username|access to model'
        rb"|not found|40[134]\b",
        "it is a server's error message; "
        "check the address and your access, and download the file again",
    ),
    (
        rb"\0{16}",
        "it starts with zeros, as a file does whose download or writing never finished; "
        "get it again",
    ),
)
_OTHER_FORMATS = (
    (
        rb"PK\x03\x04",
        "it is a zip archive; if PyTorch saved it, uqff convert makes safetensors of it",
    ),
    (
        # The protocol, from 4 on a frame, and then the number with which torch marks the format.
        rb"(?s)\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",
        "it is a PyTorch checkpoint in the legacy format from before torch 1.6, a bare pickle and "
        f"no zip archive, which is not read; {_PICKLE_REMEDY}",
    ),
    (rb"\x80[\x02-\x05]", f"it is a bare pickle, which is not read; {_PICKLE_REMEDY}"),
    (rb"\x93NUMPY", "it is a numpy .npy file; load it with numpy and store it with uqff.save"),
    (rb"\x89HDF", "it is an HDF5 file; get the model's safetensors files"),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ", "it is compressed; unpack it first"),
    (
        rb"lmgg|fmgg|tjgg",
        "it is a GGML file from before GGUF; get the model as GGUF or safetensors",
    ),
)


def diagnose_impostor(content: bytes, file: str) -> UqffError | None:
    """Return an error that says what the file really is, or None if its start does not tell.

    Only the first `HEAD_NBYTES` of `content` are looked at.
    """
    head = content[:HEAD_NBYTES]
    for pattern, message in _FAILED_DOWNLOADS:
        if re.match(pattern, head):
            return MalformedError("file-is-model", message, file=file)
    for pattern, message in _OTHER_FORMATS:
        if re.match(pattern, head):
            return UnsupportedError("format-known", message, file=file)
    return None
