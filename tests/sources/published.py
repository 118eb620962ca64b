"""Changing a copy of tiny-llama into the forms in which people publish checkpoints."""

import json

import numpy as np

from tests.support import TINY, copy, f32, pack, unpack

ENTRIES = unpack(TINY / "model.safetensors")[0]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ROWS, WIDTH = ENTRIES[EMBEDDING][1]


def read(path):
    """Parse a file as a strict parser does."""

    def refuse_repeats(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    def refuse(constant):
        raise AssertionError(f"{path} holds {constant}")

    return json.loads(path.read_bytes(), object_pairs_hook=refuse_repeats, parse_constant=refuse)


def edit(path, without=(), **keys):
    content = (json.loads(path.read_bytes()) if path.exists() else {}) | keys
    path.write_text(json.dumps({key: content[key] for key in content if key not in without}))


def publish(tmp_path, entries=None, without=(), **config):
    folder = copy(TINY, tmp_path / "source")
    if entries is not None:
        (folder / "model.safetensors").write_bytes(pack(entries))
    edit(folder / "config.json", without, **config)
    return folder


def publish_with_spare_rows(tmp_path, count=32):
    """The embedding has more rows than the tokenizer has tokens, as most have."""
    matrices = np.random.default_rng(0).normal(0, 0.05, (2, ROWS + count, WIDTH))
    entries = ENTRIES | dict(zip((EMBEDDING, HEAD), map(f32, matrices), strict=True))
    return publish(tmp_path, entries, vocab_size=ROWS + count)
