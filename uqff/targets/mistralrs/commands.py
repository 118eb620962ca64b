"""The commands that run an export in mistral.rs.

Its Python package brings no program, and its program brings no package, so there is one for each.
"""

import json
import shlex
from pathlib import Path

from uqff.architectures.blueprint import is_headless_class
from uqff.architectures.registry import find_mistralrs_loader
from uqff.core.model import Model
from uqff.targets.mistralrs.obstacles import explain_missing_loader

_COMPLETE = (
    'send_completion_request(m.CompletionRequest("Once upon a time", "default", max_tokens=20))'
    ".choices[0].text"
)
_EMBED = 'send_embedding_request(m.EmbeddingRequest("Once upon a time"))'


def is_embedding_model(model: Model) -> bool:
    """Tell whether mistral.rs is to load a model for its embeddings, and not to generate text."""
    if model.config is None or not find_mistralrs_loader(model.config).embedding_class:
        return False
    has_modules = "modules.json" in model.assets()  # as sentence-transformers saves a model
    return has_modules or is_headless_class(model.config)


def list_commands(model: Model, folder: Path, first_shard: str) -> tuple[str, ...]:
    """Return a command for the Python package and one for the program, if there is a loader."""
    if model.config is None or explain_missing_loader(model.config):
        return ()
    loader = find_mistralrs_loader(model.config)
    if is_embedding_model(model):
        verb, kind, request = ["serve", "embedding"], "Embedding", _EMBED
    else:
        verb, kind, request = (
            ["run"],
            "MultimodalPlain" if loader.is_multimodal else "Plain",
            _COMPLETE,
        )
    # A string in JSON is also one in Python, and its quotes are not those that the shell gets.
    path, shard = (json.dumps(text, ensure_ascii=False) for text in (str(folder), first_shard))
    runner = f"m.Runner(m.Which.{kind}({path}, from_uqff={shard}))"
    return (
        shlex.join(["python", "-c", f"import mistralrs as m; print({runner}.{request})"]),
        shlex.join(["mistralrs", *verb, "-m", str(folder), "--from-uqff", first_shard]),
    )
