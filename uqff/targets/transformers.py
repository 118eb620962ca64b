"""transformers, which loads dense safetensors.

A checkpoint that needs no cast is only resharded, consolidated or realigned. Its tensors are copied
as they are, even if another tool has quantized them.
"""

import contextlib
import errno
import re
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from uqff.core.model import Config, Layout, Model
from uqff.core.plan import OutputFile, Outputs
from uqff.core.view import View
from uqff.errors import ArgumentError, UqffError, warn_of_fault
from uqff.formats.safetensors import index_file
from uqff.formats.safetensors.writing import Entry, drop_own_keys, lay_out, sort_like_safetensors
from uqff.formats.shard_sizes import make_natural_key, split_by_size
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, DType
from uqff.sources.adapters import is_adapter
from uqff.sources.misfits import warn_of_misfits
from uqff.sources.plain import decode_checkpoint
from uqff.sources.prequantized import drop_quantization_config
from uqff.sources.side_files import SideFiles, make_json_strict
from uqff.storage.folder import LocalFolder
from uqff.targets.files import collect_metadata, list_present_files, plan_side_files
from uqff.targets.mistralrs.obstacles import list_displacing_files
from uqff.targets.replacing import find_stale_side_files
from uqff.targets.target import Arrangement, Target, TypeChoice, Variant

_USUAL_NAME = "model.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_SHARD = re.compile(r"[0-9]-of-[0-9]+\.safetensors$")
_DTYPE_KEYS = ("dtype", "torch_dtype")
_UNUSED_OPTION = (
    "--fallback does not apply to safetensors, nor --original to tensors that are only copied"
)


@dataclass(frozen=True, slots=True)
class DenseArrangement(Arrangement):
    """It has no layers, as all tensors are treated alike."""

    dtype: DType | None  # what floats are cast to, or None if they are copied


class Transformers(Target[DenseArrangement]):
    takes_plain_model = False  # transformers reads experts and tied heads in every published form

    def check_request(self) -> None:
        output = self.request.output
        if output.suffix.lower() in (".gguf", ".uqff"):
            message = f"safetensors go into a folder or a .safetensors file, not {output.name}"
            raise ArgumentError(message)
        if self.request.name is not None:
            message = "--name (name=) is for UQFF and GGUF; for safetensors, name a file as output"
            raise ArgumentError(message)
        if RESIDUAL in self._list_present_files() and list_displacing_files([self._file_name]):
            message = (
                "it holds a UQFF export, and mistral.rs would load these weights in its place; "
                "write elsewhere"
            )
            raise FileExistsError(errno.EEXIST, message, str(output))
        if self.request.fallback is not None:
            raise ArgumentError(_UNUSED_OPTION)

    def arrange(self, model: Model) -> DenseArrangement:
        dtype = self.request.dtype or BF16
        config = None if model.config is None else _describe_dense_model(model.config, dtype)
        return DenseArrangement(replace(model, config=config), {}, model.views, dtype)

    def can_repack(self, stored: Model) -> bool:
        return stored.layout == Layout.CHECKPOINT and self.request.dtype is None

    def repack(self, stored: Model) -> DenseArrangement:
        if self.request.original is not None:
            raise ArgumentError(_UNUSED_OPTION)
        return DenseArrangement(stored, {}, stored.views, None)

    def repair(self, model: Model) -> Model:
        if self.request.file is not None:  # a file of tensors alone is not meant to run
            return model
        if model.format in ("safetensors", "dcp", "pytorch") and not is_adapter(model):
            with contextlib.suppress(UqffError):  # what cannot be decoded can still be copied
                warn_of_misfits(decode_checkpoint(model))
        files = SideFiles(model)
        make_json_strict(files)
        return files.finish()

    def choose_residual_type(self, arrangement: DenseArrangement, view: View) -> TypeChoice:
        if arrangement.dtype is None or not view.dtype.is_float:
            return TypeChoice(view.codec)
        return TypeChoice(Dense(arrangement.dtype))

    def plan_files(self, arrangement: DenseArrangement, variants: Sequence[Variant]) -> Outputs:
        model, name = arrangement.model, self._file_name
        (variant,) = variants
        names = sorted(variant.residual, key=make_natural_key)
        entries = [Entry.of_view(name, variant.residual[name]) for name in names]
        limit = self.request.max_shard_size or sys.maxsize
        groups = split_by_size(entries, lambda entry: entry.nbytes, limit)
        shards = dict(zip(index_file.name_shards(name, len(groups)), groups, strict=True))

        index_metadata = _read_index_metadata(model)
        metadata = {"format": "pt"} | drop_own_keys(index_metadata)
        metadata |= collect_metadata(self.request, model)
        files = [
            lay_out(shard, sort_like_safetensors(group), metadata, stamped=True)
            for shard, group in shards.items()
        ]
        if self.request.file is None:
            files += plan_side_files(model)
        if len(shards) > 1:
            # Counts such as total_parameters are wrong once a tensor has been dropped.
            files.append(_plan_index(name, shards, {} if model.dropped else index_metadata))
        earlier = self._find_earlier_weights()
        if self.request.file is None:
            earlier += find_stale_side_files(self.request, model, earlier)
            if _ADAPTER_CONFIG in self._list_present_files() and not is_adapter(model):
                warn_of_fault(
                    f"{self._folder} holds {_ADAPTER_CONFIG}, so transformers would load that "
                    "adapter with these weights or in their place; move it elsewhere"
                )
        return Outputs(files, sorted(set(earlier) - {file.name for file in files}))

    @property
    def _file_name(self) -> str:
        return self.request.file or _USUAL_NAME

    @property
    def _folder(self) -> Path:
        output = self.request.output
        return output.parent if self.request.file else output

    def _list_present_files(self) -> list[str]:
        return list_present_files(self._folder)

    def _find_earlier_weights(self) -> list[str]:
        """List the files of an earlier save, with those shards that other tools name otherwise."""
        present = self._list_present_files()
        earlier = index_file.find_earlier_save(self._file_name, present)
        index = index_file.name_index(self._file_name)
        if index in earlier:
            with suppress(UqffError), closing(LocalFolder(str(self._folder))) as folder:
                listed = index_file.read_index(folder, index).shards
                earlier += [name for name in listed if name in present and _SHARD.search(name)]
        return earlier


