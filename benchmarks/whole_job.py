"""Time a whole export beside mistral.rs, for a BF16 Llama of about 1 GB with hidden size 1024."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import uqff
from benchmarks.common import Run, measure

_MISTRALRS_SCRIPT = """
import sys
from mistralrs import Runner, Which
source, output, type = sys.argv[1:]
model = Which.Plain(model_id=source, write_uqff=f"{output}/{type}.uqff")
Runner(model, in_situ_quant=type, token_source="none")
"""


def _best(command: list[object], output: Path, repeats: int) -> Run:
    runs = []
    for _ in range(repeats):
        output.mkdir()
        runs.append(measure(command, {"RUST_LOG": "off", "HF_HUB_OFFLINE": "1"}))
        shutil.rmtree(output)
    return Run(min(run.seconds for run in runs), max(run.peak_mib for run in runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["q4k"])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        source, output = Path(work, "source"), Path(work, "output")
        uqff.make_model(
            source,
            hidden_size=1024,
            intermediate_size=3584,
            layers=arguments.layers,
            vocab_size=32_000,
            heads=16,
        )
        print(
            f"source: {(source / 'model.safetensors').stat().st_size / 1e9:.2f} GB; "
            f"best of {arguments.repeats}"
        )
        for type in arguments.types:
            command: list[object] = [
                sys.executable,
                "-m",
                "uqff",
                "quantize",
                source,
                "-t",
                type,
                "-o",
                output,
            ]
            ours = _best(command, output, arguments.repeats)
            reference = _best(
                [sys.executable, "-c", _MISTRALRS_SCRIPT, source, output, type],
                output,
                arguments.repeats,
            )
            print(
                f"{type}: uqff {ours.seconds:.2f} s, {ours.peak_mib:.0f} MiB; "
                f"mistral.rs {reference.seconds:.2f} s, {reference.peak_mib:.0f} MiB; "
                f"{reference.seconds / ours.seconds:.1f} times as fast"
            )


if __name__ == "__main__":
    main()
