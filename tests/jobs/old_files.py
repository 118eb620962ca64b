"""Reading and damaging UQFF 0.x folders by hand."""

import json
import struct

from tests.support import REAL, pack, unpack

OLD = sorted(
    path.parent
    for version in ("0.3.2", "0.6.0")
    for path in (REAL / f"mistralrs-{version}").glob("*/*.uqff")
)
SMALL = {"hidden_size": 64, "intermediate_size": 128, "heads": 2}


def sample_id(folder):
    return f"{folder.parent.name}-{folder.name}"


def entries(folder):
    """The entries of all the shards."""
    return {
        name: entry for path in folder.glob("*.uqff") for name, entry in unpack(path)[0].items()
    }


def payload(record):
    """Return a record's main payload.

    A GGML record has it after its shape. The others start with a tensor record.
    """
    if record[4] == 0:
        length, _, _, rank = struct.unpack_from("<IBII", record, 5)
    else:
        length, _, rank = struct.unpack_from("<III", record, 6)
    return record[18 + 4 * rank :][:length]


def payloads(folder):
    found = entries(folder)
    return [payload(found[str(number)][2]) for number in range(len(found))]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(config_of(folder) | changes))


def rewrite(path, change):
    """Replace a file's entries with what `change` makes of them."""
    path.write_bytes(pack(change(unpack(path)[0])))


def lose(folder, *fragments):
    """Take tensors out of the residual, and return their names."""
    held = unpack(folder / "residual.safetensors")[0]
    lost = sorted(name for name in held if any(fragment in name for fragment in fragments))
    rewrite(
        folder / "residual.safetensors",
        lambda found: {name: found[name] for name in found if name not in lost},
    )
    assert lost
    return lost
