"""Records a hash of what each encoder writes. Run it after changing a search on purpose:

    python -m tests.quant.digests

The hashes say nothing of quality. They hold every other machine to the same bytes.
"""

import hashlib
import json

import numpy as np

from tests.quant.common import FIXTURES, joined, load_mistralrs_sample
from uqff.quant.dtypes import BF16
from uqff.quant.revision import ENCODER_REVISION
from uqff.quant.types import ENCODED_TYPES

RECORD = FIXTURES / "encoded-by-uqff.json"


def hash_encodings(name):
    """Hash a sample's blocks in this type, made without importance and with it."""
    source, _ = load_mistralrs_sample("k_proj", name)
    importance = np.arange(256, dtype=np.float32) % 7 * 3 + 1
    plain = ENCODED_TYPES[name].encode(source[:8192], BF16)
    weighted = ENCODED_TYPES[name].encode(source[:8192], BF16, importance=importance)
    return hashlib.sha256(joined(plain) + joined(weighted)).hexdigest()[:8]


def update_record(path):
    old = json.loads(path.read_text("utf-8"))
    digests = {name: hash_encodings(name) for name in ENCODED_TYPES}
    changed = [name for name, digest in old["digests"].items() if digests.get(name) != digest]
    if changed and old["revision"] >= ENCODER_REVISION:
        raise SystemExit(f"the bytes of {', '.join(changed)} have changed; raise ENCODER_REVISION")
    new = {"revision": ENCODER_REVISION, "digests": digests}
    path.write_text(json.dumps(new, indent=2) + "\n", "utf-8", newline="\n")


if __name__ == "__main__":
    update_record(RECORD)
