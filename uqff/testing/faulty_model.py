"""Writing a generated model that has a fault.

The model is made and damaged in a scratch folder, and then copied out as any job writes its files.
So the output never holds the sound model, even if the fault turns out to have no place in it.
"""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from uqff.core.plan import OutputFile, Outputs, PartOf
from uqff.errors import ArgumentError
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs, Recipe
from uqff.quant.dense import DATA
from uqff.quant.dtypes import U8
from uqff.records.families import Slot
from uqff.storage.source import Span
from uqff.testing.faults import damage
from uqff.testing.faults.fault import Fault
from uqff.testing.recipe import GeneratorRecipe, ModelResult


@dataclass(frozen=True, kw_only=True)
class _CopyRecipe(Recipe[Outputs]):
    """Copies the files of a folder. `sound_names` are those that it had before the damage."""

    scratch: Path
    sound_names: tuple[str, ...]

    def plan(self, inputs: Inputs) -> tuple[Outputs, Outputs]:
        files = []
        for path in sorted(self.scratch.iterdir()):
            source, file = inputs.file(path), OutputFile(path.name)
            content = Slot(U8, (source.size,), Span(source, 0, source.size)).view()
            file.append(PartOf(content, DATA))
            files.append(file)
        removed = [name for name in self.sound_names if not (self.scratch / name).exists()]
        outputs = Outputs(files, stale=removed)
        return outputs, outputs


def write_faulty_model(recipe: GeneratorRecipe, fault: Fault, running: Running) -> ModelResult:
    """Write the recipe's model, with a fault."""
    with tempfile.TemporaryDirectory() as parent:
        scratch = Path(parent, "model")
        sound = execute(replace(recipe, output=scratch / (recipe.file or "")), running)
        try:
            damage(scratch, fault)
        except ArgumentError as error:
            raise ArgumentError(str(error).replace(str(scratch), "this model")) from None
        copying = _CopyRecipe(
            source="",
            output=recipe.output,
            force=recipe.force,
            scratch=scratch,
            sound_names=tuple(file.name for file in sound.files),
        )
        files = execute(copying, running).written
    nbytes = sum(file.nbytes for file in files)
    return replace(sound, output=str(recipe.output), files=files, nbytes=nbytes, fault=fault.name)
