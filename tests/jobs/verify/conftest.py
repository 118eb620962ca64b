import pytest

import uqff
from tests.jobs.verify.damage import ENGINE
from tests.support import TINY, copy


@pytest.fixture
def engine(tmp_path):
    """A copy of an export by mistral.rs, which has no digests."""
    return copy(ENGINE, tmp_path / "engine")


@pytest.fixture
def ours(tmp_path):
    uqff.quantize(TINY, tmp_path / "ours", "q4k")
    return tmp_path / "ours"
