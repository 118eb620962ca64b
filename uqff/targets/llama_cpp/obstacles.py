"""What keeps llama.cpp from running a GGUF that is sound as a file.

The limits of its file reader, such as the length of a name, are checked when a GGUF is opened.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from uqff.core.view import View
from uqff.errors import quote
from uqff.formats.templates import find_syntax_error
from uqff.gguf_mapping.forms import find_form_of_gguf
from uqff.gguf_mapping.tokenizer import PREFIX
from uqff.quant.dtypes import F32
from uqff.targets.target import Obstacle, group_obstacles


def find_gguf_obstacles(
    metadata: Mapping[str, Any], views: Mapping[str, View]
) -> Iterator[Obstacle]:
    """List the obstacles in a text model of a known architecture. Other files are not judged."""
    if find_form_of_gguf(metadata) is None:
        return
    if f"{PREFIX}.tokens" not in metadata:
        yield Obstacle("it has no list of tokens, so llama.cpp cannot run it on text")
    for key, template in metadata.items():
        is_template = key.startswith("tokenizer.chat_template") and isinstance(template, str)
        if is_template and (error := find_syntax_error(template)):
            yield Obstacle(f"the chat template in {quote(key)} does not parse ({quote(error)})")
    cause = "llama.cpp aborts on a norm or a bias that is not f32"
    yield from group_obstacles(
        (name, cause)
        for name, view in views.items()
        if len(view.shape) == 1 and not (view.is_dense and view.dtype == F32)
    )
