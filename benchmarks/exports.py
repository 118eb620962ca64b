"""UQFF exports that mistral.rs makes itself, for the benchmarks of quality."""

import sys
from pathlib import Path

from benchmarks.common import make_once, run_program

_MISTRALRS_SCRIPT = """
import sys, mistralrs
source, type, output = sys.argv[1:]
model = mistralrs.Which.Plain(model_id=source, write_uqff=output)
mistralrs.Runner(model, in_situ_quant=type, token_source="none")
"""


def export_with_mistralrs(source: Path, work: Path, type: str) -> Path:
    """Return the export's folder within `work`, which keeps it for later runs."""

    def make(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        run_program(sys.executable, "-c", _MISTRALRS_SCRIPT, source, type, folder / f"{type}.uqff")

    return make_once(work / f"mistralrs-{type}", make)
