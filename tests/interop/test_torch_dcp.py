import subprocess
import sys

import pytest

import uqff
from tests.peers import need
from tests.support import ROOT

pytestmark = pytest.mark.peer


def check_equal(found):
    torch, expected = need("torch"), need("tests.interop.torch_ranks").whole()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("world_size", [2, 4])
def test_real_ranks_consolidate_bit_for_bit(world_size, tmp_path):
    need("torch")
    subprocess.run(
        [sys.executable, "-m", "tests.interop.torch_ranks", tmp_path, str(world_size)],
        cwd=ROOT,
        check=True,
    )
    for name in ("one", "grouped"):
        uqff.convert(tmp_path / name, tmp_path / f"{name}.safetensors", world_size=world_size)
        check_equal(need("safetensors.torch").load_file(tmp_path / f"{name}.safetensors"))
    for path in (tmp_path / "one").iterdir():
        content = path.read_bytes()
        path.unlink()
        with pytest.raises(uqff.InvalidError, match="every rank"):
            uqff.open(tmp_path / "one", world_size=world_size)
        path.write_bytes(content)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_reads_ours(tmp_path):
    torch, dcp, whole = (
        need("torch"),
        need("torch.distributed.checkpoint"),
        need("tests.interop.torch_ranks").whole(),
    )
    for rank in range(4):
        pieces = {
            name: (tensor, ()) for name, tensor in whole.items() if not tensor.ndim and rank == 3
        }
        for name, tensor in whole.items():
            if tensor.ndim:
                row, column = -(-tensor.shape[0] // 2), 3  # which leaves some pieces empty
                top, left = rank // 2 * row, min(rank % 2 * column, tensor.shape[1])
                piece = tensor[top : top + row, left : None if rank % 2 else column]
                pieces[name] = piece, (top, left, 0)[: tensor.ndim]
        uqff.save_dcp(tmp_path, pieces, rank=rank)
    state = {name: torch.zeros_like(tensor) for name, tensor in whole.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(tmp_path)), no_dist=True)
    check_equal(state)
