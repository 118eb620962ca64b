"""Opening PyTorch's zip checkpoints, in one file or in shards."""

from dataclasses import replace

from uqff import limits
from uqff.core.model import Model
from uqff.core.view import View
from uqff.errors import Findings
from uqff.formats.containers import make_missing_shard_error, merge_entries
from uqff.formats.pytorch.reading import read_pytorch_file
from uqff.formats.safetensors.index_file import check_index, read_index
from uqff.formats.safetensors.reading import Container
from uqff.opening.siblings import ShardSet
from uqff.records.families import Slot


def complete(model: Model, files: ShardSet, findings: Findings) -> Model:
    """Give a model the tensors of these files, and list in `dropped` what else they hold."""
    folder = model.folder
    index = read_index(folder, files.index) if files.index else None
    names = index.shards if index else files.names
    limits.SHARD_COUNT.check(len(names), file=folder.name)
    folder.prefetch(names)

    views: dict[str, View] = {}
    skipped: dict[str, str] = {}
    shards = []  # described as safetensors shards are, since the same rules hold between them
    for name in names:
        with findings.guard():
            if not folder.has(name):
                raise make_missing_shard_error(folder, name, len(names))
            source = folder.open(name)
            file = read_pytorch_file(source, findings)
            views |= file.views
            skipped |= file.skipped
            slots = {
                tensor: Slot(view.dtype, view.shape, next(view.payloads()))
                for tensor, view in file.views.items()
            }
            shards.append(Container(name, source, 0, None, slots))

    merge_entries(shards, findings)
    dropped = {name: reason for name, reason in skipped.items() if name not in views}
    if index is not None:
        listed = {name: shard for name, shard in index.weight_map.items() if name not in dropped}
        check_index(replace(index, weight_map=listed), shards, findings)
    return replace(
        model,
        views={name: views[name] for name in sorted(views)},
        files=tuple(shard.file for shard in shards),
        dropped=dropped,
    )
