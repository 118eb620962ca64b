"""The job that writes a generated model, and its result."""

from dataclasses import dataclass, replace
from functools import partial

from uqff.core.model import Config, Model
from uqff.core.plan import Outputs, WrittenFile
from uqff.execution.recipe import Inputs, Recipe
from uqff.jobs.reprs import format_briefly
from uqff.quant.codec import Codec
from uqff.quant.dense import Dense
from uqff.quant.dtypes import BF16, DType
from uqff.storage.buffers import allocate
from uqff.storage.folder import LoneFolder
from uqff.storage.source import MemorySource
from uqff.testing.forms import make_big_endian, misalign_file
from uqff.testing.layouts import LAYOUTS, LayoutOptions
from uqff.testing.seeded import make_seeded_views, make_side_files


@dataclass(frozen=True, slots=True)
class ModelResult:
    """What `make_model` wrote.

    Attributes:
        output: The folder that holds the model, or its GGUF file if one was named.
        format: The format that was asked for.
        architecture: The `model_type` in the model's config.
        type: The type that was asked for, or the format's default.
        parameters: How many values the model's tensors hold.
        files: The files that were written.
        nbytes: The size of those files together.
        fault: The name of the fault that the model has, or None.
    """

    output: str
    format: str
    architecture: str
    type: str
    parameters: int
    files: tuple[WrittenFile, ...]
    nbytes: int
    fault: str | None = None

    __repr__ = format_briefly


@dataclass(frozen=True, kw_only=True)
class GeneratorRecipe(Recipe[ModelResult]):
    """The checked arguments of `make_model`. Unlike other jobs, this one opens no input."""

    format: str
    config: Config
    codec: Codec
    seed: int
    misalign: bool = False
    big_endian: bool = False

    def plan(self, inputs: Inputs) -> tuple[Outputs, ModelResult]:
        name = str(self.output)
        views = make_seeded_views(self.config, choose_dtype(self.codec), self.seed)
        assets = partial(make_side_files, self.config)
        folder = LoneFolder(MemorySource(allocate(0), name))  # the model comes from no file
        model = Model(name, "safetensors", folder, (), views, config=self.config, assets=assets)
        options = LayoutOptions(self.output, self.file, self.codec, self.max_shard_size, self.force)
        outputs = LAYOUTS[self.format](model, options)
        if self.misalign or self.big_endian:
            reform = misalign_file if self.misalign else make_big_endian
            files = [reform(file) if file.placements else file for file in outputs.files]
            outputs = replace(outputs, files=files)
        return outputs, ModelResult(
            output=name,
            format=self.format,
            architecture=self.config["model_type"],
            type=self.codec.name,
            parameters=sum(view.size for view in views.values()),
            files=outputs.written,
            nbytes=sum(file.nbytes for file in outputs.files),
        )


def choose_dtype(codec: Codec) -> DType:
    """Return the dtype that the weights have before any of them is quantized."""
    return codec.dtype if isinstance(codec, Dense) else BF16
