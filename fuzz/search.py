"""Fuzz one parser with atheris, guided by coverage.

python -m fuzz.search TARGET FOLDER [libFuzzer options]
"""

import random
import resource
import sys
import tempfile
from pathlib import Path

import atheris

from fuzz.mutate import mutate_json

MEMORY_NBYTES = 1 << 30


def _mutate(data: bytes, max_size: int, seed: int) -> bytes:
    changed = mutate_json(data, random.Random(seed)) if seed % 3 else None
    result: bytes = (
        changed if changed and len(changed) <= max_size else atheris.Mutate(data, max_size)
    )
    return result


def main() -> None:
    name, folder, *options = sys.argv[1:]
    with (
        atheris.instrument_imports(include=["uqff"], exclude=["uqff.conformance"]),
        tempfile.TemporaryDirectory() as work,
    ):
        from fuzz.targets import targets

        target = targets(Path(work))[name]
        corpus = Path(folder, name)
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target.seeds()):
            (corpus / f"seed-{number}").write_bytes(seed)
        if (
            name != "decoders"
        ):  # AddressSanitizer reserves terabytes of addresses, and is held by -rss_limit_mb alone
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_NBYTES, MEMORY_NBYTES))
        defaults = [
            "-max_total_time=300",
            "-timeout=10",
            "-rss_limit_mb=1024",
            f"-artifact_prefix={corpus}-",
        ]
        atheris.Setup(
            [sys.argv[0], str(corpus), *defaults, *options], target.attempt, custom_mutator=_mutate
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
