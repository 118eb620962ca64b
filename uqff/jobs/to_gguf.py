"""`convert --to gguf`: one file that llama.cpp runs, with the quantized bytes as they are."""

import functools

from uqff.core.plan import Outputs
from uqff.core.recode import recode
from uqff.core.view import View
from uqff.errors import ArgumentError
from uqff.formats.gguf.writing import find_type_obstacle, plan_gguf_files
from uqff.jobs import gguf_types, keeping
from uqff.jobs.convert import Conversion
from uqff.jobs.restoring import whole_checkpoint
from uqff.models.gguf.arranging import arrange_checkpoint, arrange_gguf
from uqff.models.pins import layer_codec
from uqff.models.policy import portable_dense
from uqff.quant.dense import GGML_DENSE, Dense

_USUAL_NAME = "model.gguf"


def _obstacle(weight: View) -> str | None:
    if not weight.is_dense:
        return find_type_obstacle(weight.codec)
    types = sorted(keeping.quantized_types(weight))  # those that were decoded on the way here
    if len(types) > 1:
        return f"its pieces have different types, {' and '.join(types)}, and a tensor has one"
    return f"GGUF has no type {types[0]}" if types else None


def _matrix(work: Conversion, key: str, weight: View) -> View:
    name, recipe = f"{key}.weight", work.recipe
    if cause := _obstacle(weight):
        return keeping.fall_back(work, name, weight, cause, gguf_types.fitted_for_gguf)
    if not weight.is_dense:
        return weight
    if recipe.dtype is not None:
        return recode(weight, Dense(recipe.dtype))
    codec = Dense(portable_dense(weight).dtype)
    return keeping.changed(
        work, name, weight, codec, "llama.cpp runs a dense matrix in f32, f16 or bf16"
    )


def plan(work: Conversion) -> Outputs:
    recipe, model = work.recipe, work.model
    gguf_types.check_output(recipe.output)
    if recipe.dtype not in (None, *GGML_DENSE.values()):
        raise ArgumentError(
            "llama.cpp runs dense matrices in bf16, f16 and f32 only; choose one of those as the dtype"
        )
    if recipe.fallback is not None:
        gguf_types.check_choice(layer_codec(recipe.fallback))
    typed = functools.partial(_matrix, work)
    if model.format != "gguf":
        arranged = arrange_checkpoint(whole_checkpoint(work), typed)
    elif work.original is None:
        arranged = arrange_gguf(model, typed)
    else:
        raise ArgumentError(
            "--original does not apply from GGUF to GGUF, which copies the tensors that are there"
        )
    work.dropped |= arranged.dropped
    retyped = arranged.views != model.views
    name = recipe.file or _USUAL_NAME
    return Outputs(
        plan_gguf_files(
            name, arranged.metadata, arranged.views, recipe.max_shard_size, retyped=retyped
        )
    )