def _plan_index(
    name: str, shards: dict[str, list[Entry]], metadata: dict[str, object]
) -> OutputFile:
    listing = {shard: [entry.name for entry in group] for shard, group in shards.items()}
    total_size = sum(entry.nbytes for group in shards.values() for entry in group)
    # Strings have gone into the shards' own metadata. Only an index can hold other values.
    others = {key: value for key, value in metadata.items() if not isinstance(value, str)}
    content = index_file.build_index(listing, total_size, others)
    return OutputFile.of_bytes(index_file.name_index(name), content)


def _read_index_metadata(model: Model) -> dict[str, object]:
    """huggingface_hub keeps a sharded model's metadata in its index."""
    index = next(filter(index_file.INDEX.fullmatch, model.folder.sources), None)
    # A distributed checkpoint opens an index only to learn which files are another model's.
    if index is None or model.format == "dcp":
        return {}
    metadata = index_file.read_index(model.folder, index).metadata
    return {key: value for key, value in metadata.items() if key != "total_size"}


def _describe_dense_model(config: Config, dtype: DType) -> Config:
    """Return the config of a model that has been decoded or cast to `dtype`."""
    config = {
        key: value
        for key, value in drop_quantization_config(config).items()
        if not key.startswith("_mistralrs_")
    }
    if dtype.bits < 16:  # the key says what to compute in, and no model computes in 8-bit floats
        return config
    if config.keys().isdisjoint(_DTYPE_KEYS):
        config |= dict.fromkeys(_DTYPE_KEYS)
    return _set_dtype(config, dtype.array_name)


def _set_dtype(config: Config, name: str) -> Config:
    """Replace the dtype wherever it is stated, as in `text_config`."""
    result = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            result[key] = _set_dtype(value, name)
        elif key in _DTYPE_KEYS:
            result[key] = name
    return result
