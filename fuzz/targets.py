"""One fuzzing target for each parser. It takes any bytes, and may raise only a `UqffError`."""

import functools
import io
import json
import math
import struct
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import uqff
from uqff import records
from uqff.conformance.cases import generate_all_cases
from uqff.formats.imatrix import read_imatrix
from uqff.jobs.summary import summarize
from uqff.opening.models import open_model
from uqff.quant.types import TYPES
from uqff.sources.plain import show_as_checkpoint
from uqff.storage.buffers import as_bytes
from uqff.storage.source import MemorySource

_SMALL = 16_384  # bytes; larger seeds only slow the search
SAVED_BY_TORCH = Path(__file__).parent.parent / "fixtures/real/torch-2.13/saved"


@dataclass(frozen=True)
class Target:
    run: Callable[[bytes], object]
    seeds: Callable[[], list[bytes]]

    def attempt(self, data: bytes) -> bool:
        """Whether the bytes were accepted. Any other outcome than a `UqffError` passes through."""
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", uqff.UqffWarning)
            try:
                self.run(data)
            except uqff.UqffError as error:
                if error.file is None and self.run is not read_record:
                    raise AssertionError("the error names no file") from error
                return False
        return True


def check_tensor(tensor: uqff.Tensor, file_nbytes: int) -> None:
    assert tensor.numpy().shape == tensor.shape
    assert tensor.offset is None or (tensor.offset <= file_nbytes >= tensor.nbytes)
    if math.prod(tensor.shape):
        assert (
            tensor[(-1,) * len(tensor.shape)].tobytes() == tensor.numpy().reshape(-1)[-1].tobytes()
        )


def read_model(data: bytes) -> None:
    """Open a file, and hold the checkpoint to what it says of itself."""
    findings = uqff.verify(data, threads=1)
    try:
        checkpoint = uqff.open(data)
    except uqff.UqffError:
        assert not findings.ok
        raise
    with checkpoint, open_model(data) as model:
        assert summarize(model).nbytes == len(data)
        for tensor in checkpoint.values():
            check_tensor(tensor, len(data))
        try:
            shown = show_as_checkpoint(model)
        except uqff.UnsupportedError:  # as for a GGUF of an unknown architecture
            return
        for view in shown.views.values():
            check_tensor(uqff.Tensor(view), len(data))
        for read in shown.assets().values():
            read()


@functools.cache
def _torch_files() -> list[bytes]:
    return [path.read_bytes() for path in sorted(SAVED_BY_TORCH.glob("*.pt"))]


@functools.cache
def _unpack_torch_files() -> list[dict[str, bytes]]:
    archives = [zipfile.ZipFile(io.BytesIO(content)) for content in _torch_files()]
    return [{name: archive.read(name) for name in archive.namelist()} for archive in archives]


def pack_pickle(data: bytes) -> bytes:
    """Put a pickle into a sound archive. The first byte says which file's storages it gets."""
    choices = _unpack_torch_files()
    members = choices[data[0] % len(choices) if data else 0]
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), data[1:] if name.endswith(".pkl") else content)
    return stream.getvalue()


def _pickle_seeds() -> list[bytes]:
    return [
        bytes([number]) + content
        for number, members in enumerate(_unpack_torch_files())
        for name, content in members.items()
        if name.endswith(".pkl")
    ]


def read_record(data: bytes) -> None:
    if data[:1] == b"T":
        records.write_tensor(stream := io.BytesIO(), records.read_tensor(data[1:]))
        assert data[1:].startswith(stream.getvalue())
        return
    layer = records.read_layer(data[1:])
    assert records.skip_layer(io.BytesIO(data[1:])).shape == layer.weight.shape
    check_tensor(layer.weight, len(data))


def read_importances(data: bytes) -> None:
    for read in read_imatrix(MemorySource(as_bytes(data))).values():
        assert read().dtype == np.float32


