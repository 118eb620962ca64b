"""What keeps mlx_lm from running a folder. The target and `verify` both ask here."""

from collections.abc import Collection, Iterator

from uqff.architectures.blueprint import is_headless_class
from uqff.architectures.mlx_forms import find_mlx_form
from uqff.architectures.tying import explain_other_head
from uqff.core.model import Config
from uqff.errors import quote
from uqff.formats.assets import CONFIG, TOKENIZER
from uqff.targets.mlx.config import explain_misreadings
from uqff.targets.target import Obstacle

TOKENIZER_FILES = (TOKENIZER, "tokenizer.model", "vocab.json", "tekken.json")
"""transformers, which loads the tokenizer for mlx_lm, needs one of these."""


def find_mlx_obstacles(
    config: Config | None, shards: Collection[str], file_names: Collection[str]
) -> Iterator[Obstacle]:
    """List the obstacles of a folder with a config, these shards, and these files in all."""
    yield from map(Obstacle, _explain_folder(config, shards, file_names))
    form = find_mlx_form(config)
    if config is None or form is None:
        return
    if is_headless_class(config):
        yield Obstacle("it is an embedding model, and mlx_lm runs only models that write text")
    elif cause := explain_other_head(config):
        yield Obstacle(cause)
    yield from map(Obstacle, explain_misreadings(config, form))


def _explain_folder(
    config: Config | None, shards: Collection[str], file_names: Collection[str]
) -> Iterator[str]:
    if config is None:
        yield f"there is no {CONFIG}, without which mlx_lm cannot load the model"
        return
    if set(TOKENIZER_FILES).isdisjoint(file_names):
        yield f"there is no {TOKENIZER}, without which mlx_lm cannot load the model"
    loaded = {n for n in file_names if n.startswith("model") and n.endswith(".safetensors")}
    if strays := sorted(loaded - set(shards)):
        yield f"mlx_lm would load {quote(strays)} as a part of this model; move that elsewhere"
    if missed := sorted(set(shards) - loaded):
        yield f"mlx_lm loads only model*.safetensors, and so not {quote(missed)}"
