"""`uqff.inspect`."""

from contextlib import closing
from dataclasses import dataclass

from uqff.errors import InvalidError
from uqff.jobs.reprs import format_briefly
from uqff.jobs.summary import Summary, VariantSummary, summarize, summarize_variant
from uqff.opening.models import Reading, open_model
from uqff.opening.variants import list_variants
from uqff.sources.prequantized import join_layers_if_possible
from uqff.storage.folder import Location
from uqff.storage.locating import locate


@dataclass(frozen=True, slots=True)
class FolderSummary:
    """What a folder of several models holds.

    Attributes:
        source: The path or URL of the folder.
        variants: Each model in brief, smallest first. Its name is what `variant=` takes.
    """

    source: str
    variants: tuple[VariantSummary, ...]

    __repr__ = format_briefly


def inspect(
    source: Location,
    *,
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
) -> Summary | FolderSummary:
    """Tell what a model holds and where its bytes go, from its headers alone.

    Args:
        source: A folder, a file, any one shard, a URL, bytes, or an open binary file.
        variant: Which model to take from a folder that holds several.
        allow_newer: Try a UQFF 1.x file that is newer than 1.2.
        world_size: How many ranks wrote the model, if it is a distributed checkpoint.

    Returns:
        A `Summary` of the model. For a folder of several, of which `variant` picks none, a
        `FolderSummary`. Both have `variants`.

    Raises:
        UqffError: A file is damaged, or of an unknown format.
        OSError: A file cannot be read.
    """
    try:
        model = open_model(source, Reading(variant, allow_newer, world_size))
    except InvalidError as error:
        if error.rule != "folder-one-model" or variant is not None:
            raise
    else:
        with model:
            return summarize(model)
    return _summarize_folder(source, allow_newer, world_size)


def _summarize_folder(source: Location, allow_newer: bool, world_size: int | None) -> FolderSummary:
    folder, _ = locate(source, mapped=False)
    with closing(folder):
        names = list_variants(folder)
    variants = []
    for name in names:
        with open_model(source, Reading(name, allow_newer, world_size)) as model:
            if model.metadata.get("general.type") != "imatrix":  # a GGUF, but no model
                file_sizes = {file.name: file.nbytes for file in model.files}
                views = join_layers_if_possible(model).views
                variants.append(summarize_variant(name, file_sizes, views.values()))
    return FolderSummary(folder.name, tuple(sorted(variants, key=lambda entry: entry.nbytes)))