def decode_blocks(data: bytes) -> None:
    """Any bytes are some blocks. The first picks the type, the output's dtype and the alignment."""
    choice = data[0] if data else 0
    codec = list(TYPES.values())[choice % len(TYPES)]
    shape = (1 + len(data) // 300, 256)
    parts = {}
    for name, part in codec.parts(shape).items():
        # Each part ends where its allocation does, so that a sanitizer sees a read past it.
        content = np.resize(as_bytes(data + b"\0"), part.nbytes + choice % 4).copy()[choice % 4 :]
        parts[name] = content.view(part.dtype.numpy).reshape(part.shape)
    tensor = uqff.Tensor.from_parts(codec.name, shape, parts)
    assert tensor.numpy(("f32", "f16", "bf16")[choice // len(TYPES) % 3]).shape == shape


@functools.cache
def _case_files(*folders: str) -> list[bytes]:
    cases = [case for path, case in generate_all_cases().items() if path.split("/")[0] in folders]
    contents = {
        data for case in cases for name, data in case.files.items() if not name.endswith(".json")
    }
    return sorted(data for data in contents if len(data) <= _SMALL)


def _record_seeds() -> list[bytes]:
    seeds = []
    for type in TYPES:
        weight = uqff.encode(np.linspace(-1, 1, 256, dtype=np.float32)[None], type)
        records.write_layer(stream := io.BytesIO(), weight, np.ones(1, np.float32))
        seeds.append(b"L" + stream.getvalue())
    records.write_layer(stream := io.BytesIO(), np.ones((2, 2), np.float16))
    return [*seeds, b"L" + stream.getvalue(), b"T" + struct.pack("<5I2f", 8, 6, 2, 1, 2, 1, 2)]


def _imatrix_seeds() -> list[bytes]:
    real = Path(__file__).parent.parent.glob("fixtures/real/*/imatrix.*")
    legacy = struct.pack("<II13sII4f", 1, 13, b"output.weight", 2, 4, 1, 2, 3, 4)
    cimatrix = struct.pack("<QQ7sQ4f", 1, 7, b"lm_head", 4, 1, 2, 3, 4)
    return [legacy, cimatrix, *(path.read_bytes() for path in sorted(real))]


class SideFiles:
    """Model folders in which one side file at a time is replaced. The first byte says which."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    @functools.cached_property
    def files(self) -> list[tuple[Path, bytes]]:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "layers": 1, "heads": 2, "experts": 2}
        plans = [
            ("mixtral", "sharded"),
            ("llama", "uqff"),
            ("deepseek_v3", "uqff-0"),
            ("qwen3_moe", "dcp"),
        ]
        for architecture, format in plans:
            uqff.make_model(self.scratch / format, architecture, format, **sizes)  # type: ignore[arg-type]
        config = self.scratch / "uqff/config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"_mistralrs_qk_rope_layout": "adjacent"})
        )
        (self.scratch / "sharded/topology.yml").write_text(
            "0-2:\n  isq: q8_0\n'/q_proj/': {isq: afq4, device: cpu}\n"
        )
        (self.scratch / "sharded/modules.json").write_text('[{"path": "1_Pooling"}]')
        patterns = (
            "*/config.json",
            "*/*.index.json",
            "*/uqff_report.json",
            "sharded/t*",
            "sharded/modules.json",
        )
        return [
            (path, path.read_bytes())
            for pattern in patterns
            for path in sorted(self.scratch.glob(pattern))
        ]

    def seeds(self) -> list[bytes]:
        return [bytes([number]) + content for number, (_, content) in enumerate(self.files)]

    def run(self, data: bytes) -> None:
        path, content = self.files[data[0] % len(self.files) if data else 0]
        folder, output = path.parent, self.scratch / "never-written"
        path.write_bytes(data[1:])
        try:
            uqff.verify(folder, quick=True)
            topology = path if path.suffix == ".yml" else None
            uqff.quantize(folder, output, "q8_0", topology=topology, dry_run=True)
            uqff.convert(
                folder, output, "gguf" if folder.name == "sharded" else "safetensors", dry_run=True
            )
        finally:
            path.write_bytes(content)


def targets(scratch: Path) -> dict[str, Target]:
    side_files = SideFiles(scratch)
    return {
        "records": Target(read_record, _record_seeds),
        "safetensors": Target(
            read_model, lambda: _case_files("safetensors", "dcp", "uqff-0", "uqff-1")
        ),
        "gguf": Target(read_model, lambda: [*_case_files("gguf"), *_gguf_models(scratch)]),
        "pytorch": Target(read_model, _torch_files),
        "pickle": Target(lambda data: read_model(pack_pickle(data)), _pickle_seeds),
        "imatrix": Target(read_importances, _imatrix_seeds),
        "indexes": Target(side_files.run, side_files.seeds),
        "decoders": Target(
            decode_blocks, lambda: [bytes([n]) + bytes(range(256)) for n in range(3 * len(TYPES))]
        ),
    }


def _gguf_models(scratch: Path) -> list[bytes]:
    contents = []
    for architecture in ("llama", "gemma3_text", "qwen3_moe"):
        folder = scratch / f"gguf-{architecture}"
        uqff.make_model(
            folder, architecture, hidden_size=32, intermediate_size=32, heads=2, experts=2
        )
        uqff.quantize(folder, folder / "model.gguf", "q4_0")
        contents.append((folder / "model.gguf").read_bytes())
    return contents
